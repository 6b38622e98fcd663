// A kernel that is not ours, such as one that Inductor compiled, as a task whose reads and writes
// launch can see.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <string>

namespace softnpu::launch {

struct ExternalKernel {
  // Takes the tensors' addresses in the order of the operator's arguments.
  using Entry = void (*)(void* const* tensors, const int64_t* sizes);

  // The entry must stay loaded.
  ExternalKernel(std::string name, Entry entry, size_t updated, size_t read, size_t written);

  // `tensors` are those that it updates, reads and only writes, in that order.
  void launch(c10::ArrayRef<at::Tensor> tensors, c10::IntArrayRef sizes) const;

  size_t tensor_count() const { return updated + read + written; }

  c10::IValue name;
  int64_t number;
  size_t updated;
  size_t read;
  size_t written;
};

}  // namespace softnpu::launch
