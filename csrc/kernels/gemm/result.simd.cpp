#include "kernels/gemm/result.simd.h"

#include "kernels/simd/vec.h"

namespace softnpu::kernels::SOFTNPU_ISA {
namespace {

// value(i, count) gives the `count` values from column i on.
template <class T, class Value>
SOFTNPU_INLINE void write_run(T* out, int64_t stride, int64_t count, const Value& value) {
  int64_t i = 0;
  if (stride == 1) {
    for (; i + kLanes <= count; i += kLanes) {
      store(out + i, value(i, kLanes));
    }
    if (i < count) {
      store_first(out + i, value(i, count - i), count - i);
    }
    return;
  }
  for (; i < count; i += kLanes) {
    const int64_t lanes = lesser(kLanes, count - i);
    store_strided(out + i * stride, stride, value(i, lanes), lanes);
  }
}

// A block whose rows and columns cross no tile.
template <class T>
void write_block(const Gemm& problem, int64_t item, const Submatrix block, const float* sums,
                 int64_t stride) {
  const auto corner = [&](const Matrix& matrix) {
    return static_cast<T*>(matrix.data) + item * matrix.batch_stride +
           matrix.rows.offset(block.row) + matrix.columns.offset(block.column);
  };
  T* out = corner(problem.out);
  const T* addend = problem.addend.data == nullptr ? nullptr : corner(problem.addend);
  const int64_t step = problem.out.columns.stride;
  const int64_t addend_step = problem.addend.columns.stride;
  const Vec alpha = splat(problem.alpha);
  const Vec beta = splat(problem.beta);
  for (int64_t row = 0; row < block.rows; ++row, sums += stride, out += problem.out.rows.stride) {
    const T* added = addend == nullptr ? nullptr : addend + row * problem.addend.rows.stride;
    if constexpr (std::is_same_v<T, int32_t>) {
      for (int64_t i = 0; i < block.columns; ++i) {
        // Unsigned, because a long sum may wrap.
        const auto before = static_cast<uint32_t>(added == nullptr ? 0 : added[i * addend_step]);
        out[i * step] = static_cast<T>(before + static_cast<uint32_t>(static_cast<T>(sums[i])));
      }
    } else if (added == nullptr || addend_step == 0) {
      const Vec constant = added == nullptr ? Vec{} : beta * to_float(*added);
      write_run(out, step, block.columns,
                [=](int64_t i, int64_t) { return fma(alpha, load(sums + i), constant); });
    } else {
      write_run(out, step, block.columns, [=](int64_t i, int64_t count) {
        const Vec term = addend_step == 1 && count == kLanes
                             ? load(added + i)
                             : load_strided(added + i * addend_step, addend_step, count);
        return fma(alpha, load(sums + i), beta * term);
      });
    }
  }
}

}  // namespace

void write_result(const Gemm& problem, int64_t item, const Submatrix& block, const float* sums,
                  int64_t stride) {
  auto* write = &write_block<int32_t>;
  if (problem.out.type != Element::kInt32) {
    with_floating_type(problem.out.type, [&]<class T>(T) { write = &write_block<T>; });
  }
  for (int64_t row = 0; row < block.rows;) {
    const int64_t rows = problem.out.rows.run(block.row + row, block.rows - row);
    for (int64_t column = 0; column < block.columns;) {
      const int64_t columns =
          problem.out.columns.run(block.column + column, block.columns - column);
      write(problem, item, {block.row + row, block.column + column, rows, columns},
            sums + row * stride + column, stride);
      column += columns;
    }
    row += rows;
  }
}

}  // namespace softnpu::kernels::SOFTNPU_ISA
