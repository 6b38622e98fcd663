#include "ops/matrices.h"

#include "base/rounding.h"
#include "compat/tensor.h"
#include "ops/elements.h"
#include "tensor/tensors.h"

namespace softnpu::ops {
namespace {

using kernels::Axis;
using kernels::Element;
using kernels::Matrix;

struct Side {
  int64_t size = 1;
  int64_t stride = 0;
};

Side side_from_end(const at::Tensor& tensor, int64_t position) {
  const int64_t dimension = tensor.dim() - 1 - position;
  if (dimension < 0 || tensor.sizes()[dimension] == 1) {
    return {};
  }
  return {tensor.sizes()[dimension], tensor.strides()[dimension]};
}

Element element_of(c10::ScalarType dtype) {
  return floating_element(dtype).value_or(dtype == c10::kChar ? Element::kInt8 : Element::kInt32);
}

Matrix at_start_of_storage(const at::Tensor& tensor) {
  return {const_cast<void*>(tensor::storage_of(tensor).data()), element_of(tensor.scalar_type())};
}

// Follows a view through a FRACTAL_NZ buffer, to learn whether its steps stay regular there.
class NzWalk {
 public:
  NzWalk(int64_t rows, int64_t columns, int64_t width, int64_t offset)
      : rows_(rows),
        columns_(columns),
        width_(width),
        tile_stride_((rows + 15) / 16 * 16 * width),
        last_row_(offset / columns % rows),
        last_column_(offset % columns),
        regular_(last_column_ % width == 0) {}

  int64_t physical(int64_t logical) const {
    const int64_t tiles = ceil_div(columns_, width_);
    return (logical / (rows_ * columns_) * tiles + logical % columns_ / width_) * tile_stride_ +
           logical / columns_ % rows_ * width_;
  }

  Axis walk(const Side& side, bool may_be_tiled) {
    last_row_ += (side.size - 1) * (side.stride / columns_ % rows_);
    last_column_ += (side.size - 1) * (side.stride % columns_);
    // In a single column, a step of 1 goes down the rows.
    if (may_be_tiled && side.stride == 1 && columns_ > 1) {
      return {1, width_, tile_stride_};
    }
    regular_ = regular_ && side.stride % columns_ % width_ == 0;
    return {physical(side.stride)};
  }

  bool is_regular() const { return regular_ && last_row_ < rows_ && last_column_ < columns_; }

 private:
  int64_t rows_;
  int64_t columns_;
  int64_t width_;
  int64_t tile_stride_;
  int64_t last_row_;
  int64_t last_column_;
  bool regular_;
};

std::optional<Matrix> matrix_in_tiles(const at::Tensor& tensor) {
  const layout::Buffer buffer = tensor::buffer_of(tensor);
  const size_t rank = buffer.base_sizes.size();
  if (!layout::is_nz(buffer.format) || rank < 2 || buffer.item_size != tensor.element_size()) {
    return std::nullopt;
  }
  const int64_t width = layout::storage_sizes(buffer).back();
  if (width != 16 && width != 32) {
    return std::nullopt;
  }
  NzWalk nz(buffer.base_sizes[rank - 2], buffer.base_sizes[rank - 1], width,
            tensor.storage_offset());
  Matrix matrix = at_start_of_storage(tensor).advanced(nz.physical(tensor.storage_offset()));
  matrix.columns = nz.walk(side_from_end(tensor, 0), true);
  matrix.rows = nz.walk(side_from_end(tensor, 1), matrix.columns.tile == 0);
  matrix.batch_stride = nz.walk(side_from_end(tensor, 2), false).stride;
  return nz.is_regular() ? std::optional(matrix) : std::nullopt;
}

}  // namespace

at::Tensor empty_beside(const at::Tensor& operand, c10::IntArrayRef sizes, c10::ScalarType dtype) {
  if (operand.is_cpu()) {
    return compat::empty_cpu(sizes, dtype);
  }
  return tensor::empty_on(operand.device().index(), sizes, c10::scalarTypeToTypeMeta(dtype));
}

Matrix matrix_of(const at::Tensor& tensor) {
  Matrix matrix = at_start_of_storage(tensor).advanced(tensor.storage_offset());
  matrix.columns.stride = side_from_end(tensor, 0).stride;
  matrix.rows.stride = side_from_end(tensor, 1).stride;
  matrix.batch_stride = side_from_end(tensor, 2).stride;
  return matrix;
}

MatrixOperand::MatrixOperand(const at::Tensor& tensor) {
  if (!tensor::is_tiled(tensor)) {
    matrix_ = matrix_of(tensor);
  } else if (const std::optional<Matrix> in_place = matrix_in_tiles(tensor)) {
    matrix_ = *in_place;
  } else {
    copy_ = tensor::plain(tensor);
    matrix_ = matrix_of(copy_);
  }
}

}  // namespace softnpu::ops
