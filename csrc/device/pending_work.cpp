#include "device/pending_work.h"

#include <exception>
#include <vector>

namespace softnpu::device {

void PendingWork::add(std::span<const Command> steps) {
  const std::lock_guard lock(mutex_);
  for (const Command& step : steps) {
    queues_[step.stream].push_back({added_++, step});
  }
  size_ += steps.size();
}

void PendingWork::drain() {
  std::exception_ptr first_error;
  while (const Entry* entry = claim_next()) {
    const Command step = entry->step;  // so that its work is destroyed outside the lock
    try {
      perform(step, step.stream);
    } catch (...) {
      first_error = first_error ? first_error : std::current_exception();
    }
    retire(step.stream);
  }
  if (first_error) {
    std::rethrow_exception(first_error);
  }
}

void PendingWork::discard() {
  std::vector<Command> dropped;
  const std::lock_guard lock(mutex_);
  for (auto& [stream, queue] : queues_) {
    for (; !queue.empty() && !queue.back().running; queue.pop_back()) {
      dropped.push_back(std::move(queue.back().step));
    }
  }
  std::erase_if(queues_, [](const auto& each) { return each.second.empty(); });
  size_ -= dropped.size();
}

bool PendingWork::holds(StreamId stream) {
  const std::lock_guard lock(mutex_);
  return queues_.contains(stream);
}

bool PendingWork::holds_device(int device) {
  const std::lock_guard lock(mutex_);
  const auto first = queues_.lower_bound({device, 0});
  return first != queues_.end() && first->first.device == device;
}

void PendingWork::perform(const Command& step, StreamId stream) {
  if (step.kind == Command::Kind::kWork) {
    step.work->run(stream);
    return;
  }
  const std::lock_guard lock(signal_events_);
  if (step.kind == Command::Kind::kRaise) {
    streams_.record(stream, step.signal->event);
    step.signal->round = step.round;
  } else if (step.is_wait()) {
    streams_.wait(stream, step.signal->event);
  }
  if (step.kind == Command::Kind::kAwaitAndClear || step.kind == Command::Kind::kClear) {
    step.signal->round = 0;
  }
}

PendingWork::Entry* PendingWork::claim_next() {
  const std::lock_guard lock(mutex_);
  Entry* oldest = nullptr;
  for (auto& [stream, queue] : queues_) {
    Entry& head = queue.front();
    const bool blocked = head.step.is_wait() && head.step.signal->round < head.step.round;
    if (!head.running && !blocked && (oldest == nullptr || head.number < oldest->number)) {
      oldest = &head;
    }
  }
  if (oldest != nullptr) {
    oldest->running = true;
  }
  return oldest;
}

void PendingWork::retire(StreamId stream) {
  const std::lock_guard lock(mutex_);
  const auto queue = queues_.find(stream);
  queue->second.pop_front();
  if (queue->second.empty()) {
    queues_.erase(queue);
  }
  --size_;
}

}  // namespace softnpu::device
