"""Attention on sequences that are packed end to end."""

from typing import Any

from torch import Tensor

from . import _ops
from ._arguments import require_bool, require_integer, require_tensor
from ._keywords import op_keywords

_NOT_FOR_PACKED = ("mask", "bias", "segment_ids", "q_lengths", "kv_lengths")


def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    *,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    **options: Any,
) -> Any:
    """`attention` on each of `B` packed sequences.

    Args:
        q: `[total_q, H, D]`.
        k: `[total_k, Hkv, D]`.
        v: `[total_k, Hkv, Dv]`.
        cu_seqlens_q: `[B + 1]` offsets that rise from 0. Rows after the last are padding.
        cu_seqlens_k: The same for keys.
        max_seqlen_q: Not needed, and not used.
        max_seqlen_k: Likewise.
        **options: Those of `attention`, except `mask`, `bias`, `segment_ids` and the lengths.

    Returns:
        `[total_q, H, Dv]`, or that and the log-sum-exp, `[H, total_q]`.

    Example:
        >>> import torch
        >>> q, k, v = torch.randn(3, 12, 4, 8)
        >>> offsets = torch.tensor([0, 5, 5, 12])
        >>> varlen_attention(q, k, v, offsets, offsets, causal=True).shape
        torch.Size([12, 4, 8])
    """
    tensors = {"q": q, "k": k, "v": v, "cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
    for name, tensor in tensors.items():
        require_tensor(name, tensor)
    for name, hint in (("max_seqlen_q", max_seqlen_q), ("max_seqlen_k", max_seqlen_k)):
        if hint is not None and not isinstance(hint, Tensor):
            require_integer(name, hint)
    for name in _NOT_FOR_PACKED:
        if options.get(name) is not None:
            raise TypeError(f"varlen_attention takes no {name}: use attention with segment_ids")
    return_lse = require_bool("return_lse", options.pop("return_lse", False))
    out, lse = _ops.varlen_attention(*tensors.values(), **op_keywords(**options))
    return (out, lse) if return_lse else out
