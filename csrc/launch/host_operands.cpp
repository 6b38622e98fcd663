#include "launch/host_operands.h"

#include <ATen/MemoryOverlap.h>

#include <algorithm>

#include "compat/storage.h"
#include "compat/tensor.h"
#include "runtime/violation.h"
#include "tensor/keep_alive.h"
#include "tensor/non_strided.h"
#include "tensor/partial_copy.h"
#include "tensor/relabel.h"
#include "tensor/tensors.h"

namespace softnpu::launch {
namespace {

constexpr size_t kLongestScan = 16;

at::Tensor restrided(const at::Tensor& tensor, c10::IntArrayRef sizes, c10::IntArrayRef strides) {
  at::Tensor view = tensor::tensor_like(tensor, tensor::storage_of(tensor));
  compat::set_geometry(view, sizes, strides);
  return view;
}

}  // namespace

Reach reach_of(const OpInfo& op, const OpInfo::Operand& written) {
  if (written.is(Access::kWrittenInTiles)) {
    return Reach::kSomeInTiles;
  }
  const bool all = written.is(Access::kOverwritten) || op.handle.hasTag(at::Tag::pointwise);
  return op.built_in && all ? Reach::kAll : Reach::kSome;
}

at::Tensor HostOperands::add(const at::Tensor& tensor, bool written, Tiles tiles, Reach reach) {
  if (tensor::is_non_strided(tensor)) {
    return add_non_strided(tensor, written);
  }
  const Operand* earlier = first_on(compat::object_of(tensor::storage_of(tensor)));
  if (earlier != nullptr && earlier->device.is_same(tensor) &&
      !(earlier->written && tensor::is_tiled(earlier->host))) {
    return earlier->host;
  }
  Operand operand{tensor, {}, written};
  const bool shares_written = earlier != nullptr && earlier->written;
  const bool keeps_tiles =
      written ? reach == Reach::kSomeInTiles : !shares_written && tiles == Tiles::kKept;
  if (tensor::is_tiled(tensor) && !keeps_tiles) {
    if (shares_written) {
      at::assert_no_partial_overlap(earlier->device, tensor);
    }
    stage(operand, reach);
  } else {
    operand.host = tensor::tensor_like(
        tensor, earlier != nullptr ? tensor::storage_of(earlier->host)
                                   : tensor::host_storage(tensor::storage_of(tensor)));
  }
  operand.memory = tensor::storage_of(operand.host).data();
  operands_.push_back(std::move(operand));
  return operands_.back().host;
}

at::Tensor HostOperands::add_non_strided(const at::Tensor& tensor, bool written) {
  for (const Operand& earlier : non_strideds_) {
    if (earlier.device.is_same(tensor)) {
      return earlier.host;
    }
  }
  at::Tensor host = tensor::with_parts(tensor, [&](const at::Tensor& part) {
    tensor::check_in_storage(tensor.toString(), part);
    return part.is_cpu() ? part : add(part, written, Tiles::kRemoved);
  });
  non_strideds_.push_back({tensor, host, written});
  return host;
}

const HostOperands::Operand* HostOperands::first_on(const c10::StorageImpl* storage) {
  const auto storage_at = [&](size_t position) {
    return compat::object_of(tensor::storage_of(operands_[position].device));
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
  if (tensor.numel() > 0 && tensor::may_overlap_itself(distinct, strides)) {
    const auto span = static_cast<int64_t>(compat::strided_nbytes(distinct, strides, 1));
    operand.part = restrided(tensor, {span}, {1});
    reach = Reach::kSome;
    operand.staged = tensor::plain(operand.part);
  } else {
    operand.part = restrided(tensor, distinct, strides);
    operand.staged = tensor::plain(operand.part);
    for (size_t d = 0; d < strides.size(); ++d) {
      strides[d] = strides[d] == 0 ? 0 : operand.staged.strides()[d];
    }
  }
  if (operand.written && reach != Reach::kAll) {
    operand.before = operand.staged.clone();
  }
  operand.host = restrided(operand.staged, tensor.sizes(), strides);
}

void HostOperands::keep_aliases_alive() const {
  for (const Operand& operand : operands_) {
    tensor::keep_alive(tensor::storage_of(operand.host), tensor::storage_of(operand.device));
  }
}

void HostOperands::write_back() {
  for (const Operand& operand : operands_) {
    if (operand.written) {
      write_back(operand);
    }
  }
  for (const Operand& non_strided : non_strideds_) {
    if (non_strided.written) {
      tensor::assign_non_strided(non_strided.device,
                                 brought_to(non_strided.device.device().index(), non_strided.host));
    }
  }
}

void HostOperands::write_back(const Operand& operand) {
  const at::Tensor& host = operand.host;
  const at::Tensor& device = operand.device;
  const bool stayed = tensor::storage_of(host).data() == operand.memory;
  if (stayed && host.sizes() == device.sizes()) {
    if (operand.before.defined()) {
      tensor::write_changes(operand.part, operand.staged, operand.before);
      return;
    }
    if (operand.staged.defined()) {
      tensor::copy_elements(operand.part, operand.staged);
      return;
    }
    if (host.strides() == device.strides()) {
      return;
    }
  }
  // The kernel resized it, as for an out= argument of another shape.
  const bool in_place = stayed && !operand.staged.defined();
  if (host.is_contiguous() ||
      (host.is_non_overlapping_and_dense() && !runtime::in_force("row-major-results"))) {
    tensor::resize(device, host.sizes(), host.strides());
    if (!in_place) {
      tensor::copy_elements(device, host);
    }
    return;
  }
  const at::Tensor values = tensor::row_major(host);
  tensor::resize(device, values.sizes(), values.strides());
  tensor::copy_elements(device, values);
}

at::Tensor HostOperands::original_of(const at::Tensor& result, bool views) const {
  if (result.use_count() == 1 && !views) {
    return {};
  }
  if (tensor::is_non_strided(result)) {
    const auto same = std::ranges::find_if(
        non_strideds_, [&](const Operand& each) { return each.host.is_same(result); });
    if (same != non_strideds_.end()) {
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
    if (views && !operand.staged.defined() &&
        tensor::storage_of(operand.host).data() == operand.memory &&
        tensor::storage_of(result).is_alias_of(tensor::storage_of(operand.host))) {
      return tensor::tensor_like(result, tensor::storage_of(operand.device));
    }
  }
  return {};
}

at::Tensor HostOperands::brought_to(c10::DeviceIndex device, const at::Tensor& result) const {
  if (tensor::is_non_strided(result)) {
    return tensor::with_parts(result,
                              [&](const at::Tensor& part) { return brought_to(device, part); });
  }
  at::Tensor view = original_of(result, /*views=*/true);
  return view.defined() && view.device().index() == device
             ? view
             : tensor::adopt(result, device, layout::by_rank(result.dim()));
}

}  // namespace softnpu::launch
