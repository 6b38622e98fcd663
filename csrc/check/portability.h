// What a task would cost on a card, or give there, that only the checker asks. It is asked in a
// replay too.
#pragma once

#include "check/operands.h"
#include "launch/observer.h"

namespace softnpu::check {

void check_portability(const launch::Task& task);

// Tells a float16 result that has become infinite or NaN from one that merely got such operands.
class OverflowWatch {
 public:
  explicit OverflowWatch(const launch::Task& task);  // before the task runs

  void check(c10::ArrayRef<c10::IValue> results) const;

 private:
  bool watching_ = false;
  std::vector<at::Tensor> operands_;
};

}  // namespace softnpu::check
