"""The public attention operators. Each is composite: it describes a problem, and runs that."""

from typing import Any

from torch import Tensor

from .._backends.heads_first import turned
from .._checks import describe, describe_packed
from .._interleaved_checks import describe_interleaved, describe_stacked
from .._paged_checks import describe_paged
from .._sparse_checks import describe_sparse
from . import sequence_parallel
from .attend import composite, run
from .public import define, entry

# Exported programs store these schemas: they may only gain keywords with defaults.
_PACKED_KEYWORDS = (
    "bool causal=False, bool top_left=False, SymInt[]? window=None, float? scale=None, "
    "float? softcap=None, Tensor? alibi_slopes=None, Tensor? sinks=None, float dropout_p=0.0, "
    "int arch=0, bool deterministic=False"
)
_SCORE_KEYWORDS = (
    f"{_PACKED_KEYWORDS}, Tensor? bias=None, Tensor? q_lengths=None, Tensor? q_segment_ids=None, "
    "Tensor? kv_segment_ids=None, Tensor? mask_table=None, Tensor? mask_details=None, "
    "SymInt[]? mask_shape=None, int mask_kind=0"
)
_KEYWORDS = f"{_SCORE_KEYWORDS}, Tensor? kv_lengths=None, Tensor? mask=None"


def _sparse_attention(is_plain: bool, *tensors: Any, **keywords: Any) -> tuple[Tensor, Tensor]:
    out, lse = run(is_plain, *describe_sparse(*tensors, **keywords))
    return out.transpose(1, 2), lse


def _interleaved_attention(
    is_plain: bool, q: Tensor, kv: Tensor | None, heads: int, **keywords: Any
) -> tuple[Tensor, Tensor]:
    out, lse = run(is_plain, *describe_interleaved(q, kv, heads, **keywords))
    return out.transpose(0, 1).flatten(2), lse


attention = define(
    "attention",
    f"(Tensor q, Tensor k, Tensor v, *, {_KEYWORDS}) -> (Tensor, Tensor)",
    composite(describe, *"qkv"),
)
heads_first_attention = entry(
    composite(describe, *"qkv", is_heads_first=True),
    lambda *qkv, **keywords: turned(attention(*turned(qkv, 3), **keywords), 1),
)
varlen_attention = define(
    "varlen_attention",
    "(Tensor q, Tensor k, Tensor v, Tensor cu_seqlens_q, Tensor cu_seqlens_k, "
    f"*, {_PACKED_KEYWORDS}) -> (Tensor, Tensor)",
    composite(describe_packed, *"qkv", "q_offsets", "kv_offsets"),
)
paged_attention = define(
    "paged_attention",
    "(Tensor q, Tensor k_pages, Tensor v_pages, Tensor page_table, Tensor kv_lengths, "
    f"Tensor? cu_seqlens_q=None, *, {_SCORE_KEYWORDS}, Tensor? mask=None) -> (Tensor, Tensor)",
    composite(describe_paged, *"qkv", "page_table", "kv_lengths", "q_offsets"),
)
sparse_attention = define(
    "sparse_attention",
    "(Tensor query, Tensor key, Tensor value, Tensor? sparse_mask, Tensor? key_padding_mask=None, "
    f"Tensor? attn_mask=None, *, {_SCORE_KEYWORDS}, Tensor? kv_lengths=None) -> (Tensor, Tensor)",
    _sparse_attention,
)
interleaved_attention = define(
    "interleaved_attention",
    f"(Tensor q, Tensor? kv, int heads, *, {_KEYWORDS}) -> (Tensor, Tensor)",
    _interleaved_attention,
)
stacked_attention = define(
    "stacked_attention",
    "(Tensor q, Tensor? kv, Tensor? cu_seqlens_q=None, Tensor? cu_seqlens_k=None, "
    f"*, {_KEYWORDS}) -> (Tensor, Tensor)",
    lambda is_plain, *tensors, **keywords: run(is_plain, *describe_stacked(*tensors, **keywords)),
)
ring_attention = define(
    "ring_attention",
    f"(Tensor q, Tensor k, Tensor v, str group, bool zigzag, *, {_KEYWORDS}) -> (Tensor, Tensor)",
    sequence_parallel.ring,
)
ulysses_attention = define(
    "ulysses_attention",
    f"(Tensor q, Tensor k, Tensor v, str group, bool with_lse, *, {_KEYWORDS}) -> Tensor[]",
    sequence_parallel.ulysses,
)
