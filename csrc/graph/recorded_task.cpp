#include "graph/recorded_task.h"

#include <c10/core/CPUAllocator.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <cstring>
#include <sstream>

#include "bridge/allocator.h"
#include "bridge/box.h"
#include "bridge/card_rules.h"
#include "bridge/compound.h"
#include "bridge/generator.h"
#include "bridge/host_operands.h"
#include "bridge/judge.h"
#include "bridge/launch.h"
#include "bridge/profiler_events.h"
#include "bridge/relabel.h"
#include "bridge/shortage.h"
#include "bridge/tensors.h"
#include "bridge/thread_flag.h"
#include "bridge/witness.h"
#include "internals/dispatch.h"
#include "internals/storage.h"
#include "internals/tensor.h"

namespace softnpu::graph {
namespace {

using at::Tensor;
using bridge::for_each_tensor;
using bridge::Operator;
using bridge::replace_tensors;
using bridge::Stack;
using bridge::storage_of;
using Tensors = c10::SmallVector<Tensor, 8>;

struct InsideReplay : bridge::ThreadFlag<InsideReplay> {};

// No autograd, autocast or Python mode of the caller sees what a replayed kernel calls.
constexpr c10::DispatchKeySet kCallersKeys = bridge::kKeysAboveKernels | c10::python_ks;

device::Memory& memory() { return bridge::unchecked_box().memory; }

void* bytes_of(const Tensor& tensor) { return const_cast<void*>(storage_of(tensor).data()); }

Tensors tensors_in(c10::ArrayRef<c10::IValue> values) {
  Tensors tensors;
  for (const c10::IValue& value : values) {
    for_each_tensor(value, [&](const Tensor& tensor) { tensors.push_back(tensor); });
  }
  return tensors;
}

bool same_view(const Tensor& a, const Tensor& b) {
  return bytes_of(a) == bytes_of(b) && a.storage_offset() == b.storage_offset() &&
         a.sizes() == b.sizes() &&
         (a.strides() == b.strides() || (a.is_contiguous() && b.is_contiguous()));
}

// The bytes from a tensor's first element to its last, or all of a tiled storage.
std::span<std::byte> extent_of(const Tensor& tensor) {
  auto* start = static_cast<std::byte*>(bytes_of(tensor));
  if (tensor.numel() == 0 || start == nullptr) {
    return {};
  }
  if (bridge::is_tiled(tensor)) {
    return {start, storage_of(tensor).nbytes()};
  }
  return {start + tensor.storage_offset() * tensor.itemsize(),
          internals::strided_nbytes(tensor.sizes(), tensor.strides(), tensor.itemsize())};
}

// Ours that return nothing have nothing to learn of, but for the size of an empty out= argument.
// Among them are collectives and compiled kernels, which must not run on garbage or without peers.
bool needs_rehearsal(const Operator& op, const Stack& arguments) {
  const c10::FunctionSchema& schema = op.handle.schema();
  const auto may_grow = [&](const Operator::Operand& operand) {
    const c10::IValue& value = arguments[operand.position];
    return operand.written && schema.arguments()[operand.position].kwarg_only() &&
           value.isTensor() && value.toTensor().numel() == 0;
  };
  return !op.name.starts_with("softnpu::") || !schema.returns().empty() ||
         std::ranges::any_of(op.operands, may_grow);
}

// Puts back, when it ends, the task's generator and the older memory that it may write.
class Undo {
 public:
  Undo(const bridge::Task& task, const Stack& arguments, NewMemory& fresh) {
    const Operator& op = task.op;
    const bool named = op.generator_position && arguments[*op.generator_position].isGenerator();
    generator_ = named ? arguments[*op.generator_position].toGenerator() : at::Generator();
    if (!generator_.defined() || !generator_.device().is_privateuseone()) {
      generator_ = bridge::default_generator(task.seen.device);
    }
    offset_ = generator_.get_offset();
    // Outside the capture's pool, which would keep the pages for as long as the graph lives.
    const bridge::PlaceScope place(device::Place{{task.seen.device, 0}});
    const bridge::ScratchScope scratch(task.seen.device);
    for (const Operator::Operand& operand : op.operands) {
      for_each_tensor(arguments[operand.position], [&](const Tensor& tensor) {
        if (operand.written && !fresh.claim(tensor)) {
          const std::span<std::byte> extent = extent_of(tensor);
          c10::DataPtr copy = c10::GetCPUAllocator()->allocate(extent.size());
          std::ranges::copy(extent, static_cast<std::byte*>(copy.get()));
          saved_.push_back({tensor, bytes_of(tensor), extent, std::move(copy)});
        }
      });
    }
  }

