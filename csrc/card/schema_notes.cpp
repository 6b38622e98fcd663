#include "card/schema_notes.h"

#include <algorithm>

#include "card/names.h"

namespace softnpu::card {
namespace {

struct Row {
  Note note;
  std::string_view families;  // or "*"
  std::string_view arguments = {};
};

constexpr Row kRows[] = {
    {Note::kHiddenWrite,
     "native_batch_norm batch_norm_update_stats batch_norm_gather_stats "
     "batch_norm_gather_stats_with_counts",
     "running_mean running_var"},

    {Note::kMayBeOnHost, "index index_put _index_put_impl", "indices"},
    {Note::kMayBeOnHost, "_ctc_loss _ctc_loss_backward", "input_lengths target_lengths"},
    {Note::kMayBeOnHost, "_fused_adam _fused_adamw _fused_sgd _fused_adagrad", "lr"},
    {Note::kMayBeOnHost, "bernoulli", "p"},
    {Note::kMayBeOnHost,
     "_nested_view_from_buffer _nested_view_from_buffer_copy _nested_from_padded",
     "nested_size nested_strides offsets cpu_nested_shape_example"},

    {Note::kWrittenInTiles,
     "npu_scatter_nd_update scatter_update npu_scatter_pa_kv_cache npu_scatter_pa_cache "
     "_npu_reshape_and_cache npu_kv_rmsnorm_rope_cache npu_kv_rmsnorm_rope_cache_v2 "
     "npu_recurrent_gated_delta_rule compiled_kernel"},

    {Note::kOverwritten,
     "copy fill zero normal uniform random bernoulli exponential cauchy log_normal geometric "
     "_foreach_copy _foreach_zero",
     "self"},
    {Note::kOverwritten, "_cummax_helper _cummin_helper rrelu_with_noise", "values indices noise"},
    {Note::kOverwritten, "softnpu::compiled_kernel", "written"},
    {Note::kUnread, "ones_like zeros_like is_same_size", "self other"},
    {Note::kOverwritten, "_npu_paged_attention _npu_flash_attention_unpad", "out"},
    {Note::kOverwritten, "one copy_memory npu_sim_exponential", "input"},
    {Note::kUnread, "npu_fused_infer_attention_score npu_fused_infer_attention_score_v2",
     "workspace"},
    {Note::kUnread,
     "_npu_fused_infer_attention_score_get_max_workspace "
     "_npu_fused_infer_attention_score_infer_output "
     "_npu_fused_infer_attention_score_v2_get_max_workspace "
     "_npu_fused_infer_attention_score_v2_infer_output _npu_paged_attention_get_workspace "
     "npu_prefetch npu_alloc_float_status"},
    {Note::kUnreadIfBetaIs0, "addmm addmv addbmm baddbmm addr _addmm_activation", "self"},

    {Note::kIndexed,
     "index index_put _index_put_impl index_select index_copy index_fill index_add index_reduce "
     "gather scatter scatter_add scatter_reduce take put masked_select masked_scatter trace",
     "self"},
    {Note::kIndexed, "scatter scatter_add scatter_reduce masked_scatter", "src source"},
    {Note::kIndexed, "embedding embedding_renorm _embedding_bag _embedding_bag_forward_only",
     "weight self"},
    // torch.nn.grad passes an empty tensor for the one that the wanted gradient does not need.
    {Note::kIndexed, "convolution_backward", "input weight"},
    {Note::kIndexed, "softnpu::compiled_kernel"},
    {Note::kIndexed, "*",
     "cache key_cache value_cache k_cache v_cache kv_cache ckv_cache kr_cache"},
    {Note::kIndexed,
     "npu_incre_flash_attention npu_prompt_flash_attention npu_fused_infer_attention_score "
     "npu_fused_infer_attention_score_v2 npu_sparse_flash_attention npu_lightning_indexer "
     "npu_kv_quant_sparse_flash_attention npu_quant_lightning_indexer npu_gather_pa_kv_cache",
     "key value key_rope key_dequant_scale"},
    {Note::kIndexed, "*", "block_table block_tables"},
    {Note::kIndexed, "npu_recurrent_gated_delta_rule npu_gather_sparse_index", "state input"},
    {Note::kIndexed, "npu_scatter_nd_update scatter_update npu_quant_scatter", "self input data"},

    {Note::kCopied,
     "copy clone _lazy_clone _foreach_copy softnpu::convert_format cat stack _stack _chunk_cat "
     "split_with_sizes_copy repeat repeat_interleave flip roll constant_pad_nd tril triu where "
     "masked_fill masked_select masked_scatter slice_scatter select_scatter diagonal_scatter "
     "as_strided_scatter index index_put _index_put_impl index_select index_copy index_fill "
     "gather scatter take put embedding narrow_copy diag_embed block_diag pixel_shuffle "
     "pixel_unshuffle channel_shuffle im2col reflection_pad1d reflection_pad2d reflection_pad3d "
     "replication_pad1d replication_pad2d replication_pad3d npu_slice npu_indexing npu_transpose "
     "npu_broadcast npu_reshape npu_pad npu_confusion_transpose",
     "self src source other tensors values weight input"},
    {Note::kCopied, "softnpu::hccl", "inputs"},
    {Note::kCollective, "softnpu::hccl"},

    {Note::kMovesBytes, "copy copy_sparse_to_sparse clone _lazy_clone softnpu::convert_format"},
    {Note::kMovesBytes, "softnpu::hccl"},
    {Note::kIndexesHost, "index index_put _index_put_impl"},
    {Note::kWaitsForDevice,
     "_local_scalar_dense equal nonzero masked_select _unique _unique2 unique_dim "
     "unique_consecutive unique_dim_consecutive bincount"},
    // For some arguments only: see makes_host_wait().
    {Note::kWaitsForDevice, "index repeat_interleave"},

    {Note::kAccumulates, "lstm gru lstm_cell gru_cell"},
    {Note::kAccumulates,
     "index_add index_reduce scatter_add scatter_reduce index_put _index_put_impl put "
     "embedding_dense_backward _embedding_bag_backward _embedding_bag_dense_backward "
     "col2im unfold_backward addbmm prod cumprod trace logsumexp "
     "nll_loss_forward nll_loss2d_forward binary_cross_entropy binary_cross_entropy_with_logits "
     "mse_loss smooth_l1_loss huber_loss soft_margin_loss "
     "avg_pool2d_backward avg_pool3d_backward _adaptive_avg_pool2d_backward "
     "_adaptive_avg_pool3d_backward max_pool2d_with_indices_backward "
     "max_pool3d_with_indices_backward adaptive_max_pool2d_backward adaptive_max_pool3d_backward "
     "grid_sampler_2d grid_sampler_3d grid_sampler_2d_backward grid_sampler_3d_backward "
     "reflection_pad1d_backward reflection_pad2d_backward reflection_pad3d_backward "
     "replication_pad1d_backward replication_pad2d_backward replication_pad3d_backward "
     "upsample_nearest1d_backward upsample_linear1d_backward upsample_bicubic2d_backward"},
};

}  // namespace

bool has_note(Note note, std::string_view op, std::string_view argument) {
  return std::ranges::any_of(kRows, [&](const Row& row) {
    return row.note == note && (row.families == "*" || lists(row.families, family_of(op))) &&
           (row.arguments.empty() || lists(row.arguments, argument));
  });
}

}  // namespace softnpu::card
