"""Checks one argument."""

from collections.abc import Collection, Sequence
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from . import _torch

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
INDICES = (torch.int32, torch.int64)
INTEGERS = (torch.uint8, torch.int8, torch.int16, *INDICES)


def require_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.is_nested or value.layout != torch.strided:
        kind = "a nested tensor" if value.is_nested else value.layout
        raise TypeError(f"{name} must be a dense tensor, got {kind}")


@_torch.outside_transforms
def require_csr(name: str, mask: Tensor) -> None:
    if mask.layout != torch.sparse_csr:
        raise TypeError(f"{name} must be CSR, got {mask.layout}: call .to_sparse_csr()")
    if mask.dense_dim():
        raise ValueError(f"{name} must have no dense dimensions, got {mask.dense_dim()}")


def is_sparse(value: object) -> bool:
    return isinstance(value, Tensor) and not value.is_nested and value.layout != torch.strided


def require_bool(name: str, value: object, expected: str = "a bool") -> bool:
    if not isinstance(value, (bool, torch.SymBool)):
        raise TypeError(f"{name} must be {expected}, got {type(value).__name__}")
    return True if value else False  # noqa: SIM210 - unlike bool(), this makes compile decide


def require_integer(name: str, value: Any) -> Any:
    if isinstance(value, bool) or not isinstance(value, (int, torch.SymInt, Integral)):
        raise TypeError(f"{name} must be an integer, got {type(value).__name__}")
    return value if isinstance(value, (int, torch.SymInt)) else int(value)


def require_number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, (float, int, torch.SymFloat, Real)):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    try:
        return float(value)
    except OverflowError:
        raise ValueError(f"{name} must be finite, got a number past float64's range") from None


def require_pair(name: str, value: Any, expected: str) -> Sequence[Any]:
    if not isinstance(value, (tuple, list)):
        raise TypeError(f"{name} must be {expected}, got {type(value).__name__}")
    if len(value) != 2:
        raise ValueError(f"{name} must be {expected}, got {len(value)} entries")
    return value


def check_dtype(name: str, tensor: Tensor, allowed: Collection[torch.dtype]) -> None:
    if tensor.dtype not in allowed:
        expected = " or ".join(str(dtype) for dtype in dict.fromkeys(allowed))
        raise TypeError(f"{name} must be {expected}, got {tensor.dtype}")


def broadcasts(shape: Sequence[int], to: Sequence[int]) -> bool:
    pairs = zip(shape[::-1], to[::-1], strict=False)
    return len(shape) <= len(to) and all(size == full or size == 1 for size, full in pairs)


def refuse_values(rule: str, values: Tensor, is_bad: Tensor) -> None:
    """On a GPU it does not wait, and fails as a bad index does in PyTorch."""
    if values.is_cuda:
        _torch.assert_on_device(~is_bad.any(), rule)
    elif is_bad.any():
        raise ValueError(f"{rule}, got {int(values[is_bad][0])}")


def check_mask_dtype(name: str, mask: Tensor) -> None:
    if mask.is_floating_point():
        raise TypeError(
            f"{name} must be bool or integer, got {mask.dtype}: "
            "pass mask=m != 0 for a 0/1 mask, or bias=m for an additive one"
        )
    check_dtype(name, mask, (torch.bool, *INTEGERS))


def refuse_context_parallel() -> None:
    """For whatever stands in for SDPA: `context_parallel` would hand it shards as if whole."""
    if _torch.is_context_parallel():
        raise NotImplementedError(
            "fused_mha does not run inside PyTorch's context_parallel, where it would see only "
            "this rank's keys: use fused_mha.distributed.ring_attention"
        )
