#include "kernels/elementwise/token_rows.h"

#include <algorithm>

#include "base/rounding.h"
#include "kernels/table.h"

namespace softnpu::kernels {
namespace {

constexpr int64_t kLeastThreadedElements = 1 << 15;

template <class Work>
void for_each_row(int64_t rows, const Work& work, void (*run)(const Work&, int64_t), Cores cores) {
  if (rows * work.columns < kLeastThreadedElements) {
    cores.threads = 1;
  }
  cores.for_each(rows, [&](int64_t row) { run(work, row); });
}

}  // namespace

void rescale(int64_t rows, const Rescaling& work, const Cores& cores) {
  for_each_row(rows, work, cores.isa->kernels.rescale_row, cores);
}

void quantize(int64_t rows, const RowQuantization& work, const Cores& cores) {
  for_each_row(rows, work, cores.isa->kernels.quantize_row, cores);
}

void mix(int64_t rows, const RowMixture& work, const Cores& cores) {
  for_each_row(rows, work, cores.isa->kernels.mix_row, cores);
}

void unpack_int4(int64_t count, const int32_t* words, int8_t* codes, const Cores& cores) {
  constexpr int64_t kPiece = kLeastThreadedElements;
  cores.for_each(ceil_div(count, kPiece), [&](int64_t piece) {
    const int64_t first = piece * kPiece;
    cores.isa->kernels.unpack_words(std::min(kPiece, count - first), words + first,
                                    codes + 8 * first);
  });
}

}  // namespace softnpu::kernels
