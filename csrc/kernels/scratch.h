// Working memory for kernels.
#pragma once

#include <cstddef>
#include <cstdint>

namespace softnpu::kernels {

// Uninitialized bytes, aligned to a cache line, from a stack that the calling thread keeps. Its
// pages stay mapped, so that a kernel's second call faults none in. What does not fit comes from
// a ScratchSource, and may throw. Other threads may use the bytes while the object lives.
class Scratch {
 public:
  static constexpr size_t kBytesPerThread = size_t{32} << 20;

  explicit Scratch(size_t nbytes);
  ~Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  [[gnu::always_inline]] static Scratch of_floats(int64_t count) {
    return Scratch(static_cast<size_t>(count) * sizeof(float));
  }

  template <class T>
  [[gnu::always_inline]] T* as() const {
    return static_cast<T*>(data_);
  }

  [[gnu::always_inline]] float* floats() const { return as<float>(); }

 private:
  void* data_;
  size_t stacked_bytes_ = 0;
};

}  // namespace softnpu::kernels
