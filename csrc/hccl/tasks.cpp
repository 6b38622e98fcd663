#include "hccl/tasks.h"

#include <c10/core/StreamGuard.h>

#include <torch/library.h>

#include <array>

#include "compat/dispatch.h"
#include "hccl/exchanges.h"
#include "hccl/staging.h"
#include "launch/op_info.h"
#include "runtime/allocator.h"
#include "runtime/runtime.h"
#include "tensor/keep_alive.h"

namespace softnpu::hccl {
namespace {

using at::Tensor;
using enum Kind;

constexpr std::string_view kFamily = "softnpu::hccl.";

// In the order of Kind.
const auto& kOperators = *new std::vector([] {
  std::vector<std::string> names;
  names.reserve(kKindNames.size());
  for (const char* kind : kKindNames) {
    names.push_back(std::string(kFamily) + kind);
  }
  return names;
}());

constexpr const char* kArguments =
    "(Tensor[] inputs, int group, int root, int reduction, float factor, int[] input_counts, "
    "int[] output_counts, int ticket, *, Tensor(a!)[] out) -> ()";

// A task takes and gives no object. So its ticket names the transfer that it posts or waits for,
// while its caller is there. A replay finds none.
class Ticket {
 public:
  explicit Ticket(std::shared_ptr<Transfer> awaited) : transfer(std::move(awaited)) {
    const std::lock_guard lock(mutex_);
    number = ++issued_;
    open_[number] = this;
  }
  ~Ticket() {
    const std::lock_guard lock(mutex_);
    open_.erase(number);
  }

  // Returns the transfer that it names, after `posted` if there is one.
  static std::shared_ptr<Transfer> redeem(int64_t number,
                                          const std::shared_ptr<Transfer>& posted = nullptr) {
    const std::lock_guard lock(mutex_);
    const auto found = open_.find(number);
    if (found == open_.end()) {
      return nullptr;
    }
    return posted ? found->second->transfer = posted : found->second->transfer;
  }

  int64_t number = 0;
  std::shared_ptr<Transfer> transfer;

