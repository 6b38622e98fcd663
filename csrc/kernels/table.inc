// The entry points of the *.simd.cpp files: SOFTNPU_KERNEL(result, name, parameters...).
// `struct` declares a type at its first use, so that the table needs no kernel's header.

// A forward task has at most kHeldRows rows. If it covers only some of the keys, it writes its
// unfinished rows to `partial`, which is otherwise null.
SOFTNPU_KERNEL(void, run_forward, const struct Attention&, const struct AttentionTask&,
               float* partial)
// Finishes a task from `count` partial results that lie `stride` floats apart.
SOFTNPU_KERNEL(void, merge_forward, const Attention&, const AttentionTask&, const float* partials,
               int64_t count, int64_t stride)
// With sinks, adds its rows' share of their gradients to `sink_sums`: one for each head of a group.
SOFTNPU_KERNEL(void, run_backward, const Attention&, const struct AttentionGradients&,
               const AttentionTask&, double* sink_sums)
// Writes the gradients of a task's keys from `count` shares, `stride` floats apart from its
// `key_sums` on. It overwrites the first share.
SOFTNPU_KERNEL(void, write_key_gradients, const Attention&, const AttentionGradients&,
               const AttentionTask&, int64_t count, int64_t stride)

SOFTNPU_KERNEL(void, convolve_directly, const struct Convolution&, const struct ConvolutionData&,
               const Cores&)
SOFTNPU_KERNEL(void, convolve_indirectly, const Convolution&, const ConvolutionData&, const Cores&)
// False if too many filters are lossy, or if an output is not finite: the transforms subtract,
// which turns infinities into NaN.
SOFTNPU_KERNEL(bool, convolve_by_winograd, const Convolution&, const ConvolutionData&,
               struct LossyChannels, const Cores&)
SOFTNPU_KERNEL(void, to_weight_directly, const Convolution&, const ConvolutionData&, const Cores&)
SOFTNPU_KERNEL(void, to_weight_indirectly, const Convolution&, const ConvolutionData&, const Cores&)
SOFTNPU_KERNEL(void, pool_planes, const struct MaxPooling&, const Cores&)

SOFTNPU_KERNEL(void, move_block, const struct CopyLoops& block)
// These two prefetch the source of `ahead` as they go.
SOFTNPU_KERNEL(void, stage_block, const CopyLoops& block, const struct Staging&,
               const CopyLoops& ahead)
SOFTNPU_KERNEL(void, stream_block, const CopyLoops& block, const CopyLoops& ahead)
SOFTNPU_KERNEL(void, finish_streaming)

SOFTNPU_KERNEL(void, rms_norm, const struct RmsNorm&, const Cores&)
SOFTNPU_KERNEL(void, rms_norm_gradient, const struct RmsNormGradient&, const Cores&)
SOFTNPU_KERNEL(void, swiglu, const struct Swiglu&, const Cores&)
SOFTNPU_KERNEL(void, rotary, const struct Rotary&, const Cores&)
SOFTNPU_KERNEL(void, normalize, const struct Norm&, const struct NormOutput&, const Cores&)
SOFTNPU_KERNEL(void, differentiate_norm, const Norm&, const struct NormGradients&, const Cores&)
SOFTNPU_KERNEL(void, compute_flat, const struct Arithmetic&, const Cores&)
SOFTNPU_KERNEL(void, apply_flat, const struct Function&, const Cores&)
SOFTNPU_KERNEL(void, cast_flat, const struct Conversion&, const Cores&)
SOFTNPU_KERNEL(void, mask_flat, const struct Masking&, const struct MaskSource*, const Cores&)
SOFTNPU_KERNEL(void, rescale_row, const struct Rescaling&, int64_t row)
SOFTNPU_KERNEL(void, quantize_row, const struct RowQuantization&, int64_t row)
SOFTNPU_KERNEL(void, mix_row, const struct RowMixture&, int64_t row)
SOFTNPU_KERNEL(void, unpack_words, int64_t count, const int32_t* words, int8_t* codes)

SOFTNPU_KERNEL(void, multiply_once, const struct Gemm&, const Cores&)
// int8 on AVX-512 VNNI. False, with nothing written, if the host or the layouts do not suit it.
SOFTNPU_KERNEL(bool, multiply_with_vnni, const Gemm&, const Cores&)
SOFTNPU_KERNEL(int64_t, run_fma_chains, int64_t steps)
