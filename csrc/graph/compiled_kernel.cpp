#include "graph/compiled_kernel.h"

#include <torch/library.h>

#include <deque>

#include "bridge/kernel.h"
#include "bridge/launch.h"
#include "bridge/profiler_events.h"
#include "bridge/tensors.h"
#include "device/fork_safe_mutex.h"
#include "internals/dispatch.h"
#include "ops/format_cast.h"

namespace softnpu::graph {
namespace {

constexpr const char* kName = "softnpu::compiled_kernel";
enum Argument : uint8_t { kUpdated, kRead, kWritten, kSizes, kKernel, kLabel, kArgumentCount };

device::ForkSafeMutex& mutex = *new device::ForkSafeMutex;
auto& entries = *new std::deque<CompiledKernel::Entry>;

CompiledKernel::Entry entry_of(int64_t number) {
  const std::lock_guard lock(mutex);
  return entries.at(number);
}

// It needs only addresses, so npu tensors and their host aliases are the same to it.
bool run(bridge::Stack& stack) {
  const c10::IValue* arguments = &*(stack.end() - kArgumentCount);
  c10::SmallVector<void*, 32> addresses;
  for (const Argument list : {kUpdated, kRead, kWritten}) {
    for (const c10::IValue& tensor : arguments[list].toListRef()) {
      addresses.push_back(const_cast<void*>(tensor.toTensor().const_data_ptr()));
    }
  }
  const bridge::EventScope event =
      bridge::profiling() ? bridge::begin_event(arguments[kLabel].toStringRef()) : nullptr;
  entry_of(arguments[kKernel].toInt())(addresses.data(), arguments[kSizes].toDimVector().data());
  stack.resize(stack.size() - kArgumentCount);
  return true;
}

const bridge::Kernels kKernels = {{kName, run}, {kName, nullptr, run}};

const bridge::Operator& the_operator() {
  static const bridge::Operator& op =
      *new bridge::Operator(c10::Dispatcher::singleton().findSchemaOrThrow(kName, ""));
  return op;
}

// Only the compiled code knows the sizes that make a call safe.
void refuse_call(const c10::OperatorHandle& /*handle*/, bridge::Stack* /*stack*/) {
  TORCH_CHECK(false, kName, " is called only by compiled code");
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(softnpu, library) {
  library.def(
      "compiled_kernel(Tensor(a!)[] updated, Tensor[] read, Tensor(b!)[] written, int[] sizes, "
      "int kernel, str name) -> ()");
  bridge::add_own_operator(kName, {"updated read written", bridge::Tiles::kRemoved});
  library.impl("compiled_kernel", c10::DispatchKey::PrivateUse1,
               torch::CppFunction::makeFromBoxedFunction<refuse_call>());
}

CompiledKernel::CompiledKernel(std::string name, Entry entry, size_t updated, size_t read,
                               size_t written)
    : name(std::move(name)), updated(updated), read(read), written(written) {
  const std::lock_guard lock(mutex);
  number = std::ssize(entries);
  entries.push_back(entry);
}

void CompiledKernel::launch(c10::ArrayRef<at::Tensor> tensors, c10::IntArrayRef sizes) const {
  // The code addresses the logical buffer, so it gets the same view of a plain copy of all of it.
  c10::SmallVector<std::pair<const at::Tensor*, at::Tensor>, 1> to_retile;
  bridge::Stack stack;
  stack.reserve(kArgumentCount);
  for (const size_t count : {updated, read, written}) {
    c10::List<at::Tensor> list;
    list.reserve(count);
    for (const at::Tensor& tensor : tensors.slice(0, count)) {
      if (!bridge::is_tiled(tensor)) [[likely]] {
        list.push_back(tensor);
        continue;
      }
      list.push_back(ops::in_base_format(tensor));
      if (stack.size() != kRead) {
        to_retile.emplace_back(&tensor, list.get(list.size() - 1));
      }
    }
    stack.emplace_back(std::move(list));
    tensors = tensors.slice(count);
  }
  stack.emplace_back(sizes);
  stack.emplace_back(number);
  stack.push_back(name);
  bridge::launch(the_operator(), stack);
  for (const auto& [tiled, plain] : to_retile) {
    const internals::ExcludedKeys no_autograd(c10::autograd_dispatch_keyset_with_ADInplaceOrView);
    tiled->copy_(plain);
  }
}

}  // namespace softnpu::graph
