"""What programs import from `xformers.ops`."""

import torch
from torch import Tensor

from . import fmha
from .fmha import AttentionBias, BlockDiagonalMask, LowerTriangularMask, memory_efficient_attention

__all__ = [
    "AttentionBias",
    "BlockDiagonalMask",
    "LowerTriangularMask",
    "fmha",
    "memory_efficient_attention",
    "unbind",
]


def unbind(x: Tensor, dim: int) -> tuple[Tensor, ...]:
    return torch.unbind(x, dim)
