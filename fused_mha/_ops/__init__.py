"""The public attention operators. Each is composite: it describes a problem, and runs that."""

from typing import Any

from torch import Tensor

from .._backends import dropout
from .._checks import describe, describe_packed
from .._interleaved_checks import describe_interleaved
from .._problem import Operands, Options
from . import autograd, opaque
from .public import define

# Exported programs store these schemas: they may only gain keywords with defaults.
_PACKED_KEYWORDS = (
    "bool causal=False, bool top_left=False, SymInt[]? window=None, float? scale=None, "
    "float? softcap=None, Tensor? alibi_slopes=None, Tensor? sinks=None, float dropout_p=0.0, "
    "int arch=0"
)
_KEYWORDS = (
    f"{_PACKED_KEYWORDS}, Tensor? mask=None, Tensor? bias=None, Tensor? q_lengths=None, "
    "Tensor? kv_lengths=None, Tensor? q_segment_ids=None, Tensor? kv_segment_ids=None, "
    "Tensor? mask_cells=None, Tensor? mask_bitmaps=None, SymInt[]? mask_shape=None"
)


def _run(is_plain: bool, operands: Operands, options: Options) -> tuple[Tensor, Tensor]:
    # Drawn inside the opaque operator, compile would merge two calls with equal arguments.
    if options.dropout_p > 0:
        operands = operands._replace(seed=dropout.draw_seed(operands.q.device))
    out, lse, _ = (autograd.eager_forward if is_plain else opaque.forward)(operands, options)
    return out, lse


def _attention(is_plain: bool, *qkv: Tensor, **keywords: Any) -> tuple[Tensor, Tensor]:
    return _run(is_plain, *describe(*qkv, **keywords))


def _varlen_attention(is_plain: bool, *tensors: Tensor, **keywords: Any) -> tuple[Tensor, Tensor]:
    return _run(is_plain, *describe_packed(*tensors, **keywords))


def _interleaved_attention(
    is_plain: bool, q: Tensor, kv: Tensor | None, heads: int, **keywords: Any
) -> tuple[Tensor, Tensor]:
    out, lse = _run(is_plain, *describe_interleaved(q, kv, heads, **keywords))
    return out.transpose(0, 1).flatten(2), lse


attention = define(
    "attention", f"(Tensor q, Tensor k, Tensor v, *, {_KEYWORDS}) -> (Tensor, Tensor)", _attention
)
varlen_attention = define(
    "varlen_attention",
    "(Tensor q, Tensor k, Tensor v, Tensor cu_seqlens_q, Tensor cu_seqlens_k, "
    f"*, {_PACKED_KEYWORDS}) -> (Tensor, Tensor)",
    _varlen_attention,
)
interleaved_attention = define(
    "interleaved_attention",
    f"(Tensor q, Tensor? kv, int heads, *, {_KEYWORDS}) -> (Tensor, Tensor)",
    _interleaved_attention,
)
