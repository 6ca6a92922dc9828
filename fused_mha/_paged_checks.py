"""Checks the arguments of `paged_attention`, and describes attention on them."""

from typing import Any

from torch import Tensor

from ._arguments import INDICES, check_dtype
from ._checks import autocast, check_device, describe, describe_packed
from ._problem import Operands, Options

# By the operator's keyword.
_NOT_FOR_PACKED = {
    "mask": "mask",
    "mask_table": "mask",
    "bias": "bias",
    "q_segment_ids": "segment_ids",
    "q_lengths": "q_lengths",
}


def describe_paged(
    q: Tensor,
    k_pages: Tensor,
    v_pages: Tensor,
    page_table: Tensor,
    kv_lengths: Tensor,
    cu_seqlens_q: Tensor | None = None,
    **keywords: Any,
) -> tuple[Operands, Options]:
    q, k_pages, v_pages = autocast(q, k_pages, v_pages)
    if q.dim() != (4 if cu_seqlens_q is None else 3):
        raise ValueError(
            f"q must be [B, Sq, H, D], or [total, H, D] with cu_seqlens_q; got {list(q.shape)}"
        )
    if k_pages.dim() != 4 or k_pages.shape[:-1] != v_pages.shape[:-1] or k_pages.shape[1] == 0:
        raise ValueError(
            "k_pages and v_pages must both be [pages, page size, heads, head size], with a page "
            f"size of at least 1; got {list(k_pages.shape)} and {list(v_pages.shape)}"
        )
    items = len(q) if cu_seqlens_q is None else cu_seqlens_q.numel() - 1
    for name, indices in (("page_table", page_table), ("kv_lengths", kv_lengths)):
        check_dtype(name, indices, INDICES)
        if not indices.is_cpu:
            check_device(name, indices, q)
    if page_table.dim() != 2 or not page_table.shape[:1] == kv_lengths.shape == (items,):
        raise ValueError(
            f"page_table must be [{items}, n] and kv_lengths [{items}], "
            f"got {list(page_table.shape)} and {list(kv_lengths.shape)}"
        )

    # The other arguments are checked against the sizes of a flat cache.
    sizes = (*q.shape[:-3], page_table.shape[1] * k_pages.shape[1])
    k, v = (t.new_empty(()).expand(*sizes, *t.shape[2:]) for t in (k_pages, v_pages))
    if cu_seqlens_q is None:
        operands, options = describe(q, k, v, **keywords)
    else:
        if dense := [name for name in _NOT_FOR_PACKED if keywords.get(name) is not None]:
            raise TypeError(
                f"with cu_seqlens_q, paged_attention takes no {_NOT_FOR_PACKED[dense[0]]}"
            )
        operands, options = describe_packed(q, k, v, cu_seqlens_q, cu_seqlens_q, **keywords)
    return operands._replace(
        k=k_pages, v=v_pages, kv_lengths=kv_lengths, kv_offsets=None, page_table=page_table
    ), options
