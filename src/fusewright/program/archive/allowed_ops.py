"""The operators that an untrusted graph may call: those of PyTorch that only compute, and the process's custom ones.

PyTorch's are listed by name, so that one which a later release adds is refused until someone has looked at it. An
operator belongs here if it touches nothing but its tensors, and its kernel checks the sizes and indices that it is
given, or `operand_checks.py` does. So these are left out:

    files, printing, streams, collectives            from_file, save, _print, c10d
    whatever replaces or resizes a tensor's memory   set_, resize_, _lazy_clone
    backward ops, and the kernels behind an op       max_pool2d_with_indices_backward, mkldnn_convolution
    sparse and nested tensors                        their kernels believe the indices that they hold
"""

from typing import Any

from fusewright.support import torch_private

_POINTWISE = """
    __and__ __iand__ __ilshift__ __ior__ __irshift__ __ixor__ __lshift__ __or__ __rshift__ __xor__ _conj_physical abs
    absolute acos acosh add addcdiv addcmul angle arccos arccosh arcsin arcsinh arctan arctan2 arctanh asin asinh atan
    atan2 atanh bitwise_and bitwise_left_shift bitwise_not bitwise_or bitwise_right_shift bitwise_xor ceil clamp
    clamp_max clamp_min clip complex conj_physical copysign cos cosh deg2rad digamma div divide eq erf erfc erfinv exp
    exp2 expm1 fix float_power floor floor_divide fmax fmin fmod frac frexp gcd ge greater greater_equal gt heaviside
    hypot i0 igamma igammac isclose isfinite isinf isnan isneginf isposinf isreal lcm ldexp le lerp less less_equal
    lgamma log log10 log1p log2 logaddexp logaddexp2 logical_and logical_not logical_or logical_xor logit lt masked_fill
    maximum minimum mul multiply mvlgamma nan_to_num ne neg negative nextafter not_equal polar polygamma positive pow
    rad2deg reciprocal remainder round rsqrt rsub sgn sigmoid sign signbit sin sinc sinh sqrt square sub subtract tan
    tanh true_divide trunc where xlogy
"""
_ACTIVATIONS = """
    _log_softmax _prelu_kernel _safe_softmax _softmax alpha_dropout celu dropout elu feature_alpha_dropout
    feature_dropout gelu glu hardshrink hardsigmoid hardswish hardtanh leaky_relu log_sigmoid log_sigmoid_forward
    log_softmax mish native_dropout prelu relu relu6 rrelu rrelu_with_noise_functional selu silu softmax softplus
    softshrink threshold
"""
_REDUCTIONS = """
    _is_all_true _is_any_true _unique _unique2 all allclose amax amin aminmax any argmax argmin argsort argwhere
    bincount bucketize corrcoef count_nonzero cov cummax cummin cumprod cumsum cumulative_trapezoid diff dist equal
    frobenius_norm gradient hash_tensor histc histogram histogramdd isin kthvalue logcumsumexp logsumexp max mean median
    min mode msort nanmean nanmedian nanquantile nansum nonzero nonzero_numpy nonzero_static norm norm_except_dim
    nuclear_norm prod quantile renorm searchsorted sort std std_mean sum sum_to_size topk trace trapezoid trapz
    unique_consecutive unique_dim unique_dim_consecutive var var_mean
"""
_VIEWS = """
    _conj _neg_view _unsafe_view adjoint alias alias_copy as_strided as_strided_copy atleast_1d atleast_2d atleast_3d
    broadcast_tensors broadcast_to chunk conj contiguous detach detach_copy diagonal diagonal_copy dsplit expand
    expand_as expand_copy flatten hsplit imag lift_fresh lift_fresh_copy mH mT matrix_H meshgrid moveaxis movedim narrow
    narrow_copy numpy_T permute permute_copy ravel real requires_grad_ reshape reshape_as resolve_conj resolve_neg
    select select_copy slice slice_copy split split_copy split_with_sizes split_with_sizes_copy squeeze squeeze_copy
    swapaxes swapdims t t_copy tensor_split transpose transpose_copy unbind unbind_copy unflatten unfold unfold_copy
    unsafe_chunk unsafe_split unsafe_split_with_sizes unsqueeze unsqueeze_copy view view_as view_as_complex
    view_as_complex_copy view_as_real view_as_real_copy view_copy vsplit
"""
_MOVEMENT = """
    _chunk_cat _pad_circular _pad_enum _pin_memory _to_copy _unsafe_index as_strided_scatter block_diag cartesian_prod
    cat chalf channel_shuffle clone col2im column_stack combinations concat concatenate constant_pad_nd copy diag
    diag_embed diagflat diagonal_scatter dstack fill fill_diagonal_ flip fliplr flipud gather hstack im2col index
    index_add index_copy index_fill index_put index_reduce index_select masked_scatter masked_select one_hot pad
    pad_sequence pin_memory pixel_shuffle pixel_unshuffle put reflection_pad1d reflection_pad2d reflection_pad3d repeat
    repeat_interleave replication_pad1d replication_pad2d replication_pad3d roll rot90 row_stack scatter scatter_add
    scatter_reduce select_scatter slice_scatter stack take take_along_dim tile to tril triu type_as vander vstack zero
"""
_CREATION = """
    _sample_dirichlet _shape_as_tensor _standard_gamma arange bartlett_window bernoulli binomial blackman_window cauchy
    empty empty_like empty_permuted empty_strided exponential eye full full_like geometric hamming_window hann_window
    kaiser_window linspace log_normal logspace multinomial new_empty new_empty_strided new_full new_ones new_zeros
    normal normal_functional ones ones_like poisson rand rand_like randint randint_like randn randn_like random randperm
    range scalar_tensor tril_indices triu_indices uniform zeros zeros_like
"""
_PRODUCTS = """
    _cdist_forward _euclidean_dist _grouped_mm _int_mm _pdist_forward _scaled_mm _trilinear _weight_int4pack_mm_for_cpu
    _weight_int8pack_mm addbmm addmm addmv addr baddbmm bilinear bmm cdist chain_matmul cosine_similarity cross dot
    einsum ger inner kron linear matmul mm mv outer pairwise_distance pdist tensordot vdot
"""
_LAYERS = """
    _adaptive_avg_pool2d _adaptive_avg_pool3d _batch_norm_no_update _convolution _embedding_bag
    _embedding_bag_forward_only _fused_rms_norm _native_batch_norm_legit _native_batch_norm_legit_functional
    _native_batch_norm_legit_no_training _native_multi_head_attention _scaled_dot_product_attention_math
    _transformer_encoder_layer_fwd _upsample_bicubic2d_aa _upsample_bilinear2d_aa _upsample_lanczos2d_aa
    _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d _weight_norm _weight_norm_interface
    adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool1d adaptive_max_pool2d
    adaptive_max_pool3d affine_grid_generator avg_pool1d avg_pool2d avg_pool3d batch_norm conv1d conv2d conv3d
    conv_transpose1d conv_transpose2d conv_transpose3d convolution embedding embedding_bag embedding_renorm grid_sampler
    grid_sampler_2d grid_sampler_3d group_norm gru gru_cell instance_norm layer_norm lstm lstm_cell max_pool1d
    max_pool1d_with_indices max_pool2d max_pool2d_with_indices max_pool3d max_pool3d_with_indices max_unpool2d
    max_unpool3d native_batch_norm native_group_norm native_layer_norm rms_norm rnn_relu rnn_relu_cell rnn_tanh
    rnn_tanh_cell scaled_dot_product_attention upsample_bicubic2d upsample_bilinear2d upsample_linear1d
    upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_trilinear3d
"""
_LOSSES = """
    binary_cross_entropy binary_cross_entropy_with_logits cosine_embedding_loss cross_entropy_loss hinge_embedding_loss
    huber_loss kl_div l1_loss margin_ranking_loss mse_loss multi_margin_loss multilabel_margin_loss
    multilabel_margin_loss_forward nll_loss nll_loss2d nll_loss2d_forward nll_loss_forward nll_loss_nd poisson_nll_loss
    smooth_l1_loss soft_margin_loss triplet_margin_loss
"""
_LINEAR_ALGEBRA = """
    _fft_c2c _fft_c2r _fft_r2c _linalg_check_errors _linalg_det _linalg_eigh _linalg_slogdet _linalg_solve_ex
    _linalg_svd cholesky cholesky_inverse cholesky_solve det geqrf inverse istft linalg__powsum linalg_cholesky
    linalg_cholesky_ex linalg_cond linalg_cross linalg_det linalg_diagonal linalg_eig linalg_eigh linalg_eigvals
    linalg_eigvalsh linalg_householder_product linalg_inv linalg_inv_ex linalg_ldl_factor linalg_ldl_factor_ex
    linalg_lstsq linalg_lu linalg_lu_factor linalg_lu_factor_ex linalg_lu_solve linalg_matmul linalg_matrix_exp
    linalg_matrix_norm linalg_matrix_power linalg_matrix_rank linalg_multi_dot linalg_norm linalg_pinv linalg_qr
    linalg_slogdet linalg_solve linalg_solve_ex linalg_solve_triangular linalg_svd linalg_svdvals linalg_tensorinv
    linalg_tensorsolve linalg_vander linalg_vecdot linalg_vector_norm logdet lu_solve lu_unpack matrix_exp matrix_power
    orgqr ormqr pinverse qr slogdet stft svd triangular_solve
"""
# Only these may be given a quantised dtype. A tensor that has one and no scale crashes most kernels.
QUANTISERS = frozenset({"quantize_per_channel", "quantize_per_tensor", "quantize_per_tensor_dynamic"})
_QUANTISATION = """
    _fake_quantize_per_tensor_affine_cachemask_tensor_qparams dequantize fake_quantize_per_channel_affine
    fake_quantize_per_channel_affine_cachemask fake_quantize_per_tensor_affine fake_quantize_per_tensor_affine_cachemask
    int_repr
"""
_NUMBERS = """
    _assert_async _assert_scalar _assert_tensor_metadata _functional_assert_async _functional_assert_scalar
    _functional_sym_constrain_range _functional_sym_constrain_range_for_size _local_scalar_dense _make_dep_token
    is_nonzero is_same_size item promote_types result_type sym_constrain_range sym_constrain_range_for_size
    sym_is_contiguous sym_numel sym_size sym_storage_offset sym_stride
"""
_ATEN = QUANTISERS.union(
    *map(str.split, (_POINTWISE, _ACTIVATIONS, _REDUCTIONS, _VIEWS, _MOVEMENT, _CREATION, _PRODUCTS, _LAYERS)),
    *map(str.split, (_LOSSES, _LINEAR_ALGEBRA, _QUANTISATION, _NUMBERS)),
)
_ATEN_FAMILIES = ("fft_", "special_")
# The recurrent layers of packed sequences, which believe the batch sizes that they are given.
_PACKED_OVERLOAD = "data"

