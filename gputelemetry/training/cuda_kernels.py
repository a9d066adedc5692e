"""Have fake CPU tensors take the kernels that CUDA would, where that changes what is kept for the backward pass.

The rules are PyTorch's for Ampere and later: `sdp_utils.cpp` and `autocast_mode.h` in its source.
Dropout keeps the CPU's wider mask: with CUDA's, estimates of real runs were lower still, and so worse.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.library import _scoped_library
from torch.utils._pytree import tree_leaves, tree_map_only

_aten = torch.ops.aten
_ATTENTION = _aten.scaled_dot_product_attention.default
_16_BITS = (torch.float16, torch.bfloat16)
# CUDA's autocast runs these in 32 bits, and the CPU's does not. Those with small outputs, such as sums, are left out.
_IN_32_BITS = (
    *(_aten.layer_norm.default, _aten.group_norm.default, _aten.rms_norm.default),
    *(_aten.softmax.int, _aten.log_softmax.int, _aten.softplus.default, _aten.cumsum.default),
    *(_aten.pow.Tensor_Scalar, _aten.pow.Tensor_Tensor, _aten.exp.default, _aten.log.default),
    *(_aten.rsqrt.default, _aten.reciprocal.default),
    *(_aten.upsample_nearest2d.default, _aten.upsample_bilinear2d.default, _aten.upsample_bicubic2d.default),
    *(_aten.upsample_nearest3d.default, _aten.upsample_trilinear3d.default),
)


@contextmanager
def cuda_kernels() -> Iterator[None]:
    """Put stand-ins for CUDA's kernels into PyTorch's dispatcher, for the length of a `with` block.

    The dispatcher also sees the calls inside PyTorch's own layers and in recomputation. It serves every thread, so real
    tensors are passed on as usual.
    """
    with _scoped_library("aten", "IMPL") as library:
        library.impl(_ATTENTION, _attention, "AutogradCPU")
        for operator in _IN_32_BITS:
            library.impl(operator, partial(_in_32_bits, operator), "AutocastCPU")
        yield


def _in_32_bits(operator: Any, *args: Any, **kwargs: Any) -> Any:
    # A type that the caller names is respected.
    if not any(isinstance(argument, torch.dtype) for argument in tree_leaves((args, kwargs))):
        args = tree_map_only(FakeTensor, lambda tensor: tensor.float() if tensor.dtype in _16_BITS else tensor, args)
    with torch.autocast("cpu", enabled=False):
        return operator(*args, **kwargs)


def _attention(
    query: Any, key: Any, value: Any, mask: Any = None, dropout_p: float = 0, is_causal: bool = False, **options: Any
) -> Any:
    """Run attention on fake tensors with the kernel that CUDA would choose.

    A fused kernel keeps no matrix of scores. The CPU's does not take dropout, and CUDA's keep only its seed.
    """
    inputs = (query, key, value)
    if not isinstance(query, FakeTensor):
        return _ATTENTION.decompose(*inputs, mask, dropout_p, is_causal, **options)
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=query.dtype)
    if not _is_fused(*inputs, mask, is_causal, options.get("enable_gqa", False)):
        return _aten._scaled_dot_product_attention_math(*inputs, mask, dropout_p, is_causal, **options)[0]
    # Flash, cuDNN's and the memory-efficient kernel all keep their inputs, their output and a number for each row.
    if key.shape[1] != query.shape[1]:
        return _aten._scaled_dot_product_flash_attention(*inputs, dropout_p, is_causal)[0]
    bias = None if mask is None else mask.expand(*query.shape[:3], key.shape[2])
    return _aten._scaled_dot_product_efficient_attention(*inputs, bias, True, dropout_p, is_causal)[0]


def _is_fused(query: Any, key: Any, value: Any, mask: Any, is_causal: bool, shares_heads: bool) -> bool:
    if any(part.dim() != 4 or part.stride(-1) != 1 or len(part) != len(query) for part in (query, key, value)):
        return False
    widths, has_same_heads = (query.shape[3], value.shape[3]), query.shape[1] == key.shape[1] == value.shape[1]
    fits_flash = (
        query.dtype in _16_BITS
        and mask is None
        and widths[0] == widths[1] <= 256
        and (has_same_heads or shares_heads)
        and (not is_causal or query.shape[2] == key.shape[2])
    )
    fits_efficient = (
        query.dtype in (*_16_BITS, torch.float32)
        and (mask is None or mask.stride(-1) == 1)
        and all(width * query.element_size() % 16 == 0 for width in widths)
        and has_same_heads
    )
    cuda = torch.backends.cuda  # `sdpa_kernel` turns these off
    return bool((fits_flash and cuda.flash_sdp_enabled()) or (fits_efficient and cuda.mem_efficient_sdp_enabled()))
