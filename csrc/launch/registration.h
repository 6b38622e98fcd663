#pragma once

namespace softnpu::launch {

// Routes the dispatcher's operators to launch. Call it once, after all static registrations.
void register_operators();

}  // namespace softnpu::launch
