"""PyTorch's `scaled_dot_product_attention`, as a change of layout around `attention`."""

from typing import Any

import torch
from torch import Tensor

from . import _ops, _torch
from ._arguments import refuse_context_parallel, require_bool, require_tensor
from ._keywords import op_keywords
from .masks import PreparedMask
from .varlen import varlen_attention


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | PreparedMask | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """A drop-in for `torch.nn.functional.scaled_dot_product_attention`.

    Args:
        query: `[..., H, Sq, D]`, rank 2 and up, or a nested tensor.
        key: `[..., H, Sk, D]`. The leading dimensions of the three broadcast.
        value: `[..., H, Sk, Dv]`.
        attn_mask: Bool (true is visible) or additive float, broadcast to `[..., H, Sq, Sk]`;
            a `torch.nn.attention.bias.CausalBias`; or the result of `prepare_mask`.
        dropout_p: The share of probabilities to drop.
        is_causal: Query `i` sees keys up to `i`. It may be combined with a mask.
        scale: Multiplies the scores; by default `D ** -0.5`.
        enable_gqa: Let `key` and `value` have fewer heads than `query`.

    Example:
        >>> query, key, value = torch.randn(3, 2, 8, 128, 64)
        >>> scaled_dot_product_attention(query, key, value, is_causal=True).shape
        torch.Size([2, 8, 128, 64])
    """
    refuse_context_parallel()
    enable_gqa = require_bool("enable_gqa", enable_gqa)
    causal = "top_left" if require_bool("is_causal", is_causal) else False
    options = {"causal": causal, "dropout_p": dropout_p, "scale": scale}
    if getattr(query, "is_nested", False):
        if attn_mask is not None:
            raise ValueError("attn_mask must be None for nested tensors")
        if query.layout == torch.strided:
            return _item_by_item(query, key, value, enable_gqa, options)
        return _jagged_attention(query, key, value, enable_gqa, options)

    for name, tensor in (("query", query), ("key", key), ("value", value)):
        require_tensor(name, tensor)
        if tensor.dim() < 2:
            raise ValueError(f"{name} must be [..., length, head size], got {list(tensor.shape)}")
    if attn_mask is not None:
        options.update(_mask_options(attn_mask, bool(causal), query.shape[-2], key.shape[-2]))
    return _heads_first_attention(query, key, value, enable_gqa, options)


def _mask_options(attn_mask: Any, is_causal: bool, queries: int, keys: int) -> dict[str, Any]:
    # By name, since importing the class takes seconds. Its own shape and contents mean nothing.
    if type(attn_mask).__name__ == "CausalBias":
        if is_causal:
            raise ValueError("is_causal must be False when attn_mask is a CausalBias")
        sizes = (attn_mask.seq_len_q, attn_mask.seq_len_kv)
        if sizes != (queries, keys):
            raise ValueError(f"attn_mask must be for lengths {(queries, keys)}, got {sizes}")
        return {"causal": True if attn_mask.variant.name == "LOWER_RIGHT" else "top_left"}
    if isinstance(attn_mask, PreparedMask):
        return {"mask": attn_mask}
    require_tensor("attn_mask", attn_mask)
    if attn_mask.dtype == torch.bool:
        return {"mask": attn_mask}
    if attn_mask.is_floating_point():
        return {"bias": attn_mask}
    raise TypeError(f"attn_mask must be bool or float, got {attn_mask.dtype}")


def _heads_first_attention(
    query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool, options: dict[str, Any]
) -> Tensor:
    if query.dim() == key.dim() == value.dim() == 2:
        return _heads_first_attention(query[None], key, value, enable_gqa, options)[0]
    if not query.shape[:-2] == key.shape[:-2] == value.shape[:-2]:
        query, key, value = _broadcast(query, key, value, enable_gqa)
    return _ops.heads_first_attention(query, key, value, **op_keywords(**options))[0]


