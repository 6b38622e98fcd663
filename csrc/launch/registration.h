#pragma once

#include <string>
#include <vector>

namespace softnpu::launch {

// Routes the dispatcher's operators to launch. Call it once, after all static registrations.
void register_operators();

// The operators and arguments that the card's tables name, and this PyTorch lacks. They may be
// those of another release, so a test judges them, and the import goes on.
std::vector<std::string> unmatched_names();

}  // namespace softnpu::launch