  ~Undo() {
    for (const Saved& saved : saved_) {
      if (bytes_of(saved.tensor) == saved.storage) {
        std::copy_n(static_cast<std::byte*>(saved.bytes.get()), saved.extent.size(),
                    saved.extent.begin());
      }
    }
    const std::lock_guard lock(generator_.mutex());
    generator_.set_offset(offset_);
  }

  Undo(const Undo&) = delete;
  Undo& operator=(const Undo&) = delete;

 private:
  struct Saved {
    Tensor tensor;
    const void* storage;  // an out= argument that grows gets another
    std::span<std::byte> extent;
    c10::DataPtr bytes;
  };

  at::Generator generator_;
  uint64_t offset_;
  std::vector<Saved> saved_;
};

// Zero is an index into anything, and one a divisor, a probability and a true assertion.
enum class StandIns { kNone, kZeroIntegers, kOnes };

void run_with(StandIns stand_ins, const bridge::Task& task, const Stack& arguments, size_t depth) {
  task.stack.resize(depth);
  task.stack.insert(task.stack.end(), arguments.begin(), arguments.end());
  for (const Operator::Operand& operand : task.op.operands) {
    if (stand_ins == StandIns::kNone || operand.written) {
      continue;
    }
    replace_tensors(task.stack[depth + operand.position], [&](const Tensor& tensor) {
      const bool ones = stand_ins == StandIns::kOnes;
      if (tensor.is_cpu() || (!ones && !c10::isIntegralType(tensor.scalar_type(), true))) {
        return tensor;
      }
      const internals::ExcludedKeys plain_calls(kCallersKeys);
      Tensor filled = bridge::empty_on(task.seen.device, tensor.sizes(), tensor.dtype());
      bridge::host_alias(filled).fill_(ones ? 1 : 0);
      return filled;
    });
  }
  bridge::run_task(task.op, task.seen, task.stack);
}

// See Note [Rehearsal].
void rehearse(const bridge::Task& task, const Stack& arguments, NewMemory& fresh) {
  const size_t depth = task.stack.size() - arguments.size();
  if (!needs_rehearsal(task.op, arguments)) {
    for (const Operator::Operand& operand : task.op.operands) {
      for_each_tensor(arguments[operand.position], [&](const Tensor& tensor) {
        if (operand.written && fresh.claim(tensor)) {
          std::ranges::fill(extent_of(tensor), std::byte{0});
        }
      });
    }
    task.stack.resize(depth);
    return;
  }
  const Undo undo(task, arguments, fresh);
  std::exception_ptr first_error;
  for (const StandIns stand_ins : {StandIns::kNone, StandIns::kZeroIntegers, StandIns::kOnes}) {
    try {
      run_with(stand_ins, task, arguments, depth);
      return;
    } catch (const c10::OutOfMemoryError&) {
      throw;
    } catch (const c10::Error&) {
      first_error = first_error ? first_error : std::current_exception();
    }
    if (task.op.moves_bytes) {
      break;
    }
  }
  std::rethrow_exception(first_error);
}

// Gives tensors that stay on their addresses whatever becomes of the originals, and that share
// storages as those do. They keep no block from being freed.
class Freezer {
 public:
  Freezer(const NewMemory& fresh, bool copies_host_values)
      : fresh_(fresh), copies_host_values_(copies_host_values) {}

  Tensor operator()(const Tensor& tensor, bool written) {
    Tensor& frozen = tensors_[internals::identity_of(tensor)];
    if (!frozen.defined()) {
      frozen = tensor.is_cpu() ? on_host(tensor, written) : on_device(tensor);
    }
    return frozen;
  }

  std::vector<const void*> take_older_blocks() { return std::exchange(older_blocks_, {}); }

 private:
  Tensor on_host(const Tensor& tensor, bool written) const {
    if (internals::is_wrapped_number(tensor)) {
      return tensor;
    }
    const Tensor alias = bridge::tensor_like(tensor, storage_of(tensor));
    return copies_host_values_ && !written ? alias.clone() : alias;
  }

