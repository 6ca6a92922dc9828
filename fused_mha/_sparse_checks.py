"""Checks the arguments of `sparse_attention`, and describes attention on them."""

from typing import Any

import torch
from torch import Tensor

from . import _csr
from ._arguments import require_csr
from ._checks import check_device, describe
from ._problem import Operands, Options


def _kept(name: str, mask: Tensor, shape: tuple[int, int], query: Tensor) -> Tensor:
    check_device(name, mask, query)
    if mask.shape != shape:
        raise ValueError(f"{name} must be {list(shape)}, got {list(mask.shape)}")
    return mask if mask.dtype == torch.bool else mask != 0


def describe_sparse(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sparse_mask: Tensor | None,
    key_padding_mask: Tensor | None = None,
    attn_mask: Tensor | None = None,
    **keywords: Any,
) -> tuple[Operands, Options]:
    """Without `sparse_mask`, the keywords hold a prepared one."""
    if not query.dim() == key.dim() == value.dim() == 4:
        raise ValueError(
            "query, key and value must each be [batch, heads, length, head size], "
            f"got {list(query.shape)}, {list(key.shape)} and {list(value.shape)}"
        )
    (batch, heads, queries, _), keys = query.shape, key.shape[2]
    if (sparse_mask is None) == (keywords.get("mask_table") is None):
        raise ValueError("there must be either a sparse_mask or a prepared one")
    if sparse_mask is not None:
        require_csr("sparse_mask", sparse_mask)
        check_device("sparse_mask", sparse_mask, query)
        units = batch * heads
        shapes = [queries, keys], [units, queries, keys], [units * queries, keys]
        if list(sparse_mask.shape) not in shapes:
            raise ValueError(
                f"sparse_mask must be {shapes[0]}, {shapes[1]} or {shapes[2]}, "
                f"got {list(sparse_mask.shape)}"
            )
        shape = _csr.pattern_shape(sparse_mask, (batch, heads, queries, keys))
        keywords.update(_csr.analyse(sparse_mask, shape, query.device)._asdict())

    mask = None
    if key_padding_mask is not None:
        mask = _kept("key_padding_mask", key_padding_mask, (batch, keys), query)[:, None, None]
    if attn_mask is not None:
        kept = _kept("attn_mask", attn_mask, (queries, keys), query)
        mask = kept if mask is None else mask & kept
    return describe(*(t.transpose(1, 2) for t in (query, key, value)), mask=mask, **keywords)
