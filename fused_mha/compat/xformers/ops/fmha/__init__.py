"""The attention function."""

import torch
from torch import Tensor

from ....._arguments import require_tensor
from .....functional import attention
from . import attn_bias
from .attn_bias import AttentionBias, BlockDiagonalMask, LowerTriangularMask

__all__ = [
    "AttentionBias",
    "BlockDiagonalMask",
    "LowerTriangularMask",
    "attn_bias",
    "memory_efficient_attention",
]


def memory_efficient_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | AttentionBias | None = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: object = None,
    output_dtype: torch.dtype | None = None,
) -> Tensor:
    """On `[B, S, H, D]`, `[B, S, D]` for one head, or `[B, S, groups, heads of each, D]`.

    A tensor as `attn_bias` is added to the scores, and has the same heads before `Sq, Sk`.
    """
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        require_tensor(name, tensor)
    rank = query.dim()
    if not 3 <= rank <= 5 or not rank == key.dim() == value.dim():
        raise ValueError(
            "query, key and value must have one rank, from 3 to 5, "
            f"got {list(query.shape)}, {list(key.shape)} and {list(value.shape)}"
        )
    if op is not None and op != (None, None):
        raise NotImplementedError("op: there are no xFormers kernels to choose from")
    if output_dtype not in (None, query.dtype):
        raise NotImplementedError(f"output_dtype must be query's, {query.dtype}")
    if not isinstance(attn_bias, (AttentionBias, type(None))):
        require_tensor("attn_bias", attn_bias)

    q, k, v = (t[:, :, None] if rank == 3 else t for t in (query, key, value))
    if rank == 5:
        # Grouped heads come as an expanded view.
        is_shared = not (k.stride(3) or v.stride(3) or k.requires_grad or v.requires_grad)
        k, v = (t[:, :, :, 0] if is_shared else t.flatten(2, 3) for t in (k, v))
        q = q.flatten(2, 3)

    bias = attn_bias.bias if isinstance(attn_bias, AttentionBias) else attn_bias
    if bias is not None and rank == 3:
        bias = bias.unsqueeze(-3)
    elif bias is not None and rank == 5:
        bias = bias.expand(*bias.shape[:-4], *query.shape[2:4], *bias.shape[-2:]).flatten(-4, -3)
    run = attn_bias.attend if isinstance(attn_bias, AttentionBias) else attention
    out = run(q, k, v, bias=bias, dropout_p=p, scale=scale)
    return out.contiguous().view(*query.shape[:-1], value.shape[-1])