  Tensor on_device(const Tensor& tensor) {
    if (internals::is_zero_tensor(tensor)) {
      return tensor;
    }
    const c10::Storage& source = storage_of(tensor);
    c10::Storage& frozen = storages_[internals::object_of(source)];
    if (!frozen) {
      frozen = bridge::storage_like(source, address_of(source));
    }
    return bridge::tensor_like(tensor, frozen);
  }

  c10::DataPtr address_of(const c10::Storage& source) {
    void* data = const_cast<void*>(source.data());
    const std::optional<device::Block> block = memory().find(data);
    if (data == nullptr || (block && fresh_.pool() && block->pool == fresh_.pool()->number())) {
      return {data, source.device()};
    }
    if (!block) {
      return internals::borrow(source, source.device());
    }
    memory().pin(data);
    if (block->serial < fresh_.first_serial()) {
      older_blocks_.push_back(data);
    }
    return {data, data, [](void* pinned) { memory().unpin(pinned); }, source.device()};
  }

  const NewMemory& fresh_;
  bool copies_host_values_;
  std::unordered_map<const void*, Tensor> tensors_;
  std::unordered_map<const c10::StorageImpl*, c10::Storage> storages_;
  std::vector<const void*> older_blocks_;
};

void describe_value(std::ostream& out, const c10::IValue& value) {
  if (value.isTensor() && value.toTensor().defined()) {
    const Tensor& tensor = value.toTensor();
    out << R"({"sizes": )" << tensor.sizes() << R"(, "dtype": ")"
        << c10::getDtypeNames(tensor.scalar_type()).first << R"(", "device": ")" << tensor.device()
        << R"(", "address": )" << reinterpret_cast<uintptr_t>(extent_of(tensor).data()) << '}';
  } else if (value.isList()) {
    const char* separator = "";
    out << '[';
    for (const c10::IValue& element : value.toListRef()) {
      describe_value(out << std::exchange(separator, ", "), element);
    }
    out << ']';
  } else if (value.isInt()) {
    out << value.toInt();
  } else if (value.isBool()) {
    out << (value.toBool() ? "true" : "false");
  } else if (value.isDouble() && std::isfinite(value.toDouble())) {
    out << value.toDouble();
  } else {
    out << "null";
  }
}

}  // namespace

NewMemory::NewMemory(std::shared_ptr<Pool> pool)
    : pool_(std::move(pool)), first_serial_(memory().next_serial()) {}

bool NewMemory::claim(const Tensor& tensor) {
  if (pool_ == nullptr || tensor.is_cpu()) {
    return false;
  }
  const std::optional<device::Block> block = memory().find(bytes_of(tensor));
  if (!block || block->pool != pool_->number() || block->serial < first_serial_) {
    return false;
  }
  const bool floating = tensor.is_floating_point() || tensor.is_complex();
  const std::lock_guard lock(mutex_);
  claimed_[bytes_of(tensor)] = {block->serial, storage_of(tensor).nbytes(),
                                floating && !bridge::is_tiled(tensor)};  // padding must stay zero
  return true;
}

void NewMemory::spoil(int device) {
  for (const auto& [data, claimed] : claimed_) {
    if (const auto block = memory().find(data); block && block->serial == claimed.serial) {
      std::memset(data, claimed.floating ? 0xff : 0, claimed.nbytes);
      // Not integers: the checker's poison would be a wild index in the next capture's rehearsal.
      if (bridge::Witness* witness = bridge::witness(); witness != nullptr && claimed.floating) {
        witness->allocated({data, device}, claimed.nbytes, /*adopted=*/false);
      }
    }
  }
}