 private:
  static inline ForkSafeMutex& mutex_ = *new ForkSafeMutex;
  static inline auto& open_ = *new std::map<int64_t, Ticket*>;
  static inline int64_t issued_ = 0;
};

std::shared_ptr<Transfer> post(Group& group, const Collective& call) {
  group.check_open();
  const bool sends = call.kind == kSend;
  Staging staging(call.kind);
  const Tensor flat = staging.flat(call.first(), sends ? Staging::kRead : Staging::kWrite);
  // The operand may be resized while the lane has its address.
  const c10::Storage pin = tensor::host_storage(call.first().storage());
  tensor::keep_alive(pin, call.first().storage());
  return group.transfers().post({sends ? Direction::kSend : Direction::kReceive,
                                 {bytes_of(flat), static_cast<int>(call.root)},
                                 call.first().const_data_ptr(),
                                 claim_of(call),
                                 group.timeout(),
                                 [staging, flat, pin] { staging.write_back(); }});
}

void finish(Group& group, const Collective& call, Transfer* awaited) {
  if (awaited != nullptr) {
    awaited->wait();
    return;
  }
  const Direction direction = call.inputs.empty() ? Direction::kReceive : Direction::kSend;
  group.transfers().finish([&](const Transfer::Order& order) {
    return order.direction == direction && order.route.peer == call.root &&
           order.operand == call.first().const_data_ptr();
  });
}

// The backend has checked the user's call. This keeps a direct call of the operator within bounds.
void check_task(const Group& group, const Collective& call) {
  const bool rooted = has_root(call.kind) || is_transfer(call.kind);
  TORCH_CHECK(!rooted || (0 <= call.root && call.root < group.size()), kFamily, name_of(call.kind),
              ": rank ", call.root, " is not in the group");
  TORCH_CHECK(static_cast<size_t>(call.reduction) < kReductionNames.size() &&
                  !(call.inputs.empty() && call.outputs.empty()),
              kFamily, name_of(call.kind), ": it needs a tensor and a known reduction");
  for (const auto* tensors : {&call.inputs, &call.outputs}) {
    for (const Tensor& tensor : *tensors) {
      TORCH_CHECK(tensor.is_privateuseone(), kFamily, name_of(call.kind), " takes npu tensors");
    }
  }
}

void run(Kind kind, launch::Stack& stack) {
  const auto arguments = torch::jit::pop(stack, 9);
  const std::shared_ptr<Group> group = Group::with_id(arguments[1].toInt());
  const Collective call{kind,
                        arguments[0].toTensorVector(),
                        arguments[8].toTensorVector(),
                        arguments[2].toInt(),
                        static_cast<Reduction>(arguments[3].toInt()),
                        arguments[4].toDouble(),
                        arguments[5].toIntVector(),
                        arguments[6].toIntVector()};
  check_task(*group, call);
  const compat::ExcludedKeys below_modes(c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                         c10::python_ks);
  const at::DisableRecordFunctionGuard one_event;
  const runtime::ScratchScope scratch(call.first().device().index());
  if (kind == kWait) {
    finish(*group, call, Ticket::redeem(arguments[7].toInt()).get());
  } else if (is_transfer(kind)) {
    Ticket::redeem(arguments[7].toInt(), post(*group, call));
  } else {
    perform(*group, call);
  }
}

const launch::Kernels kTasksKernels = []<size_t... I>(std::index_sequence<I...>) {
  return launch::Kernels{launch::Kernel{kOperators[I].c_str(), [](launch::Stack& stack) {
                                          run(static_cast<Kind>(I), stack);
                                          return true;
                                        }}...};
}(std::make_index_sequence<kKindNames.size()>());

TORCH_LIBRARY_FRAGMENT(softnpu, library) {
  for (const std::string& name : kOperators) {
    c10::FunctionSchema schema = torch::schema((name + kArguments).c_str());
    launch::register_facts(schema, {card::Trait::kCollective | card::Trait::kMovesBytes,
                                    {{"inputs", card::Access::kCopied}}});
    library.def(std::move(schema));
  }
}

const c10::OperatorHandle& operator_of(Kind kind) {
  static const auto& handles = *new std::vector([] {
    std::vector<c10::OperatorHandle> found;
    found.reserve(kOperators.size());
    for (const char* kind : kKindNames) {
      found.push_back(c10::Dispatcher::singleton().findSchemaOrThrow("softnpu::hccl", kind));
    }
    return found;
  }());
  return handles[static_cast<size_t>(kind)];
}

}  // namespace

Launched launch(Group& group, const Collective& call, std::shared_ptr<Transfer> awaited) {
  const c10::DeviceIndex device = call.first().device().index();
  const std::optional<int> peer =
      is_transfer(call.kind) ? std::optional(static_cast<int>(call.root)) : std::nullopt;
  Launched launched{group.side_stream(device, peer), c10::Event(c10::kPrivateUse1)};
  if (call.kind != kWait) {
    c10::Event ready(c10::kPrivateUse1);
    ready.record(runtime::to_stream(runtime::current_place(device).stream));
    ready.block(launched.stream);
  }
  const c10::StreamGuard on_side_stream(launched.stream);
  const Ticket ticket(std::move(awaited));
  launch::Stack stack = {
      call.inputs, group.id(),        call.root,          static_cast<int64_t>(call.reduction),
      call.factor, call.input_counts, call.output_counts, ticket.number,
      call.outputs};
  operator_of(call.kind).redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::PrivateUse1),
                                         &stack);
  launched.transfer = Ticket::redeem(ticket.number);
  for (const auto* tensors : {&call.inputs, &call.outputs}) {
    for (const Tensor& tensor : *tensors) {
      runtime::record_stream(tensor.storage().data_ptr(), launched.stream);
    }
  }
  launched.end.record(launched.stream);
  return launched;
}

}  // namespace softnpu::hccl
