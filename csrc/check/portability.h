// What a call would cost on a card, or give there, that launch/check_rules.cpp has no need to ask.
#pragma once

#include "check/checker.h"
#include "check/operands.h"
#include "launch/observer.h"

namespace softnpu::check {

// The findings here have no ends yet: all are at the call.
void check_portability(const launch::Task& task, const Usage& usage, Listener& listener,
                       Findings& found);

// Tells a float16 result that has become infinite or NaN from one that merely got such operands.
class OverflowWatch {
 public:
  OverflowWatch(const launch::Task& task, const Usage& usage);  // before the task runs

  void check(c10::ArrayRef<c10::IValue> results, Findings& found) const;

 private:
  bool watching_ = false;
  std::vector<at::Tensor> operands_;
};

}  // namespace softnpu::check
