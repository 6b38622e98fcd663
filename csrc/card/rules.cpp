#include "card/rules.h"

#include <algorithm>
#include <stdexcept>
#include <string>

#include "card/names.h"

namespace softnpu::card {
namespace {

using enum Certainty;
using enum Effect;

constexpr uint32_t bit(Series series) { return 1U << static_cast<int>(series); }

constexpr uint32_t kEveryChip = ~0U;
constexpr uint32_t kFirstGeneration = bit(Series::k910A) | bit(Series::k310P);
constexpr uint32_t k910B = bit(Series::k910B) | bit(Series::k910_93);
constexpr uint32_t k950 = bit(Series::k950);
constexpr uint32_t kSaturating = kFirstGeneration | bit(Series::k310B);

// Operators that only store or move elements, and so work in a dtype that a chip cannot compute in.
constexpr std::string_view kMovers =
    "fill zero zeros ones full cat stack repeat flip roll index index_select embedding "
    "_local_scalar_dense";

constexpr Rule kRules[] = {
    {"stream-race", kHazard, kCorrupts, kEveryChip,
     "two streams touch the same bytes, one of them writing, and nothing orders them"},
    {"upload-overwritten", kHazard, kCorrupts, kEveryChip,
     "the host writes a pinned buffer that may still be being uploaded"},
    {"download-not-awaited", kHazard, kCorrupts, kEveryChip,
     "the host uses a download that may not have arrived"},
    {"freed-while-in-use", kHazard, kCorrupts, kEveryChip,
     "a freed block can be reused while another stream may still use it"},
    {"collective-not-awaited", kHazard, kCorrupts, kEveryChip,
     "a tensor of a collective is used before the wait for it"},
    {"unwritten-read", kHazard, kCorrupts, kEveryChip, "memory is read that nothing wrote"},
    {"ranks-disagree", kHazard, kCorrupts, kEveryChip,
     "the ranks of a group do not make the same collective call"},
    {"replay-of-freed-memory", kHazard, kCorrupts, kEveryChip,
     "a graph is replayed after memory that it uses was freed"},
    {"row-masked-whole", kHazard, kChanges, kEveryChip,
     "a row of fused attention is masked whole: in its mask, True means drop"},
    {"fused-tensor-replaced", kCertain, kCorrupts, kEveryChip,
     "the card's fused optimizer does not see a tensor that has left its flat buffers"},
    {"captured-optimizer-state", kCertain, kCorrupts, kEveryChip,
     "a replay would not advance the state of an optimizer"},
    {"captured-optimizer-setting", kCertain, kCorrupts, kEveryChip,
     "a replay keeps the settings that an optimizer had at the capture"},
    {"scaler-turned-off", kCertain, kChanges, kEveryChip,
     "a gradient scaler for CUDA has turned itself off, so the loss is not scaled"},
    {"float16-overflow", kCertain, kChanges, kSaturating,
     "a float16 result is infinite or NaN, where this chip saturates"},
    {"hf32", kCertain, kWarns, k910B | k950,
     "the card keeps fewer bits of float32 operands while allow_hf32 is on"},
    {"undocumented-dtype", kDocumented, kRefuses, k910B | k950,
     "upstream does not document this dtype for the operator"},
    {"undocumented-operator", kDocumented, kRefuses, k910B | k950,
     "upstream documents the operator as unsupported on this chip"},
    {"size-limit", kDocumented, kRefuses, k910B,
     "a size is outside the limits that upstream documents for the operator"},
    {"sync-in-loop", kCost, kWarns, kEveryChip,
     "the host waits for the device again and again, and leaves it idle"},
    {"format-cast-in-loop", kCost, kWarns, kEveryChip,
     "the storage format is converted again and again"},
    {"peak-memory", kCost, kWarns, kEveryChip, "tensors need more memory than this chip has"},
    {"forked-child", kCertain, kRefuses, kEveryChip,
     "a process that was forked after first use cannot use the device"},
    {"rank-above-8", kCertain, kRefuses, kEveryChip,
     "the rank of an operand cannot be larger than 8 dimensions"},
    {"float64-cast", kCertain, kChanges, kEveryChip,
     "Device do not support double dtype now: a cast to float64 on the device gives float32"},
    {"complex-with-jit", kCertain, kRefuses, ~k950,
     "Current settings do not support Complex dtype: it needs jit_compile=False"},
    {"channels-last", kCertain, kRefuses, kEveryChip,
     "the card has no channels_last memory format"},
    {"row-major-results", kCertain, kChanges, kEveryChip,
     "a result is row-major, whatever the strides of the operands and the memory format asked for"},
    {"empty-not-filled", kCertain, kChanges, kEveryChip,
     "deterministic mode fills empty tensors only if fill_uninitialized_memory was set by hand"},
    {"tiled-operand", kCertain, kRefuses, kEveryChip,
     "operators with only an aclnn kernel do not support internal format operands"},
    {"nz-side-of-1", kCertain, kRefuses, k910B,
     "a FRACTAL_NZ weight of a matrix product cannot have a side of 1"},
    {"nz-unaligned-groups", kCertain, kRefuses, k910B,
     "a FRACTAL_NZ weight of a grouped product must be aligned to 16 by 16, or 16 by 32 in int8"},
    {"quant-matmul-float16-scale", kCertain, kRefuses, k910B,
     "npu_quant_matmul takes its scale in float32, bfloat16, int64 or uint64"},
    {"tiled-copy", kCertain, kRefuses, k950,
     "this chip cannot copy a tiled tensor on the device, or cast one that is not contiguous"},
    {"bfloat16-cast", kCertain, kRefuses, kFirstGeneration, "this chip cannot cast to bfloat16"},
    {"float8-cast", kCertain, kRefuses, ~k950, "only Ascend950 casts from or to float8"},
    {"bfloat16-arithmetic", kCertain, kRefuses, kFirstGeneration,
     "this chip stores and copies bfloat16, but cannot compute in it", "*", "bfloat16"},
    {"repeat-interleave-float64", kCertain, kRefuses, k910B, "it does not take float64",
     "repeat_interleave", "float64"},
    {"uint64-arithmetic", kCertain, kRefuses, k910B, "it does not take uint64",
     "add random uniform normal bernoulli", "uint64"},
    {"complex-indexing", kCertain, kRefuses, k910B,
     "it does not take complex tensors; index their view_as_real", "index gather",
     "complex64 complex128"},
    {"normal-complex32", kCertain, kRefuses, k910B, "it does not take complex32", "normal",
     "complex32"},
    {"capture-host-read", kCertain, kRefuses, kEveryChip,
     "the host cannot read device memory during a graph capture"},
    {"capture-synchronisation", kCertain, kRefuses, kEveryChip,
     "the host cannot wait for the device, or query it, during a graph capture"},
    {"capture-tiled-upload", kCertain, kRefuses, kEveryChip,
     "an upload into a tiled tensor cannot be captured"},
    {"capture-unjoined-stream", kCertain, kRefuses, kEveryChip,
     "a stream that joins a capture must be waited for before the capture ends"},
    {"capture-older-path", kCertain, kRefuses, kEveryChip,
     "only aclnn kernels can be captured, not those of the aclop path"},
    {"one-rank-per-device", kCertain, kRefuses, kEveryChip,
     "each rank needs a device of its own: call torch.npu.set_device(local_rank) first"},
    {"collective-dtype", kCertain, kRefuses, kEveryChip,
     "a collective moves real numbers of whole bytes, and of float8 only e4m3fn and e5m2"},
    {"reduction-dtype", kCertain, kRefuses, kEveryChip,
     "no chip reduces uint16, uint32 or float8 among ranks"},
    {"reduction-64-bits", kCertain, kRefuses, ~k950,
     "only Ascend950 reduces float64 and uint64 among ranks"},
    {"reduce-scatter-bytes", kCertain, kRefuses, kEveryChip,
     "reduce_scatter does not take bool or uint8"},
    {"bitwise-reduction", kCertain, kRefuses, kEveryChip, "the card has no bitwise reduction"},
    {"collective-strides", kCertain, kRefuses, kEveryChip,
     "a collective takes its operands' memory as it lies"},
    {"collective-tiled-offset", kCertain, kRefuses, kEveryChip,
     "a collective cannot start in the middle of a tiled storage"},
    {"collective-tiled-operand", kCertain, kRefuses, kEveryChip,
     "this collective would take a tiled operand for a plain one, and scramble it"},
    {"collective-external-stream", kCertain, kRefuses, kEveryChip,
     "a collective cannot follow a stream that torch_npu did not create"},
    {"host-fallback", kCost, kWarns, kEveryChip,
     "the card has no kernel for it, and copies its operands to the host and back"},
};

}  // namespace

bool Rule::covers(std::string_view op) const {
  return operators == "*" ? !lists(kMovers, family_of(op)) : lists(operators, family_of(op));
}

Level Rule::level() const {
  if (effect == kWarns) {
    return Level::kAdvice;
  }
  const bool fails = effect == kCorrupts || (effect == kRefuses && certainty == kCertain);
  return fails ? Level::kError : Level::kWarning;
}

std::span<const Rule> all() { return kRules; }

const Rule& named(std::string_view id) {
  const Rule* rule = std::ranges::find(kRules, id, &Rule::id);
  if (rule == std::end(kRules)) {
    throw std::logic_error("no rule is named " + std::string(id));
  }
  return *rule;
}

}  // namespace softnpu::card
