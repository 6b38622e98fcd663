// What a region of the output reads, as a matrix that is never built.
#pragma once

#include "kernels/conv/regions.simd.h"
#include "kernels/scratch.h"

namespace softnpu::kernels::SOFTNPU_ISA {

// Holds a few channels of the input as floats, with their padding. Tap t of pixel p is
// floats()[pixels()[p] + taps()[t]], where the taps of one channel follow those of the last.
class Patches {
 public:
  // Both lists end with this many extra offsets, which are safe to read.
  static constexpr int64_t kSpareOffsets = 8;

  Patches(const Convolution& c, const Region& region, int64_t most_channels);

  // The channels are counted through all groups.
  void read(const void* input, Range channels) const;

  const float* floats() const { return floats_.floats(); }
  const int64_t* pixels() const { return pixels_.as<int64_t>(); }
  const int64_t* taps() const { return taps_.as<int64_t>(); }

 private:
  // How one dimension is held: in runs of `count` inputs that are `step` apart. One run has all
  // from the first that is read to the last. If most of those are never read, each tap has a run.
  struct Side {
    Side(const Window& w, Range outputs, int64_t most_waste);

    int64_t length() const { return runs * count; }
    int64_t input_at(int64_t index) const {
      return first + (runs == 1 ? index * step : index / count * dilation + index % count * step);
    }

    int64_t first;
    int64_t dilation;
    int64_t runs = 1;
    int64_t count;
    int64_t step = 1;
    int64_t per_output;
    int64_t per_tap;
  };

  // Part of a row, in any channel.
  struct Move {
    int64_t from;
    int64_t to;
    int64_t count;
  };

  void list_moves(Range images);
  void list_pixels(const Region& region) const;
  void list_taps(int64_t channels) const;
  template <class T>
  void move_channel(const T* from, float* to) const;

  const Convolution& c_;
  Side z_, y_, x_;
  int64_t plane_;
  Scratch floats_;
  Scratch pixels_;
  Scratch taps_;
  Scratch moves_;
  int64_t move_count_ = 0;
};

}  // namespace softnpu::kernels::SOFTNPU_ISA
