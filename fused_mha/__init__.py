"""Exact fused attention for PyTorch."""

from . import compat, distributed, integrations, nn
from .arch import use_arch
from .explanation import explain
from .functional import attention, merge_attention
from .interleaved import (
    interleaved_encdec_attention,
    interleaved_matmul_encdec_qk,
    interleaved_matmul_encdec_valatt,
    interleaved_matmul_selfatt_qk,
    interleaved_matmul_selfatt_valatt,
    interleaved_self_attention,
)
from .masks import PreparedMask, prepare_mask
from .paged import paged_attention
from .patch import patch_sdpa
from .sdpa import scaled_dot_product_attention
from .sparse import sparse_attention
from .varlen import varlen_attention

__all__ = [
    "PreparedMask",
    "attention",
    "compat",
    "distributed",
    "explain",
    "integrations",
    "interleaved_encdec_attention",
    "interleaved_matmul_encdec_qk",
    "interleaved_matmul_encdec_valatt",
    "interleaved_matmul_selfatt_qk",
    "interleaved_matmul_selfatt_valatt",
    "interleaved_self_attention",
    "merge_attention",
    "nn",
    "paged_attention",
    "patch_sdpa",
    "prepare_mask",
    "scaled_dot_product_attention",
    "sparse_attention",
    "use_arch",
    "varlen_attention",
]
