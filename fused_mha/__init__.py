"""Exact fused attention for PyTorch."""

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
from .sdpa import scaled_dot_product_attention

__all__ = [
    "attention",
    "explain",
    "interleaved_encdec_attention",
    "interleaved_matmul_encdec_qk",
    "interleaved_matmul_encdec_valatt",
    "interleaved_matmul_selfatt_qk",
    "interleaved_matmul_selfatt_valatt",
    "interleaved_self_attention",
    "merge_attention",
    "scaled_dot_product_attention",
    "use_arch",
]
