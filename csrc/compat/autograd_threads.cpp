#include "compat/autograd_threads.h"

#include <torch/csrc/autograd/engine.h>

namespace softnpu::compat {

void start_autograd_without_device_threads() {
  try {
    torch::autograd::Engine::get_default_engine().initialize_device_threads_pool();
  } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch)
    // It had started, with threads, before this process was forked. Backward will say so.
  }
}

}  // namespace softnpu::compat
