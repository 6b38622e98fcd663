#include "base/fork_safe_mutex.h"

#include <pthread.h>

#include <vector>

namespace softnpu {
namespace {

struct Registry {
  std::mutex mutex;
  std::vector<std::mutex*> oldest_first;
};

Registry& registry();

void lock_all() {
  Registry& all = registry();
  all.mutex.lock();
  for (auto at = all.oldest_first.rbegin(); at != all.oldest_first.rend(); ++at) {
    (*at)->lock();
  }
}

void unlock_all() {
  for (std::mutex* mutex : registry().oldest_first) {
    mutex->unlock();
  }
  registry().mutex.unlock();
}

Registry& registry() {
  static Registry* const all = [] {
    pthread_atfork(lock_all, unlock_all, unlock_all);
    return new Registry;
  }();
  return *all;
}

}  // namespace

ForkSafeMutex::ForkSafeMutex() {
  const std::lock_guard lock(registry().mutex);
  registry().oldest_first.push_back(this);
}

ForkSafeMutex::~ForkSafeMutex() {
  const std::lock_guard lock(registry().mutex);
  std::erase(registry().oldest_first, this);
}

}  // namespace softnpu
