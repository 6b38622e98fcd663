#include "kernels/conv/patches.simd.h"

namespace softnpu::kernels::SOFTNPU_ISA {
namespace {

// A row is copied whole if at least one in this many of its elements is read.
constexpr int64_t kMostWasteInRows = 4;

}  // namespace

Patches::Side::Side(const Window& w, Range outputs, int64_t most_waste)
    : first(outputs.first * w.stride - w.padding),
      dilation(w.dilation),
      count(w.span() - (w.out - outputs.count) * w.stride),
      per_output(w.stride),
      per_tap(w.dilation) {
  if (count > most_waste * w.taps * outputs.count) {
    runs = w.taps;
    per_tap = count = outputs.count;
    step = w.stride;
    per_output = 1;
  }
}

Patches::Patches(const Convolution& c, const Region& region, int64_t most_channels)
    : c_(c),
      z_(c.z, region.z, 1),
      y_(c.y, region.y, 1),
      x_(c.x, region.x, kMostWasteInRows),
      plane_(region.images.count * z_.length() * y_.length() * x_.length() + kLanes),
      floats_(sizeof(float) * most_channels * plane_),
      pixels_(sizeof(int64_t) * (region.pixels() + kSpareOffsets)),
      taps_(sizeof(int64_t) * (most_channels * c.taps() + kSpareOffsets)),
      moves_(sizeof(Move) * region.images.count * z_.length() * y_.length() * x_.runs) {
  std::memset(floats_.floats(), 0, sizeof(float) * most_channels * plane_);
  list_moves(region.images);
  list_pixels(region);
  list_taps(most_channels);
}

void Patches::list_moves(Range images) {
  const int64_t image_stride = c_.groups * c_.in_channels * c_.in_pixels();
  int64_t row = 0;
  for (int64_t image = images.first; image < images.first + images.count; ++image) {
    for (int64_t k = 0; k < z_.length(); ++k) {
      const int64_t z = z_.input_at(k);
      for (int64_t j = 0; j < y_.length(); ++j, row += x_.length()) {
        const int64_t y = y_.input_at(j);
        const bool inside = z >= 0 && z < c_.z.in && y >= 0 && y < c_.y.in;
        for (int64_t run = 0; inside && run < x_.runs; ++run) {
          const int64_t x = x_.first + run * x_.dilation;
          const int64_t begin = ceil_div(greater(0, -x), x_.step);
          const int64_t end = lesser(x_.count, ceil_div(greater(0, c_.x.in - x), x_.step));
          if (begin < end) {
            moves_.as<Move>()[move_count_++] = {
                image * image_stride + (z * c_.y.in + y) * c_.x.in + x + begin * x_.step,
                row + run * x_.count + begin, end - begin};
          }
        }
      }
    }
  }
}

void Patches::list_pixels(const Region& region) const {
  auto* offset = pixels_.as<int64_t>();
  for (int64_t image = 0; image < region.images.count; ++image) {
    for (int64_t z = 0; z < region.z.count; ++z) {
      const int64_t layer = image * z_.length() + z * z_.per_output;
      for (int64_t y = 0; y < region.y.count; ++y) {
        const int64_t row = (layer * y_.length() + y * y_.per_output) * x_.length();
        for (int64_t x = 0; x < region.x.count; ++x) {
          *offset++ = row + x * x_.per_output;
        }
      }
    }
  }
  std::memset(offset, 0, sizeof(int64_t) * kSpareOffsets);
}

void Patches::list_taps(int64_t channels) const {
  auto* offset = taps_.as<int64_t>();
  for (int64_t channel = 0; channel < channels; ++channel) {
    for (int64_t z = 0; z < c_.z.taps; ++z) {
      for (int64_t y = 0; y < c_.y.taps; ++y) {
        const int64_t row = (z * z_.per_tap * y_.length() + y * y_.per_tap) * x_.length();
        for (int64_t x = 0; x < c_.x.taps; ++x) {
          *offset++ = channel * plane_ + row + x * x_.per_tap;
        }
      }
    }
  }
  std::memset(offset, 0, sizeof(int64_t) * kSpareOffsets);
}

// A move's last vector spills zeros, onto padding or onto what is moved after it.
template <class T>
void Patches::move_channel(const T* from, float* to) const {
  const int64_t step = x_.step;
  const int64_t next_channel = c_.in_pixels();
  const Move* move = moves_.as<Move>();
  for (const Move* end = move + move_count_; move < end; ++move) {
    const T* source = from + move->from;
    float* target = to + move->to;
    int64_t left = move->count;
    for (; left > kLanes; left -= kLanes, source += kLanes * step, target += kLanes) {
      __builtin_prefetch(source + next_channel);
      store(target, step == 1 ? load(source) : load_strided(source, step, kLanes));
    }
    __builtin_prefetch(source + next_channel);
    store(target, step == 1 ? load_first(source, left) : load_strided(source, step, left));
  }
}

void Patches::read(const void* input, Range channels) const {
  with_floating_type(c_.type, [&]<class T>(T) {
    for (int64_t i = 0; i < channels.count; ++i) {
      move_channel(static_cast<const T*>(input) + (channels.first + i) * c_.in_pixels(),
                   floats_.floats() + i * plane_);
    }
  });
}

}  // namespace softnpu::kernels::SOFTNPU_ISA
