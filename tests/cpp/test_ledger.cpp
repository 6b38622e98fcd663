#include <random>

#include "base/rounding.h"
#include "device/memory/ledger.h"
#include "matchers.h"

namespace softnpu::device {
namespace {

struct Card {
  explicit Card(std::string_view config = "", int64_t capacity = kGiB)
      : ledger(capacity, 32, parse_allocator_config(config)) {}

  Ledger::Charge* charge(int64_t nbytes) { return ledger.charge(*account, nbytes); }

  void free(Ledger::Charge* block) {
    ledger.request_free(block);
    ledger.complete_free(block);
  }

  int64_t reserved() const { return ledger.statistics.reserved_bytes.all.current; }

  Ledger ledger;
  Ledger::Account* account = ledger.open_account({});
};

TEST_CASE("ledger rounds as the card") {
  const int64_t cases[][3] = {
      // requested, block, segment
      {4, 512, 2 * kMiB},
      {480, 512, 2 * kMiB},
      {512, 1024, 2 * kMiB},
      {kMiB - 32, kMiB, 2 * kMiB},
      {kMiB, kMiB + 512, 20 * kMiB},
      {10 * kMiB, 10 * kMiB + 512, 12 * kMiB},
      {11 * kMiB, 12 * kMiB, 12 * kMiB},  // too little would be left to split off
  };
  for (const auto& [requested, block, segment] : cases) {
    Card card;
    REQUIRE(card.charge(requested)->size == block);
    REQUIRE(card.reserved() == segment);
  }
}

TEST_CASE("ledger runs out until the cache is released") {
  Card card("", 64 * kMiB);
  card.free(card.charge(30 * kMiB));
  REQUIRE(card.charge(40 * kMiB) == nullptr);
  card.ledger.release_cache();
  REQUIRE(card.charge(40 * kMiB) != nullptr);
  card.ledger.fraction = 0.75;
  REQUIRE(card.charge(2 * kMiB) == nullptr);
}

TEST_CASE("ledger keeps oversize blocks whole") {
  Card card("max_split_size_mb:32");
  card.free(card.charge(99 * kMiB));
  card.charge(2 * kMiB);
  card.charge(59 * kMiB);
  REQUIRE(card.reserved() == (100 + 20 + 60) * kMiB);
  REQUIRE(card.charge(85 * kMiB)->size == 100 * kMiB);
  REQUIRE(card.ledger.statistics.oversize_allocations.current == 2);

  Card loose("max_split_size_mb:32,max_non_split_rounding_mb:50");
  loose.free(loose.charge(99 * kMiB));
  REQUIRE(loose.charge(59 * kMiB)->size == 100 * kMiB);
}

TEST_CASE("ledger follows its size keys") {
  REQUIRE(Card("roundup_power2_divisions:4").charge(4200)->size == 5120);
  for (const auto& [config, segment] : {std::pair("large_segment_size_mb:64", 64 * kMiB),
                                        {"segment_size_mb:40,expandable_segments:True", 40 * kMiB},
                                        {"page_size:1g", kGiB}}) {
    Card card(config);
    card.charge(2 * kMiB);
    REQUIRE(card.reserved() == segment);
  }
}

TEST_CASE("ledger collects the longest idle garbage") {
  Card card("per_process_memory_fraction:0.5,garbage_collection_threshold:0.5", 400 * kMiB);
  auto* older = card.charge(49 * kMiB);
  auto* newer = card.charge(59 * kMiB);
  card.free(older);
  card.free(newer);
  card.charge(69 * kMiB);
  REQUIRE(card.reserved() == (60 + 70) * kMiB);
}

TEST_CASE("ledger expands a segment in place") {
  Card card("expandable_segments:True", 100 * kMiB);
  card.free(card.charge(50 * kMiB));
  auto* grown = card.charge(70 * kMiB);
  REQUIRE(card.reserved() == 80 * kMiB);
  card.charge(2 * kMiB);
  card.free(grown);
  card.ledger.release_cache();
  REQUIRE(card.reserved() == 20 * kMiB);
}

TEST_CASE("ledger uses a mapped block behind an oversize one") {
  Card card("max_split_size_mb:20");
  auto* oversize = card.charge(30 * kMiB);
  card.ledger.configure(parse_allocator_config("max_split_size_mb:20,expandable_segments:True"));
  card.free(card.charge(200 * kMiB));
  card.free(oversize);
  const int64_t before = card.reserved();
  card.charge(5 * kMiB);
  REQUIRE(card.reserved() == before);
}

// The running statistics must equal a count made afresh from the blocks.
void check_against_snapshot(const Card& card, int64_t live_requested) {
  int64_t reserved = 0, allocated = 0, requested = 0, split = 0, split_bytes = 0, end = 0;
  for (const SegmentSnapshot& segment : card.ledger.snapshot(false).segments) {
    REQUIRE(segment.blocks[0].address >= end);
    end = segment.blocks[0].address;
    bool after_free = false;
    for (const BlockSnapshot& block : segment.blocks) {
      REQUIRE(block.address == end);
      REQUIRE(block.size >= block.requested);
      REQUIRE((block.active || !after_free));
      after_free = !block.active;
      end += block.size;
      reserved += block.size;
      allocated += block.allocated ? block.size : 0;
      requested += block.requested;
      if (!block.active && segment.blocks.size() > 1 && !segment.expandable) {
        ++split;
        split_bytes += block.size;
      }
    }
  }
  const Statistics& counted = card.ledger.statistics;
  REQUIRE(reserved == card.reserved());
  REQUIRE(reserved <= card.ledger.capacity());
  REQUIRE(allocated == counted.allocated_bytes.all.current);
  REQUIRE(requested == live_requested);
  REQUIRE(requested == counted.requested_bytes.all.current);
  REQUIRE(split == counted.inactive_split.all.current);
  REQUIRE(split_bytes == counted.inactive_split_bytes.all.current);
}

// The smallest free block that holds `size`, and the lowest of those; 0 if there is none.
int64_t best_fit_by_search(const Card& card, int64_t size) {
  std::pair<int64_t, int64_t> best(kTiB, 0);
  for (const SegmentSnapshot& segment : card.ledger.snapshot(false).segments) {
    for (const BlockSnapshot& block : segment.blocks) {
      if (!block.active && block.size >= size && segment.small == (size <= kMiB)) {
        best = std::min(best, {block.size, block.address});
      }
    }
  }
  return best.second;
}

TEST_CASE("ledger balances under random use") {
  std::mt19937 random(7);  // NOLINT(bugprone-random-generator-seed)
  Card card("", 512 * kMiB);
  std::vector<Ledger::Charge*> live;
  int64_t requested = 0;
  for (int step = 0; step < 20000; ++step) {
    if (step % 2500 == 0) {
      card.ledger.configure({.expandable_segments = step % 5000 != 0});
    }
    if (random() % 200 == 0) {
      card.ledger.release_cache();
    } else if (random() % 120 < live.size()) {
      std::swap(live[random() % live.size()], live.back());
      requested -= live.back()->requested;
      card.free(live.back());
      live.pop_back();
    } else {
      const auto nbytes = static_cast<int64_t>(1 + random() % (1U << (8 + random() % 20)));
      const int64_t expected = best_fit_by_search(card, round_up(nbytes + 32, 512));
      if (auto* block = card.charge(nbytes)) {
        REQUIRE((expected == 0 || block->address == expected));
        live.push_back(block);
        requested += nbytes;
      }
    }
    check_against_snapshot(card, requested);
  }
  for (auto* block : live) {
    card.free(block);
  }
  card.ledger.release_cache();
  REQUIRE(card.reserved() == 0);
}

}  // namespace
}  // namespace softnpu::device
