"""Attention over a cache that lies in pages."""

from typing import Any

from torch import Tensor

from . import _ops
from ._arguments import require_bool, require_tensor
from ._keywords import op_keywords


def paged_attention(
    q: Tensor,
    k_pages: Tensor,
    v_pages: Tensor,
    page_table: Tensor,
    kv_lengths: Tensor,
    *,
    cu_seqlens_q: Tensor | None = None,
    **options: Any,
) -> Any:
    """`attention` for inference, where key `j` of item `b` lies in page `page_table[b, j // size]`.

    If an input needs a gradient, the pages are first copied into a flat cache.

    Args:
        q: `[B, Sq, H, D]`, or `[total, H, D]` with `cu_seqlens_q`.
        k_pages: `[pages, size, Hkv, D]`, for any page size.
        v_pages: `[pages, size, Hkv, Dv]`.
        page_table: `[B, n]`. Entries and slots past a length may hold anything.
        kv_lengths: `[B]`. They count the new keys, which the caller has already written.
        cu_seqlens_q: `[B + 1]` offsets that rise from 0, to mix prefill and decoding.
        **options: Those of `attention`, for `n * size` keys. With `cu_seqlens_q`, those of
            `varlen_attention`.

    Returns:
        The output, shaped like `q`, or that and the log-sum-exp.

    Example:
        >>> import torch
        >>> q, (k_pages, v_pages) = torch.randn(2, 1, 8, 64), torch.randn(2, 5, 16, 2, 64)
        >>> table, lengths = torch.tensor([[3, 0], [4, -1]]), torch.tensor([20, 7])
        >>> paged_attention(q, k_pages, v_pages, table, lengths, causal=True).shape
        torch.Size([2, 1, 8, 64])
    """
    tensors = {
        "q": q,
        "k_pages": k_pages,
        "v_pages": v_pages,
        "page_table": page_table,
        "kv_lengths": kv_lengths,
    }
    for name, tensor in tensors.items():
        require_tensor(name, tensor)
    if cu_seqlens_q is not None:
        require_tensor("cu_seqlens_q", cu_seqlens_q)
    return_lse = require_bool("return_lse", options.pop("return_lse", False))
    out, lse = _ops.paged_attention(*tensors.values(), cu_seqlens_q, **op_keywords(**options))
    return (out, lse) if return_lse else out