RecordedTask::RecordedTask(const bridge::Task& task, NewMemory& memory,
                           const RecordedTask* replaced)
    : pool_(memory.pool()),
      op_(std::make_shared<const Operator>(task.op)),
      may_be_unloaded_(!bridge::is_built_in(task.op.name)),
      seen_(task.seen) {
  const Operator& op = task.op;
  const size_t depth = task.stack.size() - op.argument_count;
  const Stack arguments(op.arguments(task.stack), op.arguments(task.stack) + op.argument_count);
  const bridge::Unwatched unwatched;
  if (replaced == nullptr || !replaced->give_results_like_mine(task)) {
    rehearse(task, arguments, memory);
  }

  // Only now have the out= arguments their sizes. A copy reads the host's memory when it runs, and
  // anything else took the values when it was called.
  const internals::ExcludedKeys plain_calls(kCallersKeys);
  Freezer freeze(memory, /*copies_host_values=*/!op.moves_bytes);
  arguments_ = arguments;
  for (const Operator::Operand& operand : op.operands) {
    replace_tensors(arguments_[operand.position], [&](const Tensor& tensor) {
      if (operand.written) {
        memory.claim(tensor);
      }
      return freeze(tensor, operand.written);
    });
    for (const void* block : freeze.take_older_blocks()) {
      older_blocks_.emplace_back(block, operand.position);
    }
  }
  results_.assign(task.stack.begin() + static_cast<ptrdiff_t>(depth), task.stack.end());
  for (c10::IValue& result : results_) {
    replace_tensors(result, [&](const Tensor& tensor) {
      TORCH_CHECK_NOT_IMPLEMENTED(!bridge::is_compound(tensor), op.name, " gives a ",
                                  tensor.toString(), ", which cannot be captured or put off");
      return freeze(tensor, /*written=*/true);
    });
  }
  find_destinations(memory);
  prepare_routes();
}

bool RecordedTask::give_results_like_mine(const bridge::Task& task) const {
  const Tensors mine = tensors_in(arguments_);
  const Tensors theirs =
      tensors_in(c10::ArrayRef(task.stack).slice(task.stack.size() - task.op.argument_count));
  const auto alike = [](const Tensor& a, const Tensor& b) {
    return a.sizes() == b.sizes() && a.dtype() == b.dtype();
  };
  if (task.op.returns_view || seen_.older_path || !std::ranges::equal(mine, theirs, alike)) {
    return false;
  }
  task.stack.resize(task.stack.size() - task.op.argument_count);
  for (c10::IValue result : results_) {
    replace_tensors(result, [&](const Tensor& model) {
      const auto* same =
          std::ranges::find_if(mine, [&](const Tensor& each) { return each.is_same(model); });
      return same != mine.end() ? theirs[same - mine.begin()]
                                : bridge::empty_on(seen_.device, model.sizes(), model.dtype());
    });
    task.stack.push_back(std::move(result));
  }
  return true;
}

void RecordedTask::find_destinations(NewMemory& memory) {
  const Tensors operands = tensors_in(arguments_);
  for (const Tensor& result : tensors_in(results_)) {
    const auto shares = [&](const Tensor& other) { return other.is_alias_of(result); };
    const bool is_new = result.numel() > 0 && std::ranges::none_of(operands, shares);
    destinations_.push_back(is_new ? result : Tensor());
    if (is_new && !result.is_cpu() &&
        std::ranges::count(offers_, bytes_of(result), &bridge::Placement::Offer::data) == 0) {
      offers_.push_back({bytes_of(result), storage_of(result).nbytes()});
      memory.claim(result);
    }
  }
}

void RecordedTask::prepare_routes() {
  const Operator& op = *op_;
  const bool plain = !seen_.older_path && !may_be_unloaded_;
  if (plain && !seen_.any_tiled() && !op.moves_bytes && !op.generator_position) {
    host_arguments_ = arguments_;
    bridge::HostOperands aliases;
    for (const Operator::Operand& operand : op.operands) {
      replace_tensors(host_arguments_[operand.position], [&](const Tensor& tensor) {
        if (tensor.is_cpu()) {
          return tensor;
        }
        Tensor alias = aliases.add(tensor, operand.written, op.kernel.tiles);
        if (operand.written) {
          written_.emplace_back(tensor, alias);
        }
        return alias;
      });
    }
    if (op.device_position) {
      host_arguments_[*op.device_position] = c10::Device(c10::kCPU);
    }
  }
  route_ = plain && op.kernel.on_device != nullptr ? Route::kOnDevice : route_after_device();
}

bool RecordedTask::running() { return InsideReplay::active(); }

