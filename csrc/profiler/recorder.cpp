#include "profiler/recorder.h"

#include <ATen/record_function.h>
#include <c10/util/ScopeExit.h>
#include <pthread.h>
#include <unistd.h>

#include <chrono>

#include "compat/tensor.h"
#include "device/listener.h"
#include "launch/observer.h"
#include "runtime/allocator.h"
#include "runtime/runtime.h"
#include "tensor/tensors.h"

namespace softnpu::profiler {
namespace {

using card::KernelPath;
using device::Streams;
using Values = c10::ArrayRef<const c10::IValue>;

struct Session {
  std::atomic<uint64_t> id = 0;  // 0 while stopped
  Wanted wanted;
  Recording recording;
};

struct Sessions {
  ForkSafeMutex mutex;
  uint64_t last_id = 0;
  Session torch_npu;
  Session kineto;

  Session& of(Client client) { return client == Client::kKineto ? kineto : torch_npu; }
};

// Never destroyed: other threads may still run operators while the process exits.
Sessions& sessions = *new Sessions;

// A loader's forked workers would fill their copies for ever.
[[maybe_unused]] const int kForkHandler =
    pthread_atfork(nullptr, nullptr, [] { sessions.torch_npu.id = sessions.kineto.id = 0; });

struct Thread {
  uint64_t session = 0;
  int id = 0;
  bool with_shapes = false;
  bool in_task = false;
  at::CallbackHandle callback = at::INVALID_CALLBACK_HANDLE;
  int scope = kNoScope;
  int call = kNoScope;

