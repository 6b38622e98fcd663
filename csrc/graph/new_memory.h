// The memory allocated since a recording began.
#pragma once

#include <ATen/core/Tensor.h>

#include <mutex>
#include <unordered_map>
#include <unordered_set>

#include "graph/pool.h"

namespace softnpu::graph {

class NewMemory {
 public:
  // With no pool, a task keeps the pages of all its operands from being reused.
  explicit NewMemory(std::shared_ptr<Pool> pool = nullptr);

  const std::shared_ptr<Pool>& pool() const { return pool_; }
  int64_t first_serial() const { return first_serial_; }

  // Whether the block is new memory of the pool.
  bool holds(const void* block) const { return serial_of(block).has_value(); }

  // The same for a tensor that a task writes. A trial run may write it for good.
  bool claim(const at::Tensor& tensor);
  bool is_claimed(const at::Tensor& tensor) const;

  // The other blocks, whose addresses the tasks have kept.
  void note_use(const void* block);
  bool uses(const void* block) const;

  // On the card a capture computes nothing. So what the trial runs left in the claimed blocks that
  // still live is replaced: floats by NaN, and the rest by zero. No claim may follow.
  void poison();

 private:
  struct Block {
    int64_t serial;
    size_t nbytes;
    int device;
    bool floating;
  };

  std::optional<int64_t> serial_of(const void* block) const;

  std::shared_ptr<Pool> pool_;
  int64_t first_serial_;
  mutable std::mutex mutex_;
  std::unordered_map<const void*, Block> claimed_;
  std::unordered_set<const void*> used_;
};

}  // namespace softnpu::graph
