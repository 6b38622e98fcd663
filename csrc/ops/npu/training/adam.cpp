// Adam's updates.
#include <ATen/TensorOperators.h>
#include <ATen/ops/maximum.h>
#include <ATen/ops/scalar_tensor.h>
#include <cmath>
#include "ops/declare/declaration.h"
#include "runtime/violation.h"

namespace softnpu::ops::npu {
namespace {

Values refuse_without_out(const Call& call) {
  call.refuse("out", "is required: pass out=(param, m, v), which are updated in place");
}

Shapes plan_adam(const Call& call) {
  const Tensors state = call.tensors("out");
  call.check(state.size() == 3, "out", "must hold 3 tensors (param, m, v), got ", state.size());
  call.check_dtype("out", kFloats);
  call.check_like("out", state[0]);
  call.check_like("grad", state[0]);
  if (call.has("amsgrad") && call.flag("amsgrad")) {
    call.check(call.has("max_grad_norm"), "max_grad_norm", "is required with amsgrad=True");
    call.check_like("max_grad_norm", state[0]);
  }
  return {};
}

// The parameter and its moments in float32, with the moments already advanced.
class AdamStep {
 public:
  AdamStep(const HostCall& call, const Tensor& gradient)
      : call_(call), state_(call.tensors("out")) {
    warn_if_rounded_to("beta1", 1);
    warn_if_rounded_to("beta2", 1);
    warn_if_rounded_to("epsilon", 0);
    param = state_[0].to(c10::kFloat);
    m = state_[1].to(c10::kFloat).lerp_(gradient, 1 - scalar("beta1"));
    v = state_[2]
            .to(c10::kFloat)
            .mul_(scalar("beta2"))
            .addcmul_(gradient, gradient, 1 - scalar("beta2"));
  }

  // The card casts it to the parameter's dtype.
  double scalar(Name argument) const {
    return at::scalar_tensor(call_.real(argument), c10::kDouble)
        .to(state_[0].dtype())
        .item()
        .toDouble();
  }

  Tensors stored() const {
    state_[0].copy_(param);
    state_[1].copy_(m);
    state_[2].copy_(v);
    return {};
  }

  Tensor param;
  Tensor m;
  Tensor v;

 private:
  // The usual 0.999 is 1 in bfloat16, and 1e-8 is 0 in float16.
  void warn_if_rounded_to(Name argument, double pole) const {
    if (scalar(argument) == pole && call_.real(argument) != pole) {
      runtime::violation("adam-scalar-rounded", {.op = call_.name(), .argument = argument},
                         "becomes ", pole);
    }
  }

  const HostCall& call_;
  Tensors state_;
};

Tensors adam_w(const HostCall& call) {
  const AdamStep step(call, call.flag("maximize") ? call.wide("grad").neg() : call.wide("grad"));
  const double rate = step.scalar("lr");
  const double first = 1 - step.scalar("beta1_power") * step.scalar("beta1");
  const double second = 1 - step.scalar("beta2_power") * step.scalar("beta2");
  const Tensor v = call.flag("amsgrad") ? at::maximum(call.wide("max_grad_norm"), step.v) : step.v;
  const Tensor divisor = v.div(second).sqrt_().add_(step.scalar("epsilon")).mul_(first);
  step.param.mul_(1 - rate * step.scalar("weight_decay")).addcdiv_(step.m, divisor, -rate);
  return step.stored();
}

Tensors adam(const HostCall& call) {
  const Tensor gradient = call.wide("grad");
  const AdamStep step(call, gradient);
  const Tensor direction =
      call.flag("use_nesterov") ? step.m.lerp(gradient, 1 - step.scalar("beta1")) : step.m;
  const Tensor divisor =
      step.v.sqrt().add_(step.scalar("epsilon")).mul_(1 - step.scalar("beta1_power"));
  step.param.addcdiv_(direction, divisor,
                      -step.scalar("lr") * std::sqrt(1 - step.scalar("beta2_power")));
  return step.stored();
}

const Declarations kAdamOperators = {
    {.name = "npu_apply_adam_w", .composite = refuse_without_out},
    {.name = "npu_apply_adam_w.out",
     .plan = plan_adam,
     .compute = adam_w,
     .writes = {"out"},
     .returns = {"out"},
     .modes = "only with `out`; `amsgrad`, `maximize`; the powers are those of the step before"},
    {.name = "npu_apply_adam", .composite = refuse_without_out},
    {.name = "npu_apply_adam.out",
     .plan = plan_adam,
     .compute = adam,
     .writes = {"out"},
     .returns = {"out"},
     .modes = "only with `out`; Nesterov; the powers are those of this step"},
};

}  // namespace
}  // namespace softnpu::ops::npu
