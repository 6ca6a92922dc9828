"""The one description of an attention call that entry points make and backends take."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

OPEN = -1
"""A side of the window that hides nothing."""

TILES, SCATTERED_TILES, ENTRY_LISTS, PARTIAL_TILES = range(4)
"""The kinds of prepared mask. Saved masks and exported programs store these numbers."""


class Operands(NamedTuple):
    """Every tensor has all the batch dimensions `B`; `~` marks sizes that may be 1 instead."""

    q: Tensor  # [*B, Sq, H, D]
    k: Tensor  # [*B, Sk, Hkv, D]
    v: Tensor  # [*B, Sk, Hkv, Dv]
    bias: Tensor | None = None  # ~[*B, H, Sq, Sk]
    alibi_slopes: Tensor | None = None  # [~*B, H]
    sinks: Tensor | None = None  # [~*B, H]
    mask: Tensor | None = None  # ~[*B, H, Sq, Sk]
    q_segment_ids: Tensor | None = None  # [~*B, Sq]
    kv_segment_ids: Tensor | None = None  # [~*B, Sk]
    q_lengths: Tensor | None = None  # [*B], perhaps on the CPU
    kv_lengths: Tensor | None = None
    seed: Tensor | None = None  # [*A, 2], where `A` are the dimensions that vmap put before `B`
    # A prepared mask: cells ~[*B, H, Sq / 64, Sk / 64] and bitmaps [n, 2, 128] of a tile map, or
    # offsets [~*B, ~H, 1, Sq + Sk + 2] and indices [2, n] of entry lists.
    mask_table: Tensor | None = None
    mask_details: Tensor | None = None
    q_offsets: Tensor | None = (
        None  # [n + 1], perhaps on the CPU. `B` is empty, and slopes [~n, H].
    )
    kv_offsets: Tensor | None = None
    page_table: Tensor | None = None  # [items, n]. k and v are then [pages, page size, Hkv, ...].


DIFFERENTIABLE = 6
"""So many of the `Operands` come first and have gradients."""


HEAD_DIMS = dict(q=-2, k=-2, v=-2, bias=-3, alibi_slopes=-1, sinks=-1, mask=-3, mask_table=-3)  # noqa: C408
"""Of those `Operands` that have one."""


Gradients = tuple[Tensor | None, ...]
"""One for each differentiable operand, or None where it is not wanted."""


class Options(NamedTuple):
    scale: float
    top_left: bool  # The first query lines up with the first key.
    window_left: int
    window_right: int  # 0 for causal attention.
    softcap: float  # 0 for none.
    dropout_p: float
    arch: int  # From `use_arch`, so that backward follows forward; 0 for the GPU's own.
    packed: int = 1  # So many of q, k and v, from the end, are one tensor: see `slots`.
    packed_dim: int = -1  # They lie side by side along the channels, or else the heads.
    mask_kind: int = TILES
    deterministic: bool = False  # Even if the program does not ask PyTorch for that.
    is_training: bool = False  # Backward may follow. Set for float32 alone, where forward cares.

    # The name of a process group. q, k and v are then this rank's shards, and the other operands
    # are those of the whole sequence.
    ring: str = ""
    zigzag: bool = False

    # For one block of a ring: where its first query and key stand in the whole sequence.
    query_position: int = 0
    key_position: int = 0
    is_key_shard: bool = False  # Backward's `out` and `lse` are over further keys too.


class Results(NamedTuple):
    out: Tensor
    lse: Tensor
    lse_residual: Tensor | None  # What rounding took from `lse`, where a sum can make it large.


class Upstream(NamedTuple):
    """What backward gets besides the problem."""

    grad_out: Tensor
    grad_lse: Tensor | None
    out: Tensor
    lse: Tensor
    lse_residual: Tensor | None


def for_training(operands: Sequence[Any], options: Options) -> Options:
    return options._replace(is_training=True) if operands[0].dtype == torch.float32 else options


def slots(operands: Operands, options: Options) -> list[tuple[int, list[slice]]]:
    """For q, k and v: the operand that holds each and gets its gradient, and its heads and channels
    there."""
    own = 3 - options.packed
    size = operands.v.shape[options.packed_dim] // options.packed
    places = [[slice(None), slice(None)] for _ in range(3)]
    for i in range(options.packed):
        places[own + i][options.packed_dim] = slice(i * size, (i + 1) * size)
    return [(min(index, own), place) for index, place in enumerate(places)]


def slot_views(holders: Sequence[Any], operands: Operands, options: Options) -> list[Tensor]:
    """q, k and v, or their gradients."""
    if options.packed == 1:
        return list(holders[:3])
    return [holders[index][(..., *place)] for index, place in slots(operands, options)]


def unpack(operands: Operands, options: Options) -> Operands:
    if options.packed == 1:
        return operands
    q, k, v = slot_views(operands, operands, options)
    return operands._replace(q=q, k=k, v=v)


def key_count(operands: Operands) -> int:
    """Of each item at most, or of all if they are packed."""
    rows, table = operands.k.shape[-3], operands.page_table
    return rows if table is None else rows * table.shape[1]


def refuse_cut_patterns(operands: Operands, options: Options, dim: int) -> None:
    """Entry lists are numbered through all their patterns, so a rank cannot take some of those."""
    table = operands.mask_table
    if options.mask_kind == ENTRY_LISTS and table is not None and table.shape[dim] > 1:
        raise ValueError("a very sparse mask must be the same for items or heads that are sharded")


def accumulator_dtype(q: Tensor) -> torch.dtype:
    return torch.float64 if q.dtype == torch.float64 else torch.float32


def dimension_order(tensor: Tensor) -> list[int]:
    """Dimensions from outermost to innermost in memory. Broadcast ones keep their place."""
    order, strides = list(range(tensor.dim())), tensor.stride()
    places = [d for d in order if tensor.shape[d] > 1 and strides[d] != 0]
    for place, d in zip(places, sorted(places, key=lambda d: -strides[d]), strict=True):
        order[place] = d
    return order


def empty_like(tensor: Tensor, channels: int | None = None) -> Tensor:
    """A dense tensor in `tensor`'s dimension order. Real and fake results all come from here."""
    shape = tensor.shape if channels is None else (*tensor.shape[:-1], channels)
    if tensor.is_contiguous():
        return tensor.new_empty(shape)
    order = dimension_order(tensor)
    return torch.empty_permuted(shape, order, dtype=tensor.dtype, device=tensor.device)


def without_repeats(tensor: Tensor) -> Tensor:
    """With a size of 1 in place of each stride of 0."""
    strides = tensor.stride()
    return tensor if all(strides) else tensor[tuple(slice(None if s else 1) for s in strides)]


def whole_like(shard: Tensor, shards: int) -> Tensor:
    """Stands in, with no memory, for so many shards of a sequence."""
    return shard.new_empty(()).expand(
        *shard.shape[:-3], shards * shard.shape[-3], *shard.shape[-2:]
    )


def meta_like(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """The same sizes and strides, with no memory behind them."""
    dtype = dtype or tensor.dtype
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=dtype, device="meta")


def empty_results(operands: Operands) -> Results:
    q = operands.q
    *batch, queries, heads, _ = q.shape
    lse = q.new_empty((*batch, heads, queries), dtype=accumulator_dtype(q))
    has_sum = operands.bias is not None or operands.alibi_slopes is not None
    return Results(
        empty_like(q, operands.v.shape[-1]), lse, lse.new_empty(lse.shape) if has_sum else None
    )
