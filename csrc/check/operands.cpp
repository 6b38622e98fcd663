#include "check/operands.h"

#include <unordered_map>

#include "card/documented.h"
#include "card/names.h"
#include "card/schema_notes.h"
#include "compat/storage.h"
#include "runtime/allocator.h"
#include "runtime/pinned.h"
#include "tensor/tensors.h"

namespace softnpu::check {
namespace {

using c10::DispatchKey;
using card::Note;

// With more indices than this, an access counts as partial.
constexpr int64_t kMostSlices = 256;

struct Usages {
  ForkSafeMutex mutex;
  std::unordered_multimap<std::string, Usage> by_name;
};

Usages& usages = *new Usages;

void read_documents(Usage& usage, std::string_view overload) {
  for (const auto& [name, dtype] : c10::getStringToDtypeMap()) {
    if (card::is_undocumented_dtype(overload, name)) {
      usage.undocumented_dtypes |= launch::dtype_bit(dtype);
    }
  }
  usage.unsupporting_chips = chips_where([&](const card::Chip& chip) {
    return card::is_documented_as_unsupported(overload, chip.series);
  });
}

Address storage_address(const at::Tensor& tensor) {
  return address_of(compat::unchecked_address(tensor::storage_of(tensor)));
}

struct Slices {
  int64_t dim;
  at::Tensor index;
};

// The one list of integers, short enough to go through, that says which slices a call touches.
std::optional<Slices> slices_of(const Usage& usage, const c10::IValue* arguments) {
  const c10::IValue& given = arguments[*usage.index_position];
  Slices slices{usage.dim_position ? arguments[*usage.dim_position].toInt() : 0};
  if (given.isTensor()) {
    slices.index = given.toTensor();
  } else {
    const c10::ArrayRef<c10::IValue> list = given.toListRef();
    for (size_t dim = 0; dim < list.size(); ++dim) {
      if (list[dim].isTensor() && list[dim].toTensor().defined()) {
        if (slices.index.defined()) {
          return std::nullopt;
        }
        slices = {static_cast<int64_t>(dim), list[dim].toTensor()};
      }
    }
  }
  const at::Tensor& index = slices.index;
  const bool readable = index.defined() && has_bytes(index) && index.numel() <= kMostSlices &&
                        !tensor::is_tiled(index) &&
                        (index.scalar_type() == c10::kLong || index.scalar_type() == c10::kInt);
  return readable ? std::optional(slices) : std::nullopt;
}

// The element at a row-major position.
int64_t index_at(const at::Tensor& index, int64_t position) {
  int64_t offset = 0;
  for (int64_t dim = index.dim() - 1; dim >= 0; --dim) {
    offset += position % index.size(dim) * index.stride(dim);
    position /= index.size(dim);
  }
  return index.scalar_type() == c10::kLong ? index.const_data_ptr<int64_t>()[offset]
                                           : index.const_data_ptr<int32_t>()[offset];
}

// An index that is out of range touches nothing: the kernel will refuse it.
void add_slices(const at::Tensor& tensor, const Slices& slices, Touch touch,
                std::vector<Touch>& touches) {
  const int64_t dim = slices.dim < 0 ? slices.dim + tensor.dim() : slices.dim;
  if (dim < 0 || dim >= tensor.dim()) {
    return;
  }
  c10::DimVector sizes(tensor.sizes());
  const int64_t count = std::exchange(sizes[dim], 1);
  const Address first = touch.access.footprint.begin;
  touch.access.footprint = Footprint::of(first, sizes, tensor.strides(), tensor.element_size());
  for (int64_t at = 0; at < slices.index.numel(); ++at) {
    int64_t slice = index_at(slices.index, at);
    slice += slice < 0 ? count : 0;
    if (slice >= 0 && slice < count) {
      touch.access.footprint.begin = first + slice * tensor.stride(dim) * tensor.element_size();
      touches.push_back(touch);
    }
  }
}

// Whether a write by index combines at least one element with what it held.
bool accumulates(const Usage& usage, const c10::IValue* arguments) {
  for (const Usage::Operand& operand : usage.operands) {
    bool empty = false;
    launch::for_each_tensor(arguments[operand.position], [&](const at::Tensor& tensor) {
      // A mask may select nothing.
      empty |= tensor.numel() == 0 || tensor.dtype() == at::kBool;
    });
    if (empty) {
      return false;
    }
  }
  for (const char* flag : {"accumulate", "include_self"}) {
    if (const std::optional<int> position = usage.schema.argumentIndexWithName(flag)) {
      return arguments[*position].toBool();
    }
  }
  return card::lists("index_add scatter_add", card::family_of(usage.name)) ||
         usage.schema.argumentIndexWithName("reduce");
}

bool is_all_poison(const Footprint& footprint) {
  return !footprint.any_run([](Address begin, Address end) {
    return std::any_of(bytes_at(begin), bytes_at(end), [](auto byte) { return byte != kPoison; });
  });
}

void add_operand(const Usage& usage, const Usage::Operand& operand, const c10::IValue* arguments,
                 Touches& touches) {
  const bool writes = operand.written && (!operand.written_only_in_training ||
                                          arguments[*usage.training_position].toBool());
  const bool unread =
      operand.overwritten || (operand.unread_if_beta_is_0 &&
                              arguments[*usage.beta_position].toScalar().toComplexDouble() == 0.0);
  if (unread && !writes) {
    return;
  }
  const std::optional<Slices> slices =
      operand.indexed && usage.index_position ? slices_of(usage, arguments) : std::nullopt;
  const bool partial = operand.indexed && !slices;
  // Only ATen's schemas say whether a written argument is read too, and whether all of it is
  // written.
  const bool known = writes ? usage.aten : usage.ours;
  const bool adds_to =
      usage.aten && operand.indexed && operand.position == 0 && accumulates(usage, arguments);

  launch::for_each_tensor(arguments[operand.position], [&](const at::Tensor& tensor) {
    std::optional<Touch> touch = touch_of(tensor, writes);
    if (!touch) {
      return;
    }
    touch->access.partial = partial;
    if (unread) {
      touch->fills = known && !partial;
    } else if (adds_to && (!partial || is_all_poison(touch->access.footprint))) {
      // The sum would no longer look like poison to a later read.
      touch->values = Touch::Values::kUsed;
      touch->fills = writes && !partial;
    } else if (operand.copied) {
      touch->values = writes ? Touch::Values::kIgnored : Touch::Values::kMoved;
    } else if (known && !partial) {
      touch->values = Touch::Values::kUsed;
      touch->fills = writes;
    }
    touch->asynchronous = touch->pinned && usage.is_copy && arguments[2].toBool();
    std::vector<Touch>& list =
        touch->pinned && !usage.is_copy ? touches.by_host : touches.by_stream;
    if (slices) {
      add_slices(tensor, *slices, *touch, list);
    } else {
      list.push_back(*std::move(touch));
    }
  });
}

}  // namespace

Usage::Usage(const launch::Operator& op)
    : schema(op.handle.schema()),
      aten(op.name.starts_with("aten::")),
      ours(launch::is_built_in(op.name)),
      is_copy(op.name == "aten::copy_") {
  const std::string_view family = card::family_of(op.overload);
  const auto noted = [&](Note note, std::string_view argument = {}) {
    return has_note(note, op.name, argument) || (ours && has_note(note, op.overload, argument));
  };
  collective = noted(Note::kCollective);
  name = collective ? op.overload : schema.name().substr(ours ? schema.name().find("::") + 2 : 0);
  beta_position = schema.argumentIndexWithName("beta");
  training_position = schema.argumentIndexWithName("training");
  if (aten && (family.starts_with("index") || card::lists("_index_put_impl embedding", family))) {
    dim_position = schema.argumentIndexWithName("dim");
    index_position = schema.argumentIndexWithName(dim_position ? "index" : "indices");
  }

  const bool touches_bytes = !op.returns_view && !op.handle.hasTag(at::Tag::inplace_view);
  for (const launch::Operator::Operand& operand : op.operands) {
    const c10::Argument& argument = schema.arguments()[operand.position];
    const std::string& called = argument.name();
    if (touches_bytes && !noted(Note::kUnread, called)) {
      operands.push_back({
          .position = operand.position,
          .written = operand.written,
          .written_only_in_training = training_position && noted(Note::kHiddenWrite, called),
          .overwritten = argument.is_out() || noted(Note::kOverwritten, called),
          .unread_if_beta_is_0 = beta_position && noted(Note::kUnreadIfBetaIs0, called),
          .indexed = noted(Note::kIndexed, called),
          .copied = noted(Note::kCopied, called),
      });
    }
  }
  std::ranges::stable_partition(operands, [](const Operand& operand) { return !operand.written; });

  computes = ours && !collective && std::ranges::none_of(operands, [&](const Operand& operand) {
               return operand.copied || (operand.written && (operand.indexed || !aten));
             });
  if (aten && op.card.exists()) {
    read_documents(*this, op.overload);
  }
  if (aten && card::lists("convolution _convolution", family)) {
    hf32_switch = "conv";
  } else if (aten && card::lists("mm bmm addmm baddbmm addbmm mv addmv", family)) {
    hf32_switch = "matmul";
  }
}

const Usage& usage_of(const std::string& name, const c10::OperatorHandle& handle) {
  std::unique_lock lock(usages.mutex);
  // A library may be unloaded, and its names be defined anew.
  for (auto [at, end] = usages.by_name.equal_range(name); at != end; ++at) {
    if (at->second.aten || at->second.schema == handle.schema()) {
      return at->second;
    }
  }
  lock.unlock();
  Usage usage{launch::Operator(handle)};
  lock.lock();
  return usages.by_name.emplace(name, std::move(usage))->second;
}

bool has_bytes(const at::Tensor& tensor) {
  constexpr c10::DispatchKeySet kNoBytes({DispatchKey::Python, DispatchKey::Functionalize,
                                          DispatchKey::ZeroTensor, DispatchKey::FuncTorchBatched,
                                          DispatchKey::FuncTorchGradWrapper});
  const c10::DispatchKeySet keys = tensor.key_set();
  return (keys.has(DispatchKey::PrivateUse1) || keys.has(DispatchKey::CPU)) &&
         !keys.has_any(kNoBytes) && tensor.has_storage() && tensor.numel() > 0 &&
         storage_address(tensor) != 0;
}

Footprint footprint_of(const at::Tensor& tensor) {
  const int64_t item_size = tensor.element_size();
  const Address first = storage_address(tensor) + tensor.storage_offset() * item_size;
  return tensor.is_contiguous() ? Footprint{first, tensor.numel() * item_size}
                                : Footprint::of(first, tensor.sizes(), tensor.strides(), item_size);
}

Footprint physical_footprint_of(const at::Tensor& tensor) {
  if (!tensor::is_tiled(tensor)) {
    return footprint_of(tensor);
  }
  return {storage_address(tensor), static_cast<int64_t>(tensor::storage_of(tensor).nbytes())};
}

Element element_of(const at::Tensor& tensor) {
  const c10::ScalarType dtype = tensor.scalar_type();
  const int64_t size = tensor.element_size();
  return {size, size == 1 ? dtype != c10::kBool : size == 2 && !c10::isFloatingType(dtype)};
}

std::optional<Touch> touch_of(const at::Tensor& tensor, bool writes) {
  if (!has_bytes(tensor)) {
    return std::nullopt;
  }
  const c10::Storage& storage = tensor::storage_of(tensor);
  Touch touch;
  if (tensor.is_cpu()) {
    const auto block = runtime::pinned_block(bytes_at(storage_address(tensor)));
    if (block.empty()) {
      return std::nullopt;
    }
    touch.pinned = true;
    touch.block = address_of(block.data());
    touch.block_size = std::ssize(block);
  } else if (runtime::is_own_block(storage.data_ptr())) {
    touch.block = storage_address(tensor);
    touch.block_size = static_cast<int64_t>(storage.nbytes());
  }
  touch.access = {footprint_of(tensor), writes};
  touch.element = element_of(tensor);
  if (tensor::is_tiled(tensor)) {
    touch.logical_size = static_cast<int64_t>(tensor::logical_nbytes(storage));
  }
  return touch;
}

Touches touches_of(const Usage& usage, const c10::IValue* arguments) {
  Touches touches;
  touches.by_stream.reserve(usage.operands.size());
  for (const Usage::Operand& operand : usage.operands) {
    add_operand(usage, operand, arguments, touches);
  }
  return touches;
}

}  // namespace softnpu::check
