// What a call returns. Collectives are over by then, so waiting only orders streams. Waiting for a
// transfer also blocks the host, which the checker is not told.
#pragma once

#include <c10/core/StreamGuard.h>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "device/settings.h"
#include "hccl/tasks.h"
#include "runtime/profiler_events.h"
#include "runtime/runtime.h"

namespace softnpu::hccl {

class Work final : public c10d::Work {
 public:
  Work(const Group& group, c10d::OpType type)
      : c10d::Work(group.rank(), type), group_(group.id()), sequence_(group.collectives_run()) {}

  void add(const Collective& call, Launched launched) {
    const auto& results = call.outputs.empty() ? call.inputs : call.outputs;
    results_.insert(results_.end(), results.begin(), results.end());
    std::optional<Collective> wait;
    if (is_transfer(call.kind)) {
      wait = Collective{Kind::kWait, call.inputs, call.outputs, call.root};
    }
    parts_.push_back({std::move(launched), std::move(wait)});
    sequence_ += is_transfer(call.kind) ? 0 : 1;
  }

  bool wait(Duration timeout) override {
    static const bool blocking = device::read_switch(
        "TORCH_HCCL_BLOCKING_WAIT", device::read_switch("HCCL_BLOCKING_WAIT", false));
    for (Part& part : parts_) {
      if (part.wait && (part.transfer == nullptr ||
                        (!blocking && runtime::profiling() && !part.transfer->is_over()))) {
        part.end = launch(*Group::with_id(group_), *part.wait, part.transfer).end;
        part.wait.reset();
      }
      if (part.transfer != nullptr) {
        part.transfer->wait(blocking && timeout.count() > 0 ? std::optional(timeout)
                                                            : std::nullopt);
      }
      const c10::DeviceIndex device = part.stream.device_index();
      part.end.block(runtime::to_stream(runtime::current_place(device).stream));
      if (blocking || opType_ == c10d::OpType::BARRIER) {
        part.end.synchronize();
      }
      if (opType_ == c10d::OpType::BARRIER) {
        runtime::instance().streams.synchronize_device(device);  // and not for transfers in flight
      }
    }
    if (c10d::allow_inflight_collective_as_graph_input()) {
      c10d::unregister_work(c10::intrusive_ptr<c10d::Work>::reclaim_copy(this));
    }
    return true;
  }

  void synchronize() override { wait(kNoTimeout); }
  void blockCurrentStream() override { wait(kNoTimeout); }

  bool isCompleted() override {
    return std::ranges::all_of(parts_, [](const Part& part) {
      return (part.transfer == nullptr || part.transfer->is_over()) && part.end.query();
    });
  }

  std::exception_ptr exception() const override {
    for (const Part& part : parts_) {
      if (part.transfer != nullptr && part.transfer->error()) {
        return part.transfer->error();
      }
    }
    return nullptr;
  }

  bool isSuccess() const override { return !exception(); }
  std::vector<at::Tensor> result() override { return results_; }
  uint64_t getSequencenumber() const override { return sequence_; }

  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    const std::lock_guard lock(mutex_);
    if (!future_) {
      make_future();
    }
    return future_;
  }

 private:
  struct Part : Launched {
    // The task that waits for a transfer: a graph needs it, and a profile shows its time.
    std::optional<Collective> wait;
  };

  // A future takes its event from the stream that is current when it completes.
  void make_future() {
    std::vector<c10::Device> devices;
    std::optional<c10::Stream> stream;
    for (const Part& part : parts_) {
      devices.push_back(part.stream.device());
      stream = stream.value_or(part.stream);
      part.end.block(*stream);
    }
    future_ = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(), devices);
    const auto left = std::make_shared<std::atomic<size_t>>(parts_.size() + 1);
    const auto count = [future = future_, results = results_, stream, left] {
      if (--*left == 0) {
        const c10::OptionalStreamGuard on_side_stream(stream);
        future->markCompleted(c10::IValue(results));
      }
    };
    for (const Part& part : parts_) {
      if (part.transfer == nullptr) {
        count();
      } else {
        part.transfer->then([count, future = future_, transfer = part.transfer.get()] {
          transfer->error() ? future->setErrorIfNeeded(transfer->error()) : count();
        });
      }
    }
    count();
  }

  int64_t group_;
  uint64_t sequence_;
  std::vector<Part> parts_;
  std::vector<at::Tensor> results_;
  c10::intrusive_ptr<c10::ivalue::Future> future_;
};

}  // namespace softnpu::hccl
