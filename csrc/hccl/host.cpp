#include "hccl/host.h"

#include <c10/core/thread_pool.h>
#include <sched.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <fstream>

#include "compat/parallel.h"
#include "device/cgroups.h"
#include "device/memory/host_memory.h"
#include "device/settings.h"

namespace softnpu::hccl {
namespace {

int usable_cores() {
  const auto physical = static_cast<int>(c10::TaskThreadPoolBase::defaultNumThreads());
  cpu_set_t allowed;
  return device::cores_within_quota(sched_getaffinity(0, sizeof allowed, &allowed) == 0
                                        ? std::min(physical, CPU_COUNT(&allowed))
                                        : physical);
}

// torchrun sets OMP_NUM_THREADS=1 if the user did not. Only the user's is in the environment that
// torchrun itself started with.
bool one_thread_is_torchruns_choice() {
  if (device::read_variable("OMP_NUM_THREADS") != "1" ||
      device::read_variable("TORCHELASTIC_RUN_ID").empty()) {
    return false;
  }
  std::ifstream environment("/proc/" + std::to_string(getppid()) + "/environ");
  for (std::string entry; std::getline(environment, entry, '\0');) {
    if (entry.starts_with("OMP_NUM_THREADS=")) {
      return false;
    }
  }
  return environment.is_open();
}

void take_share_of_cores(int ranks, bool first_time) {
  const int cores = usable_cores();
  const int share = std::max(cores / ranks, 1);
  const int threads = at::get_num_threads();
  const bool by_torchrun = one_thread_is_torchruns_choice();
  if (!device::read_variable("MKL_NUM_THREADS").empty() || threads > cores ||
      (!device::read_variable("OMP_NUM_THREADS").empty() && !by_torchrun)) {
    return;
  }
  const bool grows = by_torchrun && first_time && threads == 1;
  if (grows ? share > threads : share < threads) {
    at::set_num_threads(share);
  }
}

}  // namespace

const std::string& machine_identity() {
  static const std::string& identity = *new std::string([] {
    std::string boot;
    std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
    std::array<char, 256> name{};
    gethostname(name.data(), name.size() - 1);
    return boot.empty() ? name.data() : boot;
  }());
  return identity;
}

const std::string& host_identity() {
  static const std::string& identity = *new std::string([] {
    struct stat network{};
    stat("/proc/self/ns/net", &network);
    return machine_identity() + " " + std::to_string(network.st_ino);
  }());
  return identity;
}

int physical_device(int device) {
  static const auto& visible = *new std::vector<int>(device::read_visible_devices());
  return device < std::ssize(visible) ? visible[device] : device;
}

void fit_threads_to_quota() {
  const int threads = at::get_num_threads();
  const int cores = device::cores_within_quota(threads);
  if (cores < threads && device::read_variable("OMP_NUM_THREADS").empty() &&
      device::read_variable("MKL_NUM_THREADS").empty()) {
    at::set_num_threads(cores);
  }
}

void take_share_of_machine(int ranks) {
  static std::atomic<int> most = 1;
  if (const int before = most; ranks > before) {
    most = ranks;
    take_share_of_cores(ranks, /*first_time=*/before == 1);
    device::share_host_memory(ranks);
  }
}

}  // namespace softnpu::hccl
