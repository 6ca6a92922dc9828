"""Attention over a CSR pattern, with the layout and masks of Paddle's fused operator."""

from typing import Any

from torch import Tensor

from . import _ops
from ._arguments import require_bool, require_tensor
from ._keywords import op_keywords
from .masks import PreparedMask


def sparse_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sparse_mask: Tensor | PreparedMask,
    key_padding_mask: Tensor | None = None,
    attn_mask: Tensor | None = None,
    **options: Any,
) -> Any:
    """Attention in which a query sees the keys that its row of `sparse_mask` stores.

    In both dense masks 0 hides, as in Paddle. That is the opposite of `nn.MultiheadAttention`'s
    bool masks: PyTorch models want `attention(q, k, v, mask=csr)`.

    Args:
        query: `[B, H, Sq, D]`.
        key: `[B, Hkv, Sk, D]`.
        value: `[B, Hkv, Sk, Dv]`.
        sparse_mask: CSR: `[Sq, Sk]`, `[B*H, Sq, Sk]` or, for unequal counts, `[B*H*Sq, Sk]`. Its
            values do not matter, and its columns may be unsorted. Or the result of `prepare_mask`.
        key_padding_mask: `[B, Sk]`, of any dtype.
        attn_mask: `[Sq, Sk]`, of any dtype.
        **options: Those of `attention`, except `mask`.

    Returns:
        `[B, H, Sq, Dv]`, or that and the log-sum-exp, `[B, H, Sq]`.

    Example:
        >>> import torch
        >>> query, key, value = torch.randn(3, 2, 4, 6, 8)
        >>> out = sparse_attention(query, key, value, torch.eye(6).to_sparse_csr())
        >>> torch.allclose(out, value)
        True
    """
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        require_tensor(name, tensor)
    for name, dense in (("key_padding_mask", key_padding_mask), ("attn_mask", attn_mask)):
        if dense is not None:
            require_tensor(name, dense)
    if options.pop("mask", None) is not None:
        raise TypeError("sparse_attention takes no mask: use attn_mask or key_padding_mask")
    if not isinstance(sparse_mask, (Tensor, PreparedMask)):
        raise TypeError(
            f"sparse_mask must be a CSR tensor or a PreparedMask, got {type(sparse_mask).__name__}"
        )
    return_lse = require_bool("return_lse", options.pop("return_lse", False))
    is_raw = isinstance(sparse_mask, Tensor)
    keywords = op_keywords(mask=None if is_raw else sparse_mask, **options)
    out, lse = _ops.sparse_attention(
        query, key, value, sparse_mask if is_raw else None, key_padding_mask, attn_mask, **keywords
    )
    return (out, lse) if return_lse else out
