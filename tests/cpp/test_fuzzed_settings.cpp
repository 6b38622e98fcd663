// Seeded bad settings. Each is refused by name, or gives a device that works. FUZZ_ROUNDS says how
// many seeds are tried.
#include <algorithm>
#include <random>
#include <span>
#include <stdexcept>

#include "base/text.h"
#include "device/memory/allocator_config.h"
#include "device/memory/ledger.h"
#include "device/settings.h"
#include "matchers.h"
#include "variable.h"

namespace softnpu::device {
namespace {

using Random = std::mt19937;
using Words = std::span<const char* const>;

// clang-format off
constexpr const char* kVariables[] = {
    "SOFTNPU_CHIP", "SOFTNPU_MEMORY", "SOFTNPU_DEVICES", "SOFTNPU_RULES", "SOFTNPU_ISA",
    "SOFTNPU_DISABLE", "SOFTNPU_CHECK", "ASCEND_RT_VISIBLE_DEVICES", "ASCEND_LAUNCH_BLOCKING",
    "STREAMS_PER_DEVICE", "TASK_QUEUE_ENABLE", "INF_NAN_MODE_ENABLE", "INF_NAN_MODE_FORCE_DISABLE",
    "TORCH_NPU_FALLBACK_CPU_DISABLE", "PYTORCH_NO_NPU_MEMORY_CACHING"};
constexpr const char* kValues[] = {
    "0", "1", "2", "8", "32", "33", "0,1", "1,7,8", "16GiB", "2m", "16t", "1.5 gb", "off", "card",
    "avx2", "Ascend910B4", "ascend310p3", "Ascend950", "Ascend950PR_9579"};
constexpr const char* kOptions[] = {
    "max_split_size_mb:20", "max_split_size_mb:64", "max_non_split_rounding_mb:1073741824",
    "large_segment_size_mb:11", "large_segment_size_mb:1073741824", "segment_size_mb:512",
    "garbage_collection_threshold:0.1", "per_process_memory_fraction:0.5",
    "per_process_memory_fraction:0", "roundup_power2_divisions:4",
    "roundup_power2_divisions:1073741824", "roundup_power2_divisions:[1:2,16:8,65536:1,>:64]",
    "expandable_segments:True", "expandable_segments:False", "page_size:1g",
    "multi_stream_lazy_reclaim:True", "pinned_max_cached_size_mb:0", "base_addr_aligned_kb:16"};
constexpr const char* kNoise[] = {
    "", " ", "\t", "\r\n", ",", ":", "[", "]", ">", "-", "+", ".", "\"", "0", "1", "4", "e999", "nan",
    "inf", "0x", "k", "i", "2147483648", "99999999999999999999", "\xff", "\xc3\xa9", "%s%n"};
// clang-format on

const char* pick(Words words, Random& random) { return words[random() % words.size()]; }

std::string garbled(std::string text, Random& random) {
  while (random() % 2 == 0) {
    text.replace(random() % (text.size() + 1), random() % 3, pick(kNoise, random));
  }
  return text;
}

// `attempt` sets the text that it tries, for a failure to show.
template <class Attempt>
void for_each_seed(Attempt attempt) {
  const int rounds = parse_number<int>(read_variable("FUZZ_ROUNDS")).value_or(3000);
  int accepted = 0;
  for (int seed = 0; seed < rounds; ++seed) {
    Random random(seed);
    std::string text;
    INFO("seed ", seed, ", ", in_quotes(text));
    REQUIRE_NOTHROW(accepted += attempt(random, text) ? 1 : 0);
  }
  REQUIRE(accepted > rounds / 20);
  REQUIRE(accepted < rounds);
}

// The message of what `body` throws, or "" if it returns.
template <class Body>
std::string thrown_by(Body body) {
  try {
    body();
  } catch (const std::exception& error) {
    return error.what();
  }
  return "";
}

bool is_printable(std::string_view text) {
  return std::ranges::all_of(text, [](char letter) { return letter >= ' ' && letter <= '~'; });
}

TEST_CASE("fuzzed settings are refused by name or in range") {
  for_each_seed([](Random& random, std::string& text) {
    const char* name = pick(kVariables, random);
    const std::string value = garbled(pick(kValues, random), random);
    text = name + ("=" + value);
    const test::Variable set(name, value.c_str());
    Settings read{};
    std::vector<int> devices;
    const std::string error = thrown_by([&] {
      read = read_settings();
      devices = read_visible_devices();
      read_allocator_config();
    });
    if (!error.empty()) {
      REQUIRE(error.starts_with(name));
      REQUIRE(is_printable(error));
      return false;
    }
    REQUIRE(read.memory >= 2 * kMiB);
    REQUIRE(read.memory <= 16 * kTiB);
    REQUIRE(is_printable(read.chip_name));
    REQUIRE(std::ranges::all_of(devices, [](int id) { return id >= 0 && id < kMaxDevices; }));
    return true;
  });
}

void charge_and_free(Ledger& ledger, Ledger::Account& account, std::span<Ledger::Charge*> live,
                     Random& random) {
  for (int step = 0; step < 12; ++step) {
    Ledger::Charge*& block = live[random() % live.size()];
    if (block != nullptr) {
      ledger.request_free(block);
      ledger.complete_free(block);
    }
    const auto nbytes = static_cast<int64_t>(1 + random() % (size_t{2} << random() % 30));
    block = ledger.charge(account, nbytes);
    REQUIRE((block == nullptr || block->size >= nbytes));
  }
}

// The second text arrives while blocks are live, as from torch.npu.memory._set_allocator_settings.
TEST_CASE("fuzzed allocator configs are refused by name or balance") {
  for_each_seed([](Random& random, std::string& tried) {
    constexpr int64_t kCapacity = 4 * kGiB;
    AllocatorConfig config;
    Ledger ledger(kCapacity, 32, config);
    Ledger::Account& account = *ledger.open_account({});
    std::array<Ledger::Charge*, 6> live{};
    for (int change = 0; change < 2; ++change) {
      std::string text = pick(kOptions, random);
      while (random() % 2 == 0) {
        text.append(",").append(pick(kOptions, random));
      }
      text = garbled(text, random);
      tried += text + ";";
      const auto error = thrown_by([&] { config = parse_allocator_config(text, config); });
      if (!error.empty()) {
        REQUIRE(error.starts_with("PYTORCH_NPU_ALLOC_CONF: "));
        REQUIRE(is_printable(error));
        return false;
      }
      ledger.configure(config);
      charge_and_free(ledger, account, live, random);
      REQUIRE(ledger.statistics.reserved_bytes.all.current <= kCapacity);
    }
    for (Ledger::Charge* block : live) {
      if (block != nullptr) {
        ledger.request_free(block);
        ledger.complete_free(block);
      }
    }
    ledger.release_cache();
    const Statistics& left = ledger.statistics;
    REQUIRE(left.allocated_bytes.all.current == 0);
    REQUIRE(left.reserved_bytes.all.current == 0);
    REQUIRE(left.inactive_split_bytes.all.current == 0);
    REQUIRE(left.segment.all.current == 0);
    REQUIRE(left.oversize_allocations.current == 0);
    REQUIRE(left.oversize_segments.current == 0);
    return true;
  });
}

}  // namespace
}  // namespace softnpu::device
