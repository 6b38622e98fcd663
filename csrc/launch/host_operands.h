// The operands of one call as a CPU kernel sees them, and the way back for what it writes.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/SmallVector.h>

#include <unordered_map>

#include "launch/op_info.h"

namespace softnpu::launch {

// What a kernel writes of an operand. Where it works on a copy, only that may go back, since
// another thread may be writing the rest.
enum class Reach {
  kAll,
  kSome,
  kSomeInTiles,  // and it needs no copy
};

Reach reach_of(const OpInfo& op, const OpInfo::Operand& written);

class HostOperands {
 public:
  // A CPU tensor for an npu one. A plain one is an alias, and aliases share a storage as their
  // originals do, so that PyTorch's overlap checks hold. A tiled one is a copy of the part in view.
  // Add what is written first.
  at::Tensor add(const at::Tensor& tensor, bool written, Tiles tiles, Reach reach = Reach::kAll);

  // For a kernel that is not ours or PyTorch's, and so may keep what it is given.
  void keep_aliases_alive() const;

  // Carries the kernel's writes and resizes over to the npu tensors.
  void write_back();

  // The npu tensor that `result` stands for, or an undefined one. With `views`, a new view of an
  // operand counts too.
  at::Tensor original_of(const at::Tensor& result, bool views) const;

  // `result` on a device: a view of an operand if it is one, and otherwise adopted. So is each part
  // of a non-strided one.
  at::Tensor brought_to(c10::DeviceIndex device, const at::Tensor& result) const;

 private:
  struct Operand {
    at::Tensor device;
    at::Tensor host;
    bool written;
    const void* memory;  // where `host`'s storage lay before the kernel ran
    // If tiled: the distinct elements of `device`, and their plain copy, which `host` is a view of.
    at::Tensor part;
    at::Tensor staged;
    at::Tensor before;  // another copy, if only what changes is to go back
  };

  at::Tensor add_non_strided(const at::Tensor& tensor, bool written);
  const Operand* first_on(const c10::StorageImpl* storage);
  static void stage(Operand& operand, Reach reach);
  static void write_back(const Operand& operand);

  c10::SmallVector<Operand, 4> operands_;
  std::vector<Operand> non_strideds_;                          // their parts are among the operands
  std::unordered_map<const c10::StorageImpl*, size_t> index_;  // only for long lists
  size_t indexed_ = 0;
};

}  // namespace softnpu::launch
