// Helpers for a backward operator, and for a `backward` that calls one.
#pragma once

#include "ops/declare/declaration.h"

namespace softnpu::ops::npu {

// The results that a mask of three flags leaves out are None.
inline Shapes wanted(const Call& call, Name mask, Shapes shapes) {
  const c10::List<bool> flags = call[mask].toBoolList();
  call.check(flags.size() == shapes.size(), mask, "must have ", shapes.size(), " flags, got ",
             flags.size());
  for (size_t index = 0; index < shapes.size(); ++index) {
    shapes[index] = flags[index] ? shapes[index] : Shape();
  }
  return shapes;
}

inline c10::List<bool> wanted_by(const SavedCall& call) {
  return {call.wants("input"), call.wants("weight"), call.wants("bias")};
}

inline Gradients of_input_weight_and_bias(const Values& d) {
  return {{"input", d[0]}, {"weight", d[1]}, {"bias", d[2]}};
}

// The shapes of the gradients of these arguments, some of which may be None.
inline Shapes like_arguments(const Call& call, c10::ArrayRef<Name> names) {
  Shapes shapes;
  for (const Name name : names) {
    shapes.push_back(call.has(name) ? like(call.tensor(name)) : Shape());
  }
  return shapes;
}

}  // namespace softnpu::ops::npu
