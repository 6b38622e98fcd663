// The pieces of a convolution's output that threads take one at a time, and the way from sums with
// channels in their lanes back to planes.
#pragma once

#include "kernels/conv/convolution.h"
#include "kernels/gemm/matrix.h"
#include "kernels/gemm/tile.simd.h"

namespace softnpu::kernels::SOFTNPU_ISA {

struct Range {
  int64_t first;
  int64_t count;
};

// The part of [first, first + count) that is inside [0, size).
constexpr Range clipped(int64_t first, int64_t count, int64_t size) {
  const int64_t start = greater(0, first);
  return {start, greater(0, lesser(first + count, size) - start)};
}

// Cuts a size into the fewest ranges of at most `most`, as evenly as it can.
struct Cut {
  Cut(int64_t size, int64_t most) : size(size), parts(ceil_div(size, greater(1, most))) {}

  int64_t longest() const { return ceil_div(size, parts); }
  Range operator[](int64_t part) const {
    return {size * part / parts, size * (part + 1) / parts - size * part / parts};
  }

  int64_t size;
  int64_t parts;
};

// A box of output pixels.
struct Region {
  Range images;
  Range z;
  Range y;
  Range x;

  int64_t pixels_per_image() const { return z.count * y.count * x.count; }
  int64_t pixels() const { return images.count * pixels_per_image(); }
  int64_t first_pixel(const Convolution& c) const {
    return (z.first * c.y.out + y.first) * c.x.out + x.first;
  }
};

// Regions of at most `most` pixels. Each is whole images, or adjacent pixels of one.
class Regions {
 public:
  Regions(const Convolution& c, int64_t most)
      : images_(c.batch, most / c.out_pixels()),
        z_(c.z.out, most / (c.y.out * c.x.out)),
        y_(c.y.out, most / c.x.out),
        x_(c.x.out, most) {}

  int64_t count() const { return images_.parts * z_.parts * y_.parts * x_.parts; }
  Region operator[](int64_t index) const {
    const int64_t row = index / x_.parts;
    const int64_t layer = row / y_.parts;
    return {images_[layer / z_.parts], z_[layer % z_.parts], y_[row % y_.parts],
            x_[index % x_.parts]};
  }

 private:
  Cut images_, z_, y_, x_;
};

// Rounds `rows` by `columns` sums into the start of `to`, whose rows are adjacent.
void write_columns(const Panels& sums, int64_t rows, int64_t columns, const Matrix& to);

// The bias of some channels as whole vectors of floats, which are zero if there is none.
void read_bias(const Convolution& c, const ConvolutionData& data, Range channels, float* to);

}  // namespace softnpu::kernels::SOFTNPU_ISA
