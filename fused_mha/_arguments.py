"""Checks the type of one argument."""

from collections.abc import Collection, Sequence
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
INDICES = (torch.int32, torch.int64)
INTEGERS = (torch.uint8, torch.int8, torch.int16, *INDICES)


def require_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.is_nested or value.layout != torch.strided:
        kind = "a nested tensor" if value.is_nested else value.layout
        raise TypeError(f"{name} must be a dense tensor, got {kind}")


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
    return float(value)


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


def check_mask_dtype(name: str, mask: Tensor) -> None:
    if mask.is_floating_point():
        raise TypeError(
            f"{name} must be bool or integer, got {mask.dtype}: "
            "pass mask=m != 0 for a 0/1 mask, or bias=m for an additive one"
        )
    check_dtype(name, mask, (torch.bool, *INTEGERS))
