"""The composite operators for shards of a sequence. Their options are those of the whole."""

import math
from typing import Any

from torch import Tensor

from .. import _torch
from .._checks import autocast, check_qkv, describe
from .._problem import HEAD_DIMS, OPEN, Operands, Options, refuse_cut_patterns, whole_like
from .attend import run
from .exchange import exchange


def _describe(shards: int, *qkv: Tensor, **keywords: Any) -> tuple[Operands, Options]:
    if any(map(_torch.is_dtensor, qkv)):
        raise TypeError("q, k and v must be this rank's shards, got a DTensor: call .to_local()")
    q, k, v = autocast(*qkv)
    check_qkv(q, k, v)
    operands, options = describe(*(whole_like(t, shards) for t in (q, k, v)), **keywords)
    return operands._replace(q=q, k=k, v=v), options


def ring(
    is_plain: bool, q: Tensor, k: Tensor, v: Tensor, group: str, zigzag: bool, **keywords: Any
) -> tuple[Tensor, Tensor]:
    operands, options = _describe(_torch.group(group).size(), q, k, v, **keywords)
    if operands.q_lengths is not None or operands.mask_table is not None:
        raise TypeError(
            "ring_attention takes no q_lengths, and no sparse or prepared mask: "
            "use ulysses_attention"
        )
    queries, keys = q.shape[-3], k.shape[-3]
    is_banded = options.window_left != OPEN or options.window_right != OPEN
    if queries != keys and (is_banded or operands.alibi_slopes is not None):
        raise ValueError(
            "with causal, window or alibi_slopes, the shards of q and k must be equally long, "
            f"got {queries} and {keys}"
        )
    if zigzag and (queries % 2 or keys % 2):
        raise ValueError(f"zigzag shards must have even lengths, got {queries} and {keys}")
    return run(is_plain, operands, options._replace(ring=group, zigzag=zigzag))


def _recut(tensor: Tensor, cut: int, join: int, group: str, checks: bool = False) -> Tensor:
    """From shards along `join` to shards along `cut`. Both count from the end."""
    size = _torch.group(group).size()
    parts = tensor.unflatten(cut, (size, tensor.shape[cut] // size)).movedim(cut - 1, 0)
    return exchange(parts, group, checks).movedim(0, join - 1).flatten(join - 1, join)


def ulysses(
    is_plain: bool, q: Tensor, k: Tensor, v: Tensor, group: str, with_lse: bool, **keywords: Any
) -> list[Tensor]:
    size, rank = _torch.group(group).size(), _torch.group(group).rank()
    operands, options = _describe(size, q, k, v, **keywords)
    heads = q.shape[-2]
    if heads % size:
        raise ValueError(f"the {size} ranks must divide q's heads, got {heads}: use ring_attention")
    refuse_cut_patterns(operands, options, HEAD_DIMS["mask_table"])

    own = {}
    for name, dim in HEAD_DIMS.items():
        tensor = getattr(operands, name)
        if name in ("q", "k", "v"):
            # Each rank needs a whole number of key heads.
            if (copies := size // math.gcd(int(tensor.shape[dim]), size)) > 1:
                tensor = tensor.repeat_interleave(copies, dim)
            own[name] = _recut(tensor, dim, -3, group, checks=name != "v")
        elif tensor is not None and tensor.shape[dim] > 1:
            own[name] = tensor.narrow(dim, rank * (heads // size), heads // size)
    out, lse = run(is_plain, operands._replace(**own), options, shard=rank)
    out = _recut(out, -3, -2, group)
    return [out, _recut(lse, -1, -2, group)] if with_lse else [out]
