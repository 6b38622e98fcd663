// convolution and its backward, which every conv module and function arrives as.
//
// A call that is wrong in any way is declined, so that the CPU's kernel raises PyTorch's message.
#include "kernels/conv/convolution.h"

#include <ATen/ops/convolution.h>
#include <ATen/ops/convolution_backward.h>

#include "kernels/gemm/gemm.h"
#include "launch/kernel.h"
#include "ops/aten/convolution_costs.h"
#include "ops/elements.h"
#include "ops/matrices.h"
#include "runtime/context.h"
#include "tensor/tensors.h"

namespace softnpu::ops {
namespace {

using at::Tensor;
using c10::IntArrayRef;
using kernels::Convolution;
using kernels::Window;
using Part = ConvolutionPart;

// The kernels index within a row in 32 bits.
constexpr int64_t kLargestStep = int64_t{1} << 20;
constexpr int64_t kLargestSide = int64_t{1} << 30;

struct Options {
  IntArrayRef stride;
  IntArrayRef padding;
  IntArrayRef dilation;
  bool transposed;
  IntArrayRef output_padding;
  int64_t groups;
};

// One value stands for all dimensions. Negative where the list is wrong.
int64_t along(IntArrayRef values, int64_t dimension, int64_t rank) {
  if (values.size() != 1 && std::ssize(values) != rank) {
    return -1;
  }
  const int64_t value = values[values.size() == 1 ? 0 : dimension];
  return value > kLargestStep ? -1 : value;
}

std::optional<Window> window_of(int64_t size, int64_t taps, const Options& options,
                                int64_t dimension, int64_t rank) {
  const int64_t stride = along(options.stride, dimension, rank);
  const int64_t padding = along(options.padding, dimension, rank);
  const int64_t dilation = along(options.dilation, dimension, rank);
  const int64_t extra = along(options.output_padding, dimension, rank);
  if (stride < 1 || padding < 0 || dilation < 1 || extra < 0 ||
      std::max(size, taps) > kLargestSide) {
    return std::nullopt;
  }
  const int64_t reach = (taps - 1) * dilation + 1 - 2 * padding;
  Window window{size, (size - reach) / stride + 1, taps, stride, padding, dilation};
  bool valid = size >= reach;
  if (options.transposed) {
    window.in = (size - 1) * stride + reach + extra;
    window.out = size;
    valid = window.in > 0 && window.in <= kLargestSide && extra < std::max(stride, dilation);
  }
  return valid ? std::optional(window) : std::nullopt;
}

// A transposed convolution is described as the one whose input gradient it is.
std::optional<Convolution> describe(const Tensor& input, const Tensor& weight,
                                    const Options& options) {
  const c10::ScalarType dtype = input.scalar_type();
  const int64_t rank = input.dim() - 2;
  if (!floating_element(dtype) || weight.scalar_type() != dtype || rank < 1 || rank > 3 ||
      weight.dim() != input.dim() || input.numel() == 0 || weight.numel() == 0 ||
      !holds_its_values(input) || !holds_its_values(weight) || options.groups < 1 ||
      weight.size(0) % options.groups != 0 ||
      input.size(1) != (options.transposed ? weight.size(0) : weight.size(1) * options.groups)) {
    return std::nullopt;
  }
  Convolution c{*floating_element(dtype), input.size(0), options.groups, weight.size(1),
                weight.size(0) / options.groups};
  const std::array windows{&c.z, &c.y, &c.x};
  for (int64_t d = 0; d < rank; ++d) {
    const auto window = window_of(input.size(d + 2), weight.size(d + 2), options, d, rank);
    if (!window) {
      return std::nullopt;
    }
    *windows[3 - rank + d] = *window;
  }
  return c;
}

c10::DimVector result_sizes(const Convolution& c, int64_t rank, bool transposed) {
  c10::DimVector sizes{c.batch, c.groups * (transposed ? c.in_channels : c.out_channels)};
  const std::array windows{c.z, c.y, c.x};
  for (const Window& window : std::span(windows).last(rank - 2)) {
    sizes.push_back(transposed ? window.in : window.out);
  }
  return sizes;
}

// The sources are the two other parts, in the order input, weight, output.
Tensor run_our_kernel(const Convolution& c, Part part, const Tensor& first, const Tensor& second,
                      const Tensor& bias, IntArrayRef sizes, const kernels::Cores& cores) {
  const Tensor a = tensor::row_major(first);
  const Tensor b = tensor::row_major(second);
  const Tensor added = bias.defined() ? tensor::row_major(bias) : bias;
  Tensor result = empty_beside(first, sizes, first.scalar_type());
  const auto data = [](const Tensor& tensor) { return matrix_of(tensor).data; };
  const void* bias_data = added.defined() ? data(added) : nullptr;
  if (part == Part::kOutput) {
    kernels::convolve(c, {data(a), data(b), data(result), bias_data}, cores);
  } else if (part == Part::kInput) {
    kernels::convolve_to_input(c, {data(result), data(a), data(b), bias_data}, cores);
  } else {
    kernels::convolve_to_weight(c, {data(a), data(result), data(b)}, cores);
  }
  return result;
}

// oneDNN never gets a half type. It is many times slower in one that the host lacks. With the
// host's bfloat16 instructions, AMX or AVX-512, it crashes or gives wrong values on some shapes,
// and no rule is known for which.
Tensor on_cpu_in_float32(const Tensor& tensor) {
  return tensor.defined() ? tensor::row_major(tensor).to(c10::kFloat) : tensor;
}

std::optional<Tensor> convolution(const Tensor& input, const Tensor& weight,
                                  const std::optional<Tensor>& optional_bias, IntArrayRef stride,
                                  IntArrayRef padding, IntArrayRef dilation, bool transposed,
                                  IntArrayRef output_padding, int64_t groups) {
  const auto c =
      describe(input, weight, {stride, padding, dilation, transposed, output_padding, groups});
  const c10::ScalarType dtype = input.scalar_type();
  if (!c) {
    return std::nullopt;
  }
  const c10::DimVector sizes = result_sizes(*c, input.dim(), transposed);
  const Tensor bias = optional_bias.value_or(Tensor());
  if (bias.defined() && (bias.scalar_type() != dtype || !bias.sizes().equals({sizes[1]}) ||
                         !holds_its_values(bias))) {
    return std::nullopt;
  }
  const kernels::Cores cores = runtime::cores();
  if (suits_our_kernels(*c, transposed ? Part::kInput : Part::kOutput, *cores.isa)) {
    return transposed ? run_our_kernel(*c, Part::kInput, weight, input, bias, sizes, cores)
                      : run_our_kernel(*c, Part::kOutput, input, weight, bias, sizes, cores);
  }
  if (dtype == c10::kFloat) {
    return std::nullopt;
  }
  return at::convolution(on_cpu_in_float32(input), on_cpu_in_float32(weight),
                         on_cpu_in_float32(bias), stride, padding, dilation, transposed,
                         output_padding, groups)
      .to(dtype);
}

// Each channel's sum. A product with ones adds up half types in float32, at the speed of memory.
Tensor bias_gradient(const Tensor& gradient, const kernels::Cores& cores) {
  const int64_t images = gradient.size(0);
  const int64_t channels = gradient.size(1);
  const int64_t pixels = gradient.numel() / (images * channels);
  Tensor sums = empty_beside(gradient, {images, channels}, c10::kFloat);
  const Tensor ones = sums.new_ones({pixels});
  kernels::Matrix planes = matrix_of(gradient);
  planes.rows = {1};
  planes.columns = {pixels};
  kernels::multiply({1, 1, sums.numel(), pixels, matrix_of(ones), planes, matrix_of(sums.view(-1))},
                    cores);
  return sums.sum(IntArrayRef{0}).to(gradient.scalar_type());
}

// The flags after `groups` are cuDNN's.
std::optional<Tensor> convolution_with_flags(const Tensor& input, const Tensor& weight,
                                             const std::optional<Tensor>& bias, IntArrayRef stride,
                                             IntArrayRef padding, IntArrayRef dilation,
                                             bool transposed, IntArrayRef output_padding,
                                             int64_t groups, bool, bool, bool, bool) {
  return ops::convolution(input, weight, bias, stride, padding, dilation, transposed,
                          output_padding, groups);
}

std::optional<std::tuple<Tensor, Tensor, Tensor>> convolution_backward(
    const Tensor& gradient, const Tensor& input, const Tensor& weight,
    c10::OptionalArrayRef<int64_t> /*bias_sizes*/, IntArrayRef stride, IntArrayRef padding,
    IntArrayRef dilation, bool transposed, IntArrayRef output_padding, int64_t groups,
    std::array<bool, 3> wanted) {
  const auto c =
      describe(input, weight, {stride, padding, dilation, transposed, output_padding, groups});
  const c10::ScalarType dtype = input.scalar_type();
  if (!c || gradient.scalar_type() != dtype || !holds_its_values(gradient) ||
      !gradient.sizes().equals(result_sizes(*c, input.dim(), transposed))) {
    return std::nullopt;
  }
  const kernels::Cores cores = runtime::cores();
  const Tensor dense = tensor::row_major(gradient);
  Tensor to_input;
  Tensor to_weight;
  Tensor to_bias;
  if (wanted[0] && suits_our_kernels(*c, transposed ? Part::kOutput : Part::kInput, *cores.isa)) {
    to_input = transposed
                   ? run_our_kernel(*c, Part::kOutput, dense, weight, {}, input.sizes(), cores)
                   : run_our_kernel(*c, Part::kInput, weight, dense, {}, input.sizes(), cores);
  }
  if (wanted[1] && suits_our_kernels(*c, Part::kWeight, *cores.isa)) {
    to_weight = run_our_kernel(*c, Part::kWeight, transposed ? dense : input,
                               transposed ? input : dense, {}, weight.sizes(), cores);
  }
  const std::array missing{wanted[0] && !to_input.defined(), wanted[1] && !to_weight.defined(),
                           false};
  if (missing[0] || missing[1]) {
    const auto [wide_input, wide_weight, unused] = at::convolution_backward(
        on_cpu_in_float32(dense), on_cpu_in_float32(input), on_cpu_in_float32(weight), std::nullopt,
        stride, padding, dilation, transposed, output_padding, groups, missing);
    to_input = missing[0] ? wide_input.to(dtype) : to_input;
    to_weight = missing[1] ? wide_weight.to(dtype) : to_weight;
  }
  if (wanted[2]) {
    to_bias = bias_gradient(dense, cores);
  }
  return std::tuple(std::move(to_input), std::move(to_weight), std::move(to_bias));
}

const launch::Kernels kConvolutionKernels = {
    launch::on_host<convolution>("aten::convolution"),
    launch::on_host<convolution_with_flags>("aten::_convolution"),
    launch::on_host<convolution_backward>("aten::convolution_backward"),
};

}  // namespace
}  // namespace softnpu::ops
