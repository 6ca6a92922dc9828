"""Exact fused attention for PyTorch."""

from .arch import use_arch
from .explanation import explain
from .functional import attention, merge_attention
from .sdpa import scaled_dot_product_attention

__all__ = ["attention", "explain", "merge_attention", "scaled_dot_product_attention", "use_arch"]
