"""What `flash_attn_with_kvcache` does to new keys before it attends."""

import torch
from torch import Tensor

from ... import _torch
from ..._arguments import refuse_values


def positions(lengths: Tensor, count: int) -> Tensor:
    return lengths[:, None] + torch.arange(count, device=lengths.device)


def rotate(x: Tensor, places: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Turns pairs of `x`'s first channels: neighbours if `interleaved`, or else one per half."""
    pairs = cos.shape[-1]
    cos, sin = (table[places][:, :, None].float() for table in (cos, sin))
    shape, member = ((pairs, 2), -1) if interleaved else ((2, pairs), -2)
    a, b = x[..., : 2 * pairs].unflatten(-1, shape).unbind(member)
    turned = torch.stack([a * cos - b * sin, a * sin + b * cos], member).flatten(-2)
    return torch.cat([turned.to(x.dtype), x[..., 2 * pairs :]], -1)


def write(
    k_cache: Tensor, v_cache: Tensor, table: Tensor | None, lengths: Tensor, k: Tensor, v: Tensor
) -> None:
    size, count = k_cache.shape[1], k.shape[1]
    rows = positions(lengths, count)
    if _torch.has_values(lengths):
        room = size * (1 if table is None else table.shape[1]) - count
        refuse_values(
            f"cache_seqlens must be in [0, {room}]", lengths, (lengths < 0) | (lengths > room)
        )
    if table is None:
        pages = torch.arange(k.shape[0], device=k.device)[:, None]
    else:
        pages, rows = table.gather(1, rows // size), rows % size
        # A negative index would count from the end, and overwrite another item's keys.
        pages = pages.masked_fill(pages < 0, len(k_cache))
    k_cache[pages, rows], v_cache[pages, rows] = k, v
