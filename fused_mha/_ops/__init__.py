"""`torch.ops.fused_mha.attention`, and the way round the dispatcher for plain eager calls."""

from typing import Any

import torch
from torch import Tensor

from .. import _torch
from .._backends import dropout
from .._checks import describe
from .._problem import Operands, Options
from . import autograd, opaque


def _run(forward: autograd.Forward, operands: Operands, options: Options) -> tuple[Tensor, Tensor]:
    # Drawn inside the opaque operator, compile would merge two calls with equal arguments.
    if options.dropout_p > 0:
        operands = operands._replace(seed=dropout.draw_seed(operands.q.device))
    return forward(operands, options)


def _composite(q: Tensor, k: Tensor, v: Tensor, **keywords: Any) -> tuple[Tensor, Tensor]:
    return _run(opaque.forward, *describe(q, k, v, **keywords))


# Exported programs store this schema: it may only gain keywords with defaults.
opaque.LIBRARY.define(
    "attention(Tensor q, Tensor k, Tensor v, *, bool causal=False, bool top_left=False, "
    "SymInt[]? window=None, Tensor? mask=None, Tensor? bias=None, Tensor? q_lengths=None, "
    "Tensor? kv_lengths=None, Tensor? q_segment_ids=None, Tensor? kv_segment_ids=None, "
    "float? scale=None, float? softcap=None, Tensor? alibi_slopes=None, Tensor? sinks=None, "
    "float dropout_p=0.0, int arch=0) -> (Tensor, Tensor)",
    tags=(torch.Tag.pt2_compliant_tag,),
)
for _key in ("CompositeImplicitAutograd", "FuncTorchBatched", "FuncTorchVmapMode"):
    opaque.LIBRARY.impl("attention", _composite, _key)


def attention(q: Tensor, k: Tensor, v: Tensor, keywords: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """The operator's result. Through the dispatcher, a call costs the host about twice as much."""
    if _torch.is_plain_eager((q, k, v, *(t for t in keywords.values() if isinstance(t, Tensor)))):
        return _run(autograd.eager_forward, *describe(q, k, v, **keywords))
    return torch.ops.fused_mha.attention(q, k, v, **keywords)