def _broadcast(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> list[Tensor]:
    """Gives the three one batch shape, and `key` and `value` one number of heads."""
    rank = max(query.dim(), key.dim(), value.dim(), 3)
    tensors = [t[(None,) * (rank - t.dim())] for t in (query, key, value)]
    leading = [list(t.shape[:-2]) for t in tensors]
    heads, key_heads, value_heads = (sizes[-1] for sizes in leading)
    if enable_gqa and all(n > 0 and heads % n == 0 for n in (key_heads, value_heads)):
        leading[1][-1] = leading[2][-1] = heads
    common = []
    for sizes in zip(*leading, strict=True):
        others = [size for size in sizes if size != 1]
        if any(size != others[0] for size in others):
            grouped = (
                "heads must divide query's" if enable_gqa else "fewer heads need enable_gqa=True"
            )
            raise ValueError(
                f"the leading dimensions of query {list(query.shape)}, key {list(key.shape)} and "
                f"value {list(value.shape)} must broadcast ({grouped})"
            )
        common.append(others[0] if others else 1)

    if key_heads == value_heads or value_heads == 1:
        kv_heads = key_heads
    else:
        kv_heads = value_heads if key_heads == 1 else common[-1]
    results = []
    for tensor, wanted in zip(tensors, (common[-1], kv_heads, kv_heads), strict=True):
        if tensor.shape[-3] != wanted and tensor.shape[-3] != 1:
            tensor = tensor.repeat_interleave(wanted // tensor.shape[-3], dim=-3)
        results.append(tensor.expand(*common[:-1], wanted, -1, -1))
    return results


def _item_by_item(
    query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool, options: dict[str, Any]
) -> Tensor:
    """A strided nested tensor's items may differ in any size."""
    if not all(getattr(t, "is_nested", False) and t.size(0) == query.size(0) for t in (key, value)):
        raise ValueError("with a nested query, key and value must be nested, with as many items")
    items = zip(query.unbind(), key.unbind(), value.unbind(), strict=True)
    return torch.nested.as_nested_tensor(
        [_heads_first_attention(q, k, v, enable_gqa, options) for q, k, v in items]
    )


def _jagged_attention(
    query: Any, key: Any, value: Any, enable_gqa: bool, options: dict[str, Any]
) -> Tensor:
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        if getattr(tensor, "layout", None) != torch.jagged:
            raise TypeError(f"with a nested query, {name} must have layout torch.jagged")
        if tensor.dim() not in (3, 4) or _torch.ragged_dimension(tensor) != tensor.dim() - 2:
            raise ValueError(f"{name} must be [B, H, jagged, D], got {list(tensor.shape)}")
    if (
        not query.size(0) == key.size(0) == value.size(0)
        or not query.dim() == key.dim() == value.dim()
    ):
        raise ValueError("nested query, key and value must have the same rank and batch size")

    (q, q_offsets, q_rows), (k, kv_offsets, _), (v, value_offsets, _) = map(
        _packed, (query, key, value)
    )
    if key.shape[-2] != value.shape[-2] and not torch.equal(kv_offsets, value_offsets):
        raise ValueError("nested key and value must have the same lengths")
    keys = min(k.shape[1], v.shape[1])
    q, k, v = (t.transpose(0, 1) for t in _broadcast(q, k[:, :keys], v[:, :keys], enable_gqa))
    out = varlen_attention(q, k, v, q_offsets, kv_offsets, **options)
    if q_rows is not None:
        out = torch.zeros_like(out).index_add(0, q_rows, out)
    nested = torch.nested.nested_tensor_from_jagged(
        out if query.dim() == 4 else out[:, 0],
        query.offsets(),
        query.lengths(),
        **_torch.known_lengths(query),
    )
    return nested.transpose(1, 2) if query.dim() == 4 else nested


def _packed(nested: Any) -> tuple[Tensor, Tensor, Tensor | None]:
    """`[H, total, D]` and its offsets. If there were gaps, also the rows that it was taken from."""
    offsets, lengths = nested.offsets(), nested.lengths()
    values = nested.values() if nested.dim() == 4 else nested.values()[None]
    if lengths is None:
        return values, offsets, None
    closed = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
    rows = torch.arange(values.shape[1], device=offsets.device)
    item = torch.searchsorted(closed, rows, right=True) - 1
    rows = (rows - closed[item] + offsets[item]).clamp(max=values.shape[1] - 1)
    return values[:, rows], closed, rows
