// The rules that launch applies by itself: each case names operators and a condition on arguments.
#pragma once

#include <span>

#include "base/names.h"
#include "card/rules.h"

namespace softnpu::card {

struct Condition {
  enum class Test {
    kHasDtype,    // an npu tensor of it has one of `dtypes`, or it is one of them
    kLacksDtype,  // the opposite
    kIsNone,
  };

  Name argument;  // "*" is all of the operands
  Test test;
  Names dtypes = {};
};

struct RuleCase {
  RuleId rule;
  // Families, or overloads with their dot. "*" is every operator that computes.
  Names operators;
  std::initializer_list<Condition> conditions = {};  // all must hold
  bool host_waits = false;  // for a value, or for the size of a result; even with the rules off
  Name result_dtype = {};   // in place of the one that its `dtype` argument asks for
};

std::span<const RuleCase> rule_cases();

}  // namespace softnpu::card
