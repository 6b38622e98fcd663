// Collectives as tasks of launch: the overloads of the private operator softnpu::hccl.
#pragma once

#include <c10/core/Event.h>

#include "hccl/collective.h"
#include "hccl/group.h"

namespace softnpu::hccl {

struct Launched {
  c10::Stream stream;
  c10::Event end;
  std::shared_ptr<Transfer> transfer;  // null for a collective, and in a capture
};

// Runs it on the group's side stream, after the work that the current stream has been given.
// A wait is for `awaited`, or without one for every transfer of its operand.
Launched launch(Group& group, const Collective& collective,
                std::shared_ptr<Transfer> awaited = nullptr);

}  // namespace softnpu::hccl
