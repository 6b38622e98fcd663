// A task that is kept to be run later, any number of times, on the same addresses.
#pragma once

#include <atomic>

#include "device/pending_work.h"
#include "graph/new_memory.h"
#include "launch/observer.h"
#include "runtime/allocator.h"

namespace softnpu::graph {

class RecordedTask final : public device::Work {
 public:
  // Leaves the results on the task's stack. If it is to replace a task of the same operator and
  // shapes, their results are alike and no trial run is needed. With no pool and nothing to
  // replace, it is work that is deferred, and draws its random numbers now.
  RecordedTask(const launch::Task& task, NewMemory& memory, const RecordedTask* replaced = nullptr);

  void run(device::StreamId stream) const override;
  // A JSON object's members.
  std::string describe() const override;

  const std::string& name() const { return op_->name; }

  // Whether this thread is inside run().
  static bool running();

 private:
  // The ways to run it, from the shortest. Each may hand over to the next for good.
  enum class Route { kOnDevice, kOnHost, kWhole };

  bool give_results_like_mine(const launch::Task& task) const;
  void find_destinations(NewMemory& memory);
  void prepare_routes();
  Route route_after_device() const {
    return host_arguments_.empty() ? Route::kWhole : Route::kOnHost;
  }

  void compute(const launch::Operator& op, launch::Stack& stack) const;
  void write_back_restrided() const;
  void deliver(const launch::Stack& results) const;
  void copy_result(const at::Tensor& destination, const at::Tensor& result) const;
  void report_freed_memory() const;

  std::shared_ptr<Pool> pool_;
  std::shared_ptr<const launch::Operator> op_;
  bool may_be_unloaded_;
  bool may_draw_;
  launch::OperandInfo info_;
  at::Generator generator_;
  launch::Stack arguments_;
  launch::Stack
      host_arguments_;  // the same as CPU tensors, if the kernel can take them as they are
  std::vector<std::pair<at::Tensor, at::Tensor>> written_;  // on the device, and its host alias
  launch::Stack results_;
  std::vector<at::Tensor> destinations_;  // one for each tensor result; undefined for an operand
  std::vector<runtime::Placement::Offer> offers_;
  std::vector<std::pair<const void*, size_t>> older_blocks_;  // and the argument of each
  mutable std::atomic<Route> route_;
};

}  // namespace softnpu::graph
