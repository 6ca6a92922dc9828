"""Runs the kernels that were written for an older GPU on this one."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

ARCHS = (50, 61, 70, 75, 80, 86, 89, 90)


def _from_environment() -> int:
    text = os.environ.get("FUSED_MHA_ARCH", "")
    if text and text not in map(str, ARCHS):
        raise ValueError(f"FUSED_MHA_ARCH must be one of {ARCHS}, got {text!r}")
    return int(text or 0)


class _Choice(threading.local):
    def __init__(self, arch: int) -> None:
        self.arch = arch


_choice = _Choice(_from_environment())


def chosen_arch() -> int:
    """0 means each GPU's own."""
    return _choice.arch


@contextmanager
def use_arch(sm: int) -> Iterator[None]:
    """In this thread, plans calls as for compute capability `sm`: its kernels and shared memory.

    A call's backward follows its forward. `FUSED_MHA_ARCH` makes the choice for a whole process.

    Args:
        sm: 50, 61, 70, 75, 80, 86, 89 or 90, and at most the GPU's own. A call raises if those
            kernels were not built.

    Example:
        >>> import torch, fused_mha
        >>> q = torch.randn(2, 128, 8, 64)
        >>> with use_arch(75):
        ...     out = fused_mha.attention(q, q, q)
    """
    if not isinstance(sm, int):
        raise TypeError(f"sm must be an integer such as 75, got {type(sm).__name__}")
    if sm not in ARCHS:
        raise ValueError(f"sm must be one of {ARCHS}, got {sm}")
    before, _choice.arch = _choice.arch, sm
    try:
        yield
    finally:
        _choice.arch = before
