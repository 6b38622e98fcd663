// Segments of addresses cut into blocks: best fit, and free neighbours merge. The ledger and the
// pages both use it, each with its own data on blocks and segments.
#pragma once

#include <cstdint>
#include <deque>
#include <iterator>
#include <list>
#include <set>

namespace softnpu::device {

template <class BlockData, class SegmentData>
class BlockList {
 public:
  struct Block;
  struct Segment;

 private:
  struct SmallestThenLowest {
    using is_transparent = void;
    bool operator()(const Block* a, const Block* b) const {
      return a->size != b->size ? a->size < b->size : a->address < b->address;
    }
    bool operator()(const Block* block, int64_t size) const { return block->size < size; }
  };
  using FreeSet = std::set<Block*, SmallestThenLowest>;

 public:
  struct Block : BlockData {
    int64_t address = 0;
    int64_t size = 0;
    bool free = false;
    Block* previous = this;
    Block* next = this;
    Segment* segment = nullptr;
    typename FreeSet::iterator position;  // while free
    typename FreeSet::node_type node;     // kept while taken, so that freeing allocates nothing

    bool is_whole_segment() const { return previous == next; }
  };

  struct Segment : SegmentData {
    int64_t address = 0;
    int64_t size = 0;
    Block edge;  // closes the ring of blocks, and is never free
    typename std::list<Segment>::iterator position;

    // `visit` must not add or remove blocks.
    template <class Visit>
    void for_each_block(Visit visit) const {
      for (Block* block = edge.next; block != &edge; block = block->next) {
        visit(*block);
      }
    }
  };

  BlockList() = default;
  BlockList(const BlockList&) = delete;
  BlockList& operator=(const BlockList&) = delete;

  const std::list<Segment>& segments() const { return segments_; }
  std::list<Segment>& segments() { return segments_; }
  const FreeSet& free_blocks() const { return free_; }

  // Returns the segment's one block, free.
  Block* add_segment(int64_t address, int64_t size) {
    Segment& segment = segments_.emplace_back();
    segment.address = address;
    segment.size = size;
    segment.position = std::prev(segments_.end());
    Block* block = link_before(&segment.edge, &segment, address, size);
    list(block);
    return block;
  }

  // `block` is free and is its segment's only one.
  void remove_segment(Block* block) {
    const auto segment = block->segment->position;
    unlist(block);
    unlink(block);
    segments_.erase(segment);
  }

  Block* best_fit(int64_t size) const {
    const auto found = free_.lower_bound(size);
    return found == free_.end() ? nullptr : *found;
  }

  // Returns the first `size` bytes of `block` as a taken block. The rest stays as it was.
  Block* take(Block* block, int64_t size) {
    if (size == block->size) {
      if (block->free) {
        unlist(block);
      }
      return block;
    }
    Block* front = link_before(block, block->segment, block->address, size);
    block->address += size;
    block->size -= size;
    if (block->free && block->position != free_.begin() &&
        !free_.key_comp()(*std::prev(block->position), block)) {
      relist(block);
    }
    return front;
  }

  // Returns the free block that `block` has become part of.
  Block* give_back(Block* block) {
    Block* const previous = block->previous;
    Block* const next = block->next;
    if (!previous->free && !next->free) {
      list(block);
      return block;
    }
    Block* const merged = next->free ? next : previous;
    const int64_t start = previous->free ? previous->address : block->address;
    const int64_t end = next->free ? next->address + next->size : block->address + block->size;
    if (next->free && previous->free) {
      unlist(previous);
      unlink(previous);
    }
    unlink(block);
    merged->address = start;
    merged->size = end - start;
    // Most often it is the largest, and stays in place.
    if (merged != *free_.rbegin() && !free_.key_comp()(merged, *std::next(merged->position))) {
      relist(merged);
    }
    return merged;
  }

 private:
  Block* link_before(Block* next, Segment* segment, int64_t address, int64_t size) {
    Block* block = spare_;
    if (block != nullptr) {
      spare_ = block->next;
    } else {
      block = &blocks_.emplace_back();
    }
    block->address = address;
    block->size = size;
    block->segment = segment;
    block->previous = next->previous;
    block->next = next;
    block->previous->next = block;
    next->previous = block;
    return block;
  }

  void unlink(Block* block) {
    block->previous->next = block->next;
    block->next->previous = block->previous;
    block->next = spare_;
    spare_ = block;
  }

  void list(Block* block) {
    block->free = true;
    block->position =
        block->node ? free_.insert(std::move(block->node)).position : free_.insert(block).first;
  }

  void unlist(Block* block) {
    block->free = false;
    block->node = free_.extract(block->position);
  }

  void relist(Block* block) {
    unlist(block);
    list(block);
  }

  std::list<Segment> segments_;
  FreeSet free_;
  std::deque<Block> blocks_;
  Block* spare_ = nullptr;
};

}  // namespace softnpu::device
