"""Defines a public operator, with a way round the dispatcher for plain eager calls."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from .opaque import LIBRARY, TAGS


def define(name: str, signature: str, composite: Callable[..., Any]) -> Callable[..., Any]:
    """`composite` takes whether the call is plain, and then the operator's arguments.

    Returns the function that entry points call. Through the dispatcher, a call costs the host about
    twice as much.
    """
    LIBRARY.define(name + signature, tags=TAGS)
    for key in _torch.COMPOSITE_KEYS:
        LIBRARY.impl(name, partial(composite, False), key)
    return entry(composite, getattr(torch.ops.fused_mha, name))


def entry(composite: Callable[..., Any], operator: Callable[..., Any]) -> Callable[..., Any]:
    def call(*arguments: Any, **keywords: Any) -> Any:
        tensors = [each for each in (*arguments, *keywords.values()) if isinstance(each, Tensor)]
        is_plain = _torch.is_plain_eager(tensors)
        for tensor in tensors[1:]:
            if tensor.layout == torch.sparse_csr:  # No compiler or transform can pass it on.
                return _torch.outside_compiler(composite)(is_plain, *arguments, **keywords)
        if is_plain:
            return composite(True, *arguments, **keywords)
        if not torch.compiler.is_compiling() and any(map(_torch.is_dtensor, tensors)):
            # In inference mode the operator would hide them, and a parameter can have no views.
            has_grad = torch.is_grad_enabled()
            with torch.inference_mode(False), torch.set_grad_enabled(has_grad):
                return composite(False, *arguments, **keywords)
        return operator(*arguments, **keywords)

    return call