  bool watched() const { return session != 0 && session == sessions.torch_npu.id; }
};
constinit thread_local Thread here;
thread_local std::vector<uint64_t> correlations;

// Ranges may end in any order and on any thread. The mutex is held.
int open_scope() {
  if (!here.watched()) {
    return kNoScope;
  }
  const std::deque<Scope>& scopes = sessions.torch_npu.recording.scopes;
  while (here.scope != kNoScope && scopes[here.scope].end != 0) {
    here.scope = scopes[here.scope].parent;
  }
  return here.scope;
}

void append_sizes(std::string& text, const at::Tensor& tensor) {
  // Jagged and traced tensors have no plain sizes.
  if (tensor.is_nested() || compat::has_symbolic_sizes(tensor) ||
      tensor.key_set().has(c10::DispatchKey::Python)) {
    return;
  }
  const char* separator = "";
  for (const int64_t size : tensor.sizes()) {
    text.append(std::exchange(separator, ",")).append(std::to_string(size));
  }
}

Operands describe(Values values) {
  Operands listed;
  for (const c10::IValue& value : values) {
    launch::for_each_tensor(value, [&](const at::Tensor& tensor) {
      if (!listed.dtypes.empty()) {
        listed.shapes += ';';
        listed.dtypes += ';';
        listed.formats += ';';
      }
      append_sizes(listed.shapes, tensor);
      listed.dtypes += c10::toString(tensor.scalar_type());
      listed.formats += layout::name_of(tensor::format_of(tensor));
    });
  }
  return listed;
}

struct OpenScope final : at::ObserverContext {
  uint64_t session = 0;
  int index = kNoScope;
};

std::unique_ptr<at::ObserverContext> begin_scope(const at::RecordFunction& function) {
  const std::string_view name = function.name();
  // Within a task, operators are the CPU's way of doing the work. The rest are the card's events.
  if (!here.watched() || (here.in_task && name.find("::") != name.npos)) {
    return nullptr;
  }
  Scope scope{.name = std::string(name),
              .thread = here.id,
              .caller = here.call,
              .sequence = function.seqNr(),
              .forward_thread = function.forwardThreadId(),
              .inputs = here.with_shapes ? describe(function.inputs()) : Operands()};
  auto open = std::make_unique<OpenScope>();

  const std::lock_guard lock(sessions.mutex);
  if (!here.watched()) {
    return nullptr;
  }
  std::deque<Scope>& scopes = sessions.torch_npu.recording.scopes;
  scope.parent = open_scope();
  open->session = here.session;
  open->index = here.scope = static_cast<int>(scopes.size());
  scopes.emplace_back(std::move(scope)).start = Streams::now();
  return open;
}

void end_scope(const at::RecordFunction& /*function*/, at::ObserverContext* context) {
  if (const auto* open = static_cast<const OpenScope*>(context)) {
    const std::lock_guard lock(sessions.mutex);
    if (open->session == sessions.torch_npu.id) {
      sessions.torch_npu.recording.scopes[open->index].end = Streams::now();
    }
  }
}

KernelPath route_of(const launch::Task& task, Values arguments) {
  const auto on_host = [](const c10::IValue& value) {
    return value.isTensor() && value.toTensor().is_cpu();
  };
  if (task.op.is(launch::Trait::kMovesBytes) && std::ranges::any_of(arguments, on_host)) {
    return KernelPath::kTransfer;
  }
  if (!task.op.fallback_name.empty() && task.op.aten && !task.info.non_strided()) {
    return KernelPath::kHostFallback;
  }
  return launch::takes_aclop_kernel(task.op, task.info) ? KernelPath::kAclop : KernelPath::kAclnn;
}

void add_work(Work work) {
  const std::lock_guard lock(sessions.mutex);
  const auto wants = [&](const Session& session) {
    return session.id != 0 && session.wanted.tasks && session.recording.start <= work.start;
  };
  if (wants(sessions.kineto)) {
    sessions.kineto.recording.work.emplace_back(work).launcher =
        correlations.empty() ? 0 : static_cast<int64_t>(correlations.back());
  }
  if (wants(sessions.torch_npu)) {
    sessions.torch_npu.recording.work.emplace_back(std::move(work)).launcher = open_scope();
  }
}

// The outputs of an operator that returns nothing.
std::vector<c10::IValue> written_by(const launch::OpInfo& op, const c10::IValue* arguments) {
  std::vector<c10::IValue> written;
  for (const launch::OpInfo::Operand& operand : op.operands) {
    if (operand.written && op.schema.returns().empty()) {
      written.push_back(arguments[operand.position]);
    }
  }
  return written;
}

// The last operand of a collective or a compiled kernel lists what it only writes.
size_t input_count(const launch::OpInfo& op) {
  const bool lists_outputs =
      op.is(card::Trait::kCollective) || op.name == "softnpu::compiled_kernel";
  return lists_outputs
             ? std::ranges::max(op.operands, {}, &launch::OpInfo::Operand::position).position
             : op.argument_count;
}

void add_memory_change(const device::Receipt& receipt);

class TaskRecorder final : public launch::Observer, public device::Listener {
 public:
  void allocated(const device::Receipt& receipt, size_t /*nbytes*/, bool /*adopted*/) override {
    add_memory_change(receipt);
  }
  void freed(const device::Receipt& receipt) override { add_memory_change(receipt); }