_OTHERS = {
    "fusewright": {
        *("dequantize", "widen", "grouped_mm", "nms", "roi_align", "unsuppressed"),
        *("paged_attention", "paged_gather", "paged_store"),
    },
    "prims": {"broadcast_in_dim", "convert_element_type", "iota"},
    "higher_order": {
        *("cond", "while_loop", "scan", "associative_scan", "map_impl", "flex_attention", "out_dtype"),
        *("wrap_with_autocast", "wrap_with_set_grad_enabled", "auto_functionalized", "auto_functionalized_v2"),
        *("invoke_subgraph", "hints_wrapper", "tag_activation_checkpoint", "wrap"),
    },
}
# Importing PyTorch, or a part of it, registers these without the user's asking. They hold no custom op. That of PT2E,
# `quantized_decomposed`, is plain arithmetic in Python, and so is not among them.
_PYTORCH_NAMESPACES = """
    _c10d_functional _c10d_functional_autograd _dtensor _inductor_debug _inductor_test _native _native_aot _quantized
    _test ao bucketing c10d c10d_functional coor cplib cuda debug_mode_ops debugprims device_mesh export flex_gemm
    flex_lib fsdp inductor inductor_prims mempool mkl mkldnn mkldnn_prepacked onednn onnx onnx_symbolic pippy prepacked
    prim profiler quantization quantized rngprims semi_structured sparse static_runtime streams symm_mem torch_attn
    torch_nn torch_vendor_quack triton
"""
# Those in which torchvision, torchaudio and torchcodec read and write files.
_MEDIA_NAMESPACES = "image video_reader torchaudio torchaudio_sox torio torchcodec_ns"
_RESERVED = frozenset([*_PYTORCH_NAMESPACES.split(), *_MEDIA_NAMESPACES.split()])


def name_of(op: Any) -> str:
    """An operator's name, without its namespace and overload."""
    return str(op.name()).rpartition("::")[2].partition(".")[0]


def is_allowed(op: Any) -> bool:
    """Whether an untrusted graph may call this overload of an operator, or this higher-order operator."""
    if op.namespace in _OTHERS:
        return name_of(op) in _OTHERS[op.namespace]
    # Those without a kernel are TorchScript's builtins, some of which share their name with an op on tensors.
    if not isinstance(op, torch_private.OpOverload) or not torch_private.has_kernel(op.name()):
        return False
    if op.namespace != "aten":
        return op.namespace not in _RESERVED
    name = name_of(op).removeprefix("_foreach_")
    is_listed = name in _ATEN or name.removesuffix("_") in _ATEN or name.startswith(_ATEN_FAMILIES)
    return is_listed and torch_private.schema(op).overload_name != _PACKED_OVERLOAD
