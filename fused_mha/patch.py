"""Puts `scaled_dot_product_attention` in the place of PyTorch's."""

from contextlib import ExitStack
from typing import Any
from unittest import mock

import torch

from . import _torch
from .sdpa import scaled_dot_product_attention

_TAG = "+fused_mha"


class _Patch:
    """All patches share one override, which lasts as long as any of them."""

    _count = 0
    _undo = ExitStack()

    def __init__(self) -> None:
        if _Patch._count == 0:
            self._override(self._undo)
        _Patch._count += 1
        self._is_active = True

    @staticmethod
    def _override(undo: ExitStack) -> None:
        # Compiled code does not notice which kernel an operator has, in memory or on disk.
        torch.compiler.reset()
        undo.callback(torch.compiler.reset)
        config: Any = torch.compiler.config
        undo.enter_context(config.patch(cache_key_tag=config.cache_key_tag + _TAG))

        library = torch.library.Library("aten", "IMPL")
        undo.callback(_torch.remove_kernels, library)
        _torch.override_kernel(
            library, "scaled_dot_product_attention", scaled_dot_product_attention
        )
        for owner, name in _torch.sdpa_detours():
            undo.enter_context(mock.patch.object(owner, name, scaled_dot_product_attention))

    def undo(self) -> None:
        if self._is_active:
            self._is_active = False
            _Patch._count -= 1
            if _Patch._count == 0:
                self._undo.close()

    def __enter__(self) -> "_Patch":
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()


def patch_sdpa() -> _Patch:
    """From now on, or inside a `with` block, every call of PyTorch's SDPA runs here.

    That holds in all threads, for names that were imported earlier, in compiled code, and whatever
    `sdpa_kernel` says. Compiled functions are compiled again, so patch outside of loops.

    Returns:
        A context manager, whose `undo()` also ends the patch.

    Example:
        >>> query = torch.randn(2, 8, 128, 64)
        >>> with patch_sdpa():
        ...     out = torch.nn.functional.scaled_dot_product_attention(query, query, query)
    """
    return _Patch()