void RecordedTask::run(device::StreamId stream) const {
  std::optional<Operator> looked_up;
  if (may_be_unloaded_) {
    const size_t dot = std::min(name().find('.'), name().size());
    const auto handle = c10::Dispatcher::singleton().findSchema(
        {name().substr(0, dot), name().substr(std::min(dot + 1, name().size()))});
    TORCH_CHECK(handle, "replay: the operator ", name(), " has been unloaded since the capture");
    looked_up.emplace(*handle);
  }
  const Operator& op = looked_up ? *looked_up : *op_;

  const bridge::PlaceScope place({stream});
  const internals::ExcludedKeys plain_calls(kCallersKeys);
  const bridge::JudgedWhole when_recorded;
  const InsideReplay inside;
  Stack stack;
  const auto run = [&] { bridge::reporting_shortage(op.name, [&] { compute(op, stack); }); };
  if (!bridge::observed()) {
    run();
    return;
  }
  report_freed_memory();
  stack = arguments_;
  bridge::run_observed({op, seen_, stack}, [&] {
    run();
    stack = results_;
  });
}

void RecordedTask::compute(const Operator& op, Stack& stack) const {
  const bridge::Placement placement(offers_);
  const auto drop_results = c10::make_scope_exit([&] { stack.clear(); });
  // Only launch as a whole records the card's events.
  Route route = bridge::profiling() ? Route::kWhole : route_.load(std::memory_order_relaxed);
  if (route == Route::kOnDevice) {
    stack = arguments_;
    if (!op.kernel.on_device(stack)) {
      route_ = route = route_after_device();
    }
  }
  if (route == Route::kOnHost) {
    const bridge::ScratchScope scratch(seen_.device);
    stack = host_arguments_;
    bridge::run_relabelled(op, seen_, stack);
    write_back_restrided();
  } else if (route == Route::kWhole) {
    stack = arguments_;
    bridge::run_task(op, seen_, stack);
  }
  deliver(stack);
}

// A few CPU kernels give an out= argument strides of their own choice.
void RecordedTask::write_back_restrided() const {
  for (const auto& [tensor, alias] : written_) {
    if (!same_view(tensor, alias)) [[unlikely]] {
      route_ = Route::kWhole;
      copy_result(tensor, alias.clone());
    }
  }
}

void RecordedTask::deliver(const Stack& results) const {
  c10::SmallVector<std::pair<const Tensor*, Tensor>, 2> strays;
  size_t index = 0;
  for (const c10::IValue& value : results) {
    for_each_tensor(value, [&](const Tensor& result) {
      const Tensor& destination = destinations_.at(index++);
      if (destination.defined() && !same_view(destination, result)) {
        strays.emplace_back(&destination, result);
      }
    });
  }
  if (strays.empty()) {
    return;
  }
  // One may lie where another belongs.
  const bridge::Placement no_offers({});
  const bridge::ScratchScope scratch(seen_.device);
  for (auto& [destination, result] : strays) {
    if (std::ranges::count(offers_, bytes_of(result), &bridge::Placement::Offer::data) > 0) {
      Tensor moved = internals::empty_cpu(result.sizes(), result.scalar_type());
      bridge::copy_elements(moved, result);
      result = std::move(moved);
    }
  }
  for (const auto& [destination, result] : strays) {
    copy_result(*destination, result);
  }
}

void RecordedTask::copy_result(const Tensor& destination, const Tensor& result) const {
  TORCH_CHECK(result.sizes() == destination.sizes() && result.dtype() == destination.dtype(),
              "replay: ", name(), " gave a result of sizes ", result.sizes(), " and dtype ",
              result.dtype(), " where the capture has ", destination.sizes(), " and ",
              destination.dtype(), bridge::ending(bridge::Fault::kOpsValue));
  bridge::copy_elements(destination, result);
}

void RecordedTask::report_freed_memory() const {
  if (!bridge::checking()) {
    return;
  }
  for (const auto& [block, position] : older_blocks_) {
    if (!memory().find(block)) {
      bridge::report("replay-of-freed-memory", name(), " uses its argument '",
                     op_->handle.schema().arguments()[position].name(),
                     "', which was freed after it was captured");
    }
  }
}

std::string RecordedTask::describe() const {
  std::ostringstream out;
  out << R"("operator": ")" << name() << '"';
  for (const auto& [key, values] : {std::pair("arguments", &arguments_), {"results", &results_}}) {
    c10::List<c10::IValue> list(c10::AnyType::get());
    for (const c10::IValue& value : *values) {
      list.push_back(value);
    }
    describe_value(out << ", \"" << key << "\": ", list);
  }
  return out.str();
}

}  // namespace softnpu::graph
