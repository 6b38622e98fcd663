// What a capture refuses: what the card does, and what no replay could repeat.
#pragma once

#include "bridge/observer.h"
#include "graph/new_memory.h"

namespace softnpu::graph {

// Whether the host cannot go on until the task has run.
bool blocks_host(const bridge::Task& task);

void judge_for_capture(const bridge::Task& task);

// For a task that runs at once while a capture is open: it may not use what the capture has yet to
// compute.
void judge_beside_capture(const bridge::Task& task, const NewMemory& captured);

// The other device of a copy between two.
std::optional<c10::DeviceIndex> peer_of(const bridge::Task& task);

}  // namespace softnpu::graph
