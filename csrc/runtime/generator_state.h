// Generators for work that runs later than its call.
//
// Note [Generators in a capture]
// A replay draws from a generator as it stands then, so a state that a capture asks for is not
// known yet. The capture gets a step that notes it at each replay, and the caller gets the name of
// that note in place of an offset. Setting a state in a capture is a step too. A name serves in any
// capture and outside, and what is added to it is added to the noted offset.
#pragma once

#include <ATen/core/Generator.h>

namespace softnpu::runtime {

// A new generator that starts where the npu generator `source` stands.
at::Generator fork_generator(const at::Generator& source);

// Advances `source` as far as `to` is ahead of `from`.
void skip_draws(const at::Generator& source, const at::Generator& from, const at::Generator& to);

// While one lives, this thread runs a recorded task: draws that name no generator come from
// `generator`, and nothing that is done to a generator is captured.
class DrawScope {
 public:
  explicit DrawScope(const at::Generator& generator);
  ~DrawScope();
  DrawScope(const DrawScope&) = delete;
  DrawScope& operator=(const DrawScope&) = delete;

 private:
  const at::Generator* outer_;
};

}  // namespace softnpu::runtime
