#include "device/memory/statistics.h"

namespace softnpu::device {
namespace {

void for_each_stat(Statistics& statistics, void (*visit)(Stat&)) {
  for (const auto& [name, member] : kPoolStats) {
    PoolStats& stats = statistics.*member;
    for (Stat* stat : {&stats.all, &stats.small_pool, &stats.large_pool}) {
      visit(*stat);
    }
  }
  for (const auto& [name, member] : kOversizeStats) {
    visit(statistics.*member);
  }
}

}  // namespace

void Statistics::reset_peaks() {
  for_each_stat(*this, [](Stat& stat) { stat.peak = stat.current; });
}

void Statistics::reset_accumulated() {
  for_each_stat(*this, [](Stat& stat) { stat.allocated = stat.freed = 0; });
  for (const auto& [name, member] : kEventCounts) {
    this->*member = 0;
  }
}

}  // namespace softnpu::device
