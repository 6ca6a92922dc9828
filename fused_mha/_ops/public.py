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
    operator = getattr(torch.ops.fused_mha, name)

    def call(*arguments: Any, **keywords: Any) -> Any:
        tensors = [each for each in (*arguments, *keywords.values()) if isinstance(each, Tensor)]
        if _torch.is_plain_eager(tensors):
            return composite(True, *arguments, **keywords)
        if any(t.layout == torch.sparse_csr for t in tensors):  # Transforms cannot pass it on.
            return composite(False, *arguments, **keywords)
        if not torch.compiler.is_compiling() and any(map(_torch.is_dtensor, tensors)):
            return composite(False, *arguments, **keywords)  # Inference mode would hide it.
        return operator(*arguments, **keywords)

    return call
