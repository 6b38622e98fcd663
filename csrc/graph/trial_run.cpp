#include "graph/trial_run.h"

#include <ATen/MemoryOverlap.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstring>

#include "compat/dispatch.h"
#include "compat/storage.h"
#include "launch/check_rules.h"
#include "runtime/generator_state.h"
#include "tensor/relabel.h"
#include "tensor/tensors.h"

namespace softnpu::graph {
namespace {

using at::Tensor;
using launch::for_each_tensor;
using launch::OpInfo;
using launch::replace_tensors;
using launch::Stack;
using tensor::storage_of;

// An operator of ours with no result needs none, unless an empty out= argument must grow or a
// deferred task moves its generator. Among them are collectives and compiled kernels, which must
// not run on garbage or without peers.
bool needs_trial_run(const OpInfo& op, const Stack& arguments, const NewMemory& fresh) {
  const c10::FunctionSchema& schema = op.schema;
  const auto may_grow = [&](const OpInfo::Operand& operand) {
    const c10::IValue& value = arguments[operand.position];
    return operand.written && schema.arguments()[operand.position].kwarg_only() &&
           value.isTensor() && value.toTensor().numel() == 0;
  };
  return !op.name.starts_with("softnpu::") || !schema.returns().empty() ||
         std::ranges::any_of(op.operands, may_grow) ||
         (fresh.pool() == nullptr && op.handle.hasTag(at::Tag::nondeterministic_seeded));
}

// All that can be known of a call without reading an element.
void check_without_running(const launch::Task& task, const Stack& arguments) {
  const OpInfo& op = task.op;
  if (op.is(launch::Trait::kMovesBytes) ||
      !op.handle.hasKernelForDispatchKey(c10::DispatchKey::Meta)) {
    return;
  }
  Stack stack = arguments;
  launch::check_rules(op, task.info, stack.data());
  const compat::ExcludedKeys plain_calls(kCallersKeys);
  op.handle.callBoxedForDispatchKey(c10::DispatchKey::Meta, stack);
  for (const OpInfo::Operand& operand : op.operands) {
    if (operand.written) {
      for_each_tensor(arguments[operand.position],
                      [](const Tensor& tensor) { at::assert_no_internal_overlap(tensor); });
    }
  }
}

// Zeroes, with the size and format of `model`. Only the pages that are touched cost anything.
c10::Storage blank_like(const c10::Storage& model) {
  const size_t nbytes = model.nbytes();
  void* pages = mmap(nullptr, nbytes, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (pages == MAP_FAILED) {
    throw std::bad_alloc();
  }
  c10::DataPtr memory = c10::InefficientStdFunctionContext::makeDataPtr(
      pages, [nbytes](void* mapped) { munmap(mapped, nbytes); }, model.device());
  if (model.device().is_cpu()) {
    return {c10::Storage::use_byte_size_t(), nbytes, std::move(memory)};
  }
  const tensor::Descriptor* descriptor = tensor::descriptor_of(model);
  return tensor::make_storage(std::move(memory), nbytes,
                              descriptor != nullptr ? *descriptor : tensor::Descriptor());
}

// Moves every operand on an older storage that the task writes to a blank one. They overlap there
// as they did.
class Blanks {
 public:
  Blanks(const OpInfo& op, Stack& arguments, NewMemory& fresh) {
    const compat::ExcludedKeys plain_calls(kCallersKeys);
    for (const OpInfo::Operand& operand : op.operands) {
      replace_tensors(arguments[operand.position], [&](const Tensor& tensor) {
        const c10::Storage& storage = storage_of(tensor);
        const c10::StorageImpl* key = compat::object_of(storage);
        if (operand.written && !blanks_.contains(key) && !fresh.claim(tensor) &&
            storage.nbytes() > 0 && storage.data() != nullptr) {
          const c10::Storage& blank = blanks_[key] = blank_like(storage);
          older_[compat::object_of(blank)] = storage;
        }
        if (!blanks_.contains(key)) {
          return tensor;
        }
        Tensor& moved = moved_[compat::identity_of(tensor)];
        if (!moved.defined()) {
          moved = tensor::tensor_like(tensor, blanks_[key]);
          originals_[compat::identity_of(moved)] = tensor;
        }
        return moved;
      });
    }
  }

  // Carries the kernel's resizes over to the true operands, and puts those among the results.
  void carry_over(std::span<c10::IValue> results) const {
    for (const auto& [identity, original] : originals_) {
      const Tensor& moved = moved_.at(compat::identity_of(original));
      if (moved.sizes() != original.sizes() || moved.strides() != original.strides()) {
        tensor::resize(original, moved.sizes(), moved.strides());
      }
    }
    for (c10::IValue& value : results) {
      replace_tensors(value, [&](const Tensor& result) {
        if (const auto same = originals_.find(compat::identity_of(result));
            same != originals_.end()) {
          return same->second;
        }
        const auto viewed = older_.find(compat::object_of(storage_of(result)));
        return viewed == older_.end() ? result : tensor::tensor_like(result, viewed->second);
      });
    }
  }

 private:
  std::unordered_map<const c10::StorageImpl*, c10::Storage> blanks_;
  std::unordered_map<const c10::StorageImpl*, c10::Storage> older_;
  std::unordered_map<const void*, Tensor> moved_;
  std::unordered_map<const void*, Tensor> originals_;
};

// Zero is an index into anything, and one a divisor, a probability and a true assertion.
enum class StandIns { kNone, kZeroIntegers, kOnes };

void put_in(StandIns stand_ins, const launch::Task& task) {
  for (const OpInfo::Operand& operand : task.op.operands) {
    if (stand_ins == StandIns::kNone || operand.written) {
      continue;
    }
    replace_tensors(task.arguments()[operand.position], [&](const Tensor& tensor) {
      const bool ones = stand_ins == StandIns::kOnes;
      if (tensor.is_cpu() || (!ones && !c10::isIntegralType(tensor.scalar_type(), true))) {
        return tensor;
      }
      const compat::ExcludedKeys plain_calls(kCallersKeys);
      Tensor filled = tensor::empty_on(task.info.device, tensor.sizes(), tensor.dtype());
      tensor::host_alias(filled).fill_(ones ? 1 : 0);
      return filled;
    });
  }
}

}  // namespace

c10::IValue* generator_argument(const OpInfo& op, c10::IValue* arguments) {
  c10::IValue* named = op.generator_position ? arguments + *op.generator_position : nullptr;
  const bool on_npu = named != nullptr && named->isGenerator() && named->toGenerator().defined() &&
                      named->toGenerator().device().is_privateuseone();
  return on_npu ? named : nullptr;
}

at::Generator trial_run(const launch::Task& task, const Stack& arguments, NewMemory& fresh,
                        const at::Generator& generator) {
  const OpInfo& op = task.op;
  const size_t depth = task.stack.size() - arguments.size();
  if (!needs_trial_run(op, arguments, fresh)) {
    check_without_running(task, arguments);
    for (const OpInfo::Operand& operand : op.operands) {
      for_each_tensor(arguments[operand.position], [&](const Tensor& tensor) {
        if (operand.written && !fresh.is_claimed(tensor) && fresh.claim(tensor)) {
          std::memset(storage_of(tensor).mutable_data(), 0, storage_of(tensor).nbytes());
        }
      });
    }
    task.stack.resize(depth);
    return generator;
  }

  Stack harmless = arguments;
  const Blanks blanks(op, harmless, fresh);
  std::exception_ptr first_error;
  for (const StandIns stand_ins : {StandIns::kNone, StandIns::kZeroIntegers, StandIns::kOnes}) {
    at::Generator copy = runtime::fork_generator(generator);
    const runtime::DrawScope draws(copy);
    task.stack.resize(depth);
    task.stack.insert(task.stack.end(), harmless.begin(), harmless.end());
    if (c10::IValue* named = generator_argument(op, op.arguments(task.stack))) {
      *named = copy;
    }
    try {
      put_in(stand_ins, task);
      launch::execute(task);
      blanks.carry_over(std::span(task.stack).subspan(depth));
      return copy;
    } catch (const c10::OutOfMemoryError&) {
      throw;
    } catch (const c10::Error&) {
      first_error = first_error ? first_error : std::current_exception();
    }
    if (op.is(launch::Trait::kMovesBytes)) {
      break;
    }
  }
  std::rethrow_exception(first_error);
}

}  // namespace softnpu::graph
