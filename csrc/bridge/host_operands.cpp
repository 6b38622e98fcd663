#include "bridge/host_operands.h"

#include <ATen/MemoryOverlap.h>

#include <algorithm>

#include "bridge/card_rules.h"
#include "bridge/compound.h"
#include "bridge/lasting_alias.h"
#include "bridge/partial_copy.h"
#include "bridge/relabel.h"
#include "bridge/schema_notes.h"
#include "bridge/tensors.h"
#include "internals/storage.h"
#include "internals/tensor.h"

namespace softnpu::bridge {
namespace {

constexpr size_t kLongestScan = 16;

at::Tensor restrided(const at::Tensor& tensor, c10::IntArrayRef sizes, c10::IntArrayRef strides) {
  at::Tensor view = tensor_like(tensor, storage_of(tensor));
  internals::set_geometry(view, sizes, strides);
  return view;
}

}  // namespace

Reach reach_of(const Operator& op, const Operator::Operand& written) {
  if (!is_built_in(op.name)) {
    return Reach::kSome;
  }
  const c10::Argument& argument = op.handle.schema().arguments()[written.position];
  if (has_note(Note::kWrittenInTiles, op.overload, argument.name())) {
    return Reach::kSomeInTiles;
  }
  const bool all = argument.is_out() || op.handle.hasTag(at::Tag::pointwise) ||
                   has_note(Note::kOverwritten, op.overload, argument.name());
  return all ? Reach::kAll : Reach::kSome;
}

at::Tensor HostOperands::add(const at::Tensor& tensor, bool written, Tiles tiles, Reach reach) {
  if (is_compound(tensor)) {
    return add_compound(tensor, written);
  }
  const Operand* earlier = first_on(internals::object_of(storage_of(tensor)));
  if (earlier != nullptr && earlier->device.is_same(tensor) &&
      !(earlier->written && is_tiled(earlier->host))) {
    return earlier->host;
  }
  Operand operand{tensor, {}, written};
  const bool shares_written = earlier != nullptr && earlier->written;
  const bool keeps_tiles =
      written ? reach == Reach::kSomeInTiles : !shares_written && tiles == Tiles::kKept;
  if (is_tiled(tensor) && !keeps_tiles) {
    if (shares_written) {
      at::assert_no_partial_overlap(earlier->device, tensor);
    }
    stage(operand, reach);
  } else {
    operand.host = tensor_like(
        tensor, earlier != nullptr ? storage_of(earlier->host) : host_storage(storage_of(tensor)));
  }
  operand.memory = storage_of(operand.host).data();
  operands_.push_back(std::move(operand));
  return operands_.back().host;
}

at::Tensor HostOperands::add_compound(const at::Tensor& tensor, bool written) {
  for (const Operand& earlier : compounds_) {
    if (earlier.device.is_same(tensor)) {
      return earlier.host;
    }
  }
  at::Tensor host = with_parts(tensor, [&](const at::Tensor& part) {
    check_in_storage(tensor.toString(), part);
    return part.is_cpu() ? part : add(part, written, Tiles::kRemoved);
  });
  compounds_.push_back({tensor, host, written});
  return host;
}

const HostOperands::Operand* HostOperands::first_on(const c10::StorageImpl* storage) {
  const auto storage_at = [&](size_t position) {
    return internals::object_of(storage_of(operands_[position].device));
  };
  if (operands_.size() <= kLongestScan) {
    for (size_t position = 0; position < operands_.size(); ++position) {
      if (storage_at(position) == storage) {
        return &operands_[position];
      }
    }
    return nullptr;
  }
  for (; indexed_ < operands_.size(); ++indexed_) {
    index_.emplace(storage_at(indexed_), indexed_);
  }
  const auto found = index_.find(storage);
  return found == index_.end() ? nullptr : &operands_[found->second];
}

// The copy repeats an element wherever the view does, so that a kernel sees the same overlaps.
void HostOperands::stage(Operand& operand, Reach reach) {
  const at::Tensor& tensor = operand.device;
  c10::DimVector distinct(tensor.sizes());
  for (size_t d = 0; d < distinct.size(); ++d) {
    if (tensor.strides()[d] == 0) {
      distinct[d] = std::min<int64_t>(distinct[d], 1);
    }
  }
  c10::DimVector strides(tensor.strides());
  if (tensor.numel() > 0 && may_overlap_itself(distinct, strides)) {
    const auto span = static_cast<int64_t>(internals::strided_nbytes(distinct, strides, 1));
    operand.part = restrided(tensor, {span}, {1});
    reach = Reach::kSome;
    operand.staged = plain(operand.part);
  } else {
    operand.part = restrided(tensor, distinct, strides);
    operand.staged = plain(operand.part);
    for (size_t d = 0; d < strides.size(); ++d) {
      strides[d] = strides[d] == 0 ? 0 : operand.staged.strides()[d];
    }
  }
  if (operand.written && reach != Reach::kAll) {
    operand.before = operand.staged.clone();
  }
  operand.host = restrided(operand.staged, tensor.sizes(), strides);
}

void HostOperands::make_aliases_last() const {
  for (const Operand& operand : operands_) {
    make_alias_last(storage_of(operand.host), storage_of(operand.device));
  }
}

void HostOperands::write_back() {
  for (const Operand& operand : operands_) {
    if (operand.written) {
      write_back(operand);
    }
  }
  for (const Operand& compound : compounds_) {
    if (compound.written) {
      assign_compound(compound.device, brought_to(compound.device.device().index(), compound.host));
    }
  }
}

void HostOperands::write_back(const Operand& operand) {
  const at::Tensor& host = operand.host;
  const at::Tensor& device = operand.device;
  const bool stayed = storage_of(host).data() == operand.memory;
  if (stayed && host.sizes() == device.sizes()) {
    if (operand.before.defined()) {
      write_changes(operand.part, operand.staged, operand.before);
      return;
    }
    if (operand.staged.defined()) {
      copy_elements(operand.part, operand.staged);
      return;
    }
    if (host.strides() == device.strides()) {
      return;
    }
  }
  // The kernel resized it, as for an out= argument of another shape.
  const bool in_place = stayed && !operand.staged.defined();
  if (host.is_contiguous() ||
      (host.is_non_overlapping_and_dense() && !holds("row-major-results"))) {
    resize(device, host.sizes(), host.strides());
    if (!in_place) {
      copy_elements(device, host);
    }
    return;
  }
  const at::Tensor values = row_major(host);
  resize(device, values.sizes(), values.strides());
  copy_elements(device, values);
}

at::Tensor HostOperands::original_of(const at::Tensor& result, bool views) const {
  if (result.use_count() == 1 && !views) {
    return {};
  }
  if (is_compound(result)) {
    const auto same = std::ranges::find_if(
        compounds_, [&](const Operand& each) { return each.host.is_same(result); });
    if (same != compounds_.end()) {
      return same->device;
    }
    return views ? brought_to(operands_[0].device.device().index(), result) : at::Tensor();
  }
  for (const Operand& operand : operands_) {
    if (operand.host.is_same(result)) {
      return operand.device;
    }
  }
  for (const Operand& operand : operands_) {
    if (views && !operand.staged.defined() && storage_of(operand.host).data() == operand.memory &&
        storage_of(result).is_alias_of(storage_of(operand.host))) {
      return tensor_like(result, storage_of(operand.device));
    }
  }
  return {};
}

at::Tensor HostOperands::brought_to(c10::DeviceIndex device, const at::Tensor& result) const {
  if (is_compound(result)) {
    return with_parts(result, [&](const at::Tensor& part) { return brought_to(device, part); });
  }
  at::Tensor view = original_of(result, /*views=*/true);
  return view.defined() && view.device().index() == device
             ? view
             : adopt(result, device, layout::by_rank(result.dim()));
}

}  // namespace softnpu::bridge