  void around(const launch::Task& task, c10::function_ref<void()> run) override {
    const size_t first = task.stack.size() - task.op.argument_count;
    const auto top_of_stack = [&] {
      return Values(task.stack.data() + first, task.stack.size() - first);
    };
    const std::vector<c10::IValue> written = written_by(task.op, top_of_stack().data());
    Work work{.op = task.op.name,
              .route = route_of(task, top_of_stack()),
              .with_scalar = launch::has_scalar_operand(task.op, top_of_stack().data()),
              .device = task.info.device,
              .stream = runtime::current_place(task.info.device).stream.index,
              .inputs = describe(top_of_stack().slice(0, input_count(task.op)))};
    if (work.op == "softnpu::compiled_kernel") {
      work.op += '.' + task.stack.back().toStringRef();
    }
    here.in_task = true;
    const auto leave = c10::make_scope_exit([] { here.in_task = false; });
    work.start = Streams::now();
    run();
    work.end = Streams::now();
    work.outputs =
        describe(written.empty() ? top_of_stack() : Values(written.data(), written.size()));
    add_work(std::move(work));
  }
};

void add_memory_change(const device::Receipt& receipt) {
  if (receipt.size == 0 || sessions.torch_npu.id == 0) {
    return;
  }
  runtime::Runtime& machine = runtime::unchecked_instance();
  const int64_t active = machine.memory.with_ledger(
      receipt.device, [](auto& ledger) { return ledger.statistics.active_bytes.all.current; });
  const uint64_t stream = machine.streams.handle(
      runtime::current_place(static_cast<c10::DeviceIndex>(receipt.device)).stream);

  const std::lock_guard lock(sessions.mutex);
  if (sessions.torch_npu.id != 0) {
    sessions.torch_npu.recording.memory.push_back(
        {Streams::now(), receipt.device, reinterpret_cast<uintptr_t>(receipt.data), receipt.size,
         receipt.allocated, receipt.reserved, active, stream, open_scope()});
  }
}

// The mutex is held.
void attach_hooks() {
  static auto* const recorder = new TaskRecorder;
  const bool running = sessions.torch_npu.id != 0;
  launch::set_observer(launch::ObserverSlot::kProfiler,
                       running || sessions.kineto.id != 0 ? recorder : nullptr);
  device::set_listener(device::ListenerSlot::kProfiler,
                       running && sessions.torch_npu.wanted.memory ? recorder : nullptr);
}

}  // namespace

void start(Client client, Wanted wanted) {
  const std::lock_guard lock(sessions.mutex);
  Session& session = sessions.of(client);
  if (session.id != 0) {
    throw std::runtime_error("another profiler is already recording in this process");
  }
  const std::chrono::nanoseconds epoch = std::chrono::system_clock::now().time_since_epoch();
  const int64_t now = Streams::now();
  session.recording = {.start = now, .to_epoch = epoch.count() - now};
  session.wanted = wanted;
  session.id = ++sessions.last_id;
  attach_hooks();
}

Recording stop(Client client) {
  const std::lock_guard lock(sessions.mutex);
  Session& session = sessions.of(client);
  session.id = 0;
  attach_hooks();
  Recording recording = std::exchange(session.recording, {});
  // The inner ones first, each at a time of its own: a viewer's rounding may reorder equal ends.
  for (auto scope = recording.scopes.rbegin(); scope != recording.scopes.rend(); ++scope) {
    scope->end = scope->end == 0 ? Streams::now() : scope->end;
  }
  recording.end = Streams::now();
  return recording;
}

bool watch_thread(bool with_shapes) {
  leave_thread();
  here = {.session = sessions.torch_npu.id, .id = gettid(), .with_shapes = with_shapes};
  if (here.session != 0) {
    here.callback = at::addThreadLocalCallback(
        at::RecordFunctionCallback(begin_scope, end_scope).needsInputs(with_shapes));
  }
  return here.session != 0;
}

void leave_thread() {
  if (here.callback != at::INVALID_CALLBACK_HANDLE) {
    at::removeCallback(here.callback);
  }
  here = {};
}

bool enter_call(std::string_view name) {
  const std::lock_guard lock(sessions.mutex);
  if (!here.watched()) {
    return false;
  }
  std::deque<Scope>& scopes = sessions.torch_npu.recording.scopes;
  scopes.push_back({.name = std::string(name),
                    .is_python = true,
                    .thread = here.id,
                    .start = Streams::now(),
                    .parent = here.call});
  here.call = static_cast<int>(scopes.size()) - 1;
  return true;
}

bool leave_call() {
  const std::lock_guard lock(sessions.mutex);
  if (here.watched() && here.call != kNoScope) {
    Scope& call = sessions.torch_npu.recording.scopes[here.call];
    call.end = Streams::now();
    here.call = call.parent;
  }
  return here.watched();
}

void push_correlation(uint64_t id) { correlations.push_back(id); }

void pop_correlation() {
  if (!correlations.empty()) {
    correlations.pop_back();
  }
}

}  // namespace softnpu::profiler
