// The operands as flat CPU tensors: over their own bytes where the layout allows, and else copies.
#pragma once

#include "compat/tensor.h"
#include "hccl/collective.h"
#include "tensor/relabel.h"
#include "tensor/tensors.h"

namespace softnpu::hccl {

inline Bytes bytes_of(const at::Tensor& flat) {
  return {static_cast<std::byte*>(flat.data_ptr()), flat.nbytes()};
}

inline at::Tensor flat_over(c10::Storage storage, const at::Tensor& model, int64_t offset,
                            int64_t count) {
  at::Tensor flat = tensor::tensor_over(std::move(storage), model.dtype());
  compat::set_row_major(flat, count);
  compat::set_offset(flat, offset);
  return flat;
}

inline bool is_whole_tiled(const at::Tensor& tensor) {
  return tensor::is_tiled(tensor) && tensor.is_contiguous() &&
         tensor.nbytes() == tensor::logical_nbytes(tensor.storage()) &&
         tensor::buffer_of(tensor).item_size == static_cast<int64_t>(tensor.itemsize());
}

class Staging {
 public:
  explicit Staging(Kind kind) : physical_(is_physical(kind)) {}

  enum Use { kRead = 1, kWrite = 2, kUpdate = 3 };

  at::Tensor flat(const at::Tensor& tensor, Use use) {
    const c10::Storage& storage = tensor.storage();
    if (physical_ && is_whole_tiled(tensor)) {
      const auto count = static_cast<int64_t>(storage.nbytes() / tensor.itemsize());
      return flat_over(tensor::host_storage(tensor::physical_bytes(storage).storage()), tensor, 0,
                       count);
    }
    if (tensor.is_contiguous() && !tensor::is_tiled(tensor)) {
      return flat_over(tensor::host_storage(storage), tensor, tensor.storage_offset(),
                       tensor.numel());
    }
    const at::Tensor host = tensor::host_alias(tensor);
    const at::Tensor copy =
        (use & kRead) != 0 ? tensor::row_major(host) : host.new_empty(host.sizes());
    if ((use & kWrite) != 0) {
      staged_.emplace_back(host, copy);
    }
    return copy.view(-1);
  }

  std::vector<at::Tensor> blocks(const std::vector<at::Tensor>& tensors, c10::IntArrayRef counts,
                                 Use use) {
    std::vector<at::Tensor> blocks;
    const size_t each = tensors.empty() ? 0 : counts.size() / tensors.size();
    for (const at::Tensor& tensor : tensors) {
      const at::Tensor whole = flat(tensor, use);
      const std::vector<at::Tensor> parts =
          each == 0 ? std::vector{whole}
                    : whole.split_with_sizes(counts.slice(blocks.size(), each));
      blocks.insert(blocks.end(), parts.begin(), parts.end());
    }
    return blocks;
  }

  void write_back() const {
    for (const auto& [host, copy] : staged_) {
      tensor::copy_elements(host, copy);
    }
  }

 private:
  bool physical_;
  std::vector<std::pair<at::Tensor, at::Tensor>> staged_;
};

}  // namespace softnpu::hccl
