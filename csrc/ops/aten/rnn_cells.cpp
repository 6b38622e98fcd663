// The gate arithmetic of LSTM and GRU cells, which PyTorch expects of an accelerator.
#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/sigmoid_backward.h>
#include <ATen/ops/tanh_backward.h>
#include <ATen/ops/zeros_like.h>

#include "launch/kernel.h"
#include "ops/precision.h"

namespace softnpu::ops {
namespace {

using at::Tensor;
using Optional = const std::optional<Tensor>&;

Tensor biased(const char* op, const Tensor& gates, Optional bias, const Tensor& state,
              int64_t gate_count) {
  TORCH_CHECK(state.dim() == 2 && gates.dim() == 2 && gates.size(0) == state.size(0) &&
                  gates.size(1) == gate_count * state.size(1),
              op, ": a state of sizes ", state.sizes(), " needs ", gate_count,
              " gates of the same sizes side by side, got ", gates.sizes());
  TORCH_CHECK(!given(bias) || (bias->dim() == 1 && bias->size(0) == gates.size(1)), op,
              ": gates of sizes ", gates.sizes(), " need a bias of sizes [", gates.size(1),
              "], got ", bias->sizes());
  return given(bias) ? widened(gates) + *bias : widened(gates);
}

// The workspace holds the four activated gates, unrounded.
std::tuple<Tensor, Tensor, Tensor> lstm_cell(const Tensor& input_gates, const Tensor& hidden_gates,
                                             const Tensor& cx, Optional input_bias,
                                             Optional hidden_bias) {
  const Tensor gates = biased("lstm_cell", input_gates, input_bias, cx, 4) +
                       biased("lstm_cell", hidden_gates, hidden_bias, cx, 4);
  const std::vector<Tensor> gate = gates.chunk(4, 1);
  const Tensor cy = (gate[1].sigmoid_() * cx).addcmul_(gate[0].sigmoid_(), gate[2].tanh_());
  const Tensor hy = cy.tanh().mul_(gate[3].sigmoid_());
  const auto dtype = input_gates.scalar_type();
  return {hy.to(dtype), cy.to(dtype), gates};
}

std::tuple<Tensor, Tensor, Tensor> lstm_cell_backward(Optional grad_hy, Optional grad_cy,
                                                      const Tensor& cx, const Tensor& cy,
                                                      const Tensor& workspace, bool has_bias) {
  if (!given(grad_hy) && !given(grad_cy)) {
    return {};
  }
  const std::vector<Tensor> gate = biased("lstm_cell", workspace, {}, cx, 4).chunk(4, 1);
  const Tensor squashed = widened(cy).tanh();
  const Tensor grad_h = given(grad_hy) ? widened(*grad_hy) : at::zeros_like(squashed);
  Tensor grad_c = at::tanh_backward(grad_h * gate[3], squashed);
  if (given(grad_cy)) {
    grad_c += *grad_cy;
  }
  const Tensor grad_gates = at::cat(
      {at::sigmoid_backward(grad_c * gate[2], gate[0]), at::sigmoid_backward(grad_c * cx, gate[1]),
       at::tanh_backward(grad_c * gate[0], gate[2]),
       at::sigmoid_backward(grad_h * squashed, gate[3])},
      1);
  const auto dtype = cx.scalar_type();
  return {grad_gates.to(dtype), (grad_c * gate[1]).to(dtype),
          has_bias ? grad_gates.sum(0).to(dtype) : Tensor()};
}

// The workspace holds the reset, update and new gates, the old state, and its share of the new
// gate.
std::tuple<Tensor, Tensor> gru_cell(const Tensor& input_gates, const Tensor& hidden_gates,
                                    const Tensor& hx, Optional input_bias, Optional hidden_bias) {
  const auto input = biased("gru_cell", input_gates, input_bias, hx, 3).chunk(3, 1);
  const auto hidden = biased("gru_cell", hidden_gates, hidden_bias, hx, 3).chunk(3, 1);
  const Tensor reset = (input[0] + hidden[0]).sigmoid_();
  const Tensor update = (input[1] + hidden[1]).sigmoid_();
  const Tensor fresh = input[2].addcmul(reset, hidden[2]).tanh_();
  const Tensor old = widened(hx);
  const auto dtype = input_gates.scalar_type();
  return {fresh.addcmul(update, old - fresh).to(dtype),
          at::cat({reset, update, fresh, old, hidden[2]}, 1)};
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> gru_cell_backward(const Tensor& grad_hy,
                                                                     const Tensor& workspace,
                                                                     bool has_bias) {
  const auto saved = biased("gru_cell", workspace, {}, grad_hy, 5).chunk(5, 1);
  const Tensor &reset = saved[0], &update = saved[1], &fresh = saved[2];
  const Tensor grad = widened(grad_hy);
  const Tensor grad_old = grad * update;
  const Tensor grad_fresh = at::tanh_backward(grad - grad_old, fresh);
  const Tensor grad_update = at::sigmoid_backward(grad * (saved[3] - fresh), update);
  const Tensor grad_reset = at::sigmoid_backward(grad_fresh * saved[4], reset);
  const Tensor grad_input = at::cat({grad_reset, grad_update, grad_fresh}, 1);
  const Tensor grad_hidden = at::cat({grad_reset, grad_update, grad_fresh * reset}, 1);
  const auto dtype = grad_hy.scalar_type();
  return {grad_input.to(dtype), grad_hidden.to(dtype), grad_old.to(dtype),
          has_bias ? grad_input.sum(0).to(dtype) : Tensor(),
          has_bias ? grad_hidden.sum(0).to(dtype) : Tensor()};
}

const launch::Kernels kRnnCellsKernels = {
    launch::on_host<lstm_cell>("aten::_thnn_fused_lstm_cell"),
    launch::on_host<lstm_cell_backward>("aten::_thnn_fused_lstm_cell_backward_impl"),
    launch::on_host<gru_cell>("aten::_thnn_fused_gru_cell"),
    launch::on_host<gru_cell_backward>("aten::_thnn_fused_gru_cell_backward"),
};

}  // namespace
}  // namespace softnpu::ops
