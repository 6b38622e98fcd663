#include "graph/pool.h"

#include <atomic>
#include <map>

#include "runtime/context.h"
#include "runtime/errors.h"
#include "runtime/runtime.h"

namespace softnpu::graph {
namespace {

std::atomic<uint64_t> last_number = 0;
ForkSafeMutex& mutex = *new ForkSafeMutex;
auto& pools = *new std::map<uint64_t, std::weak_ptr<Pool>>;

}  // namespace

uint64_t Pool::new_number() { return ++last_number; }

std::shared_ptr<Pool> Pool::hold(uint64_t number) {
  TORCH_CHECK(number > 0 && number <= last_number, "There is no memory pool with id (0, ", number,
              "): take one from graph_pool_handle(), NPUGraph.pool() or MemPool.id",
              runtime::error_suffix(runtime::ErrorCode::kValue));
  const std::lock_guard lock(mutex);
  std::erase_if(pools, [](const auto& entry) { return entry.second.expired(); });
  std::shared_ptr<Pool> pool = pools[number].lock();
  if (pool == nullptr) {
    pools[number] = pool = std::make_shared<Pool>(number);
  }
  return pool;
}

Pool::~Pool() {
  if (runtime::is_initialized()) {
    runtime::instance().memory.close_pool(number_);
  }
}

}  // namespace softnpu::graph
