// A task that is kept to be run later, any number of times, on the same addresses.
#pragma once

#include "device/pending_work.h"
#include "graph/new_memory.h"
#include "launch/observer.h"
#include "launch/prepared_call.h"
#include "runtime/allocator.h"

namespace softnpu::graph {

class RecordedTask final : public device::Work {
 public:
  // Leaves the results on the task's stack. If it is to replace a task of the same operator and
  // shapes, their results are alike and no trial run is needed. With no pool and nothing to
  // replace, it is work that is deferred, and draws its random numbers now.
  RecordedTask(const launch::Task& task, NewMemory& memory, const RecordedTask* replaced = nullptr);

  void run(device::StreamId stream) const override;
  std::string describe() const override { return name(); }

  const std::string& name() const { return op_->name; }
  const launch::Stack& arguments() const { return call_->arguments(); }
  const launch::Stack& results() const { return results_; }

 private:
  bool give_results_like_mine(const launch::Task& task) const;
  void find_destinations(NewMemory& memory);

  void deliver(const launch::Stack& results) const;
  void copy_result(const at::Tensor& destination, const at::Tensor& result) const;
  void report_freed_memory() const;

  std::shared_ptr<Pool> pool_;
  const launch::OpInfo* op_;
  bool may_draw_;
  at::Generator generator_;
  std::optional<launch::PreparedCall> call_;
  launch::Stack results_;
  std::vector<at::Tensor> destinations_;  // one for each tensor result; undefined for an operand
  std::vector<runtime::Placement::Offer> offers_;
  std::vector<std::pair<const void*, size_t>> older_blocks_;  // and the argument of each
};

}  // namespace softnpu::graph
