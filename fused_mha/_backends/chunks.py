"""The parts in which the PyTorch path makes the scores, `[*B, H, Sq, Sk]`."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

ALL = slice(None)
ANY_COUNT = 2**31

# Scores per chunk: a CPU wants them in its cache, and other devices want few launches.
_CPU_CHUNK_SCORES = 2**20
_DEVICE_CHUNK_SCORES = 2**26
# With fewer rows, each product would be bound by reading the keys.
_MIN_CHUNK_ROWS = 512
_CPU_CHUNK_KEYS = 1024


def keys_per_chunk(device: torch.device) -> int:
    """In forward. Backward needs whole rows, to make the softmax again."""
    return _CPU_CHUNK_KEYS if device.type == "cpu" else ANY_COUNT


def chunk_elements(device: torch.device) -> int:
    return _CPU_CHUNK_SCORES if device.type == "cpu" else _DEVICE_CHUNK_SCORES


def rows_per_chunk(device: torch.device, heads: int, keys: int, is_banded: bool) -> int:
    """`heads` are those of all items."""
    budget = chunk_elements(device) // max(heads, 1)
    rows = max(budget // max(keys, 1), _MIN_CHUNK_ROWS)
    if is_banded:  # A chunk computes a square of hidden scores at each edge.
        return min(rows, max(math.isqrt(budget) // 4, _MIN_CHUNK_ROWS // 2))
    return rows


def boxes(sizes: Sequence[int], most: int) -> Iterator[tuple[slice, ...]]:
    """Covers a shape with indices of at most so many elements, or one. There is at least one."""
    sides = []
    for size in reversed(sizes):
        step = max(most, 1)
        sides.append([slice(first, first + step) for first in range(0, max(size, 1), step)])
        most //= max(size, 1)
    return itertools.product(*reversed(sides))


def broadcast_index(shape: Sequence[int], index: Sequence[slice]) -> tuple[Any, ...]:
    """`index`, for the last dimensions of a tensor that may broadcast them."""
    pairs = zip(reversed(shape), reversed(index), strict=False)
    return ..., *reversed([ALL if size == 1 else along for size, along in pairs])


@dataclass
class Chunk:
    rows: slice
    columns: slice
    items: tuple[slice, ...] = ()
    heads: slice = ALL
    kv_heads: slice = ALL
    hidden: Any = None  # Broadcasts to the scores, if any may be hidden.
    hiding: slice | None = None  # Or else to those of these columns, counted within the chunk.

    def for_heads(self, kv_heads: slice, group: int) -> "Chunk":
        heads, hidden = slice(kv_heads.start * group, kv_heads.stop * group), self.hidden
        if hidden is not None:
            hidden = hidden[broadcast_index(hidden.shape, (heads, ALL, ALL))]
        return replace(self, heads=heads, kv_heads=kv_heads, hidden=hidden)

    @property
    def queries(self) -> tuple[Any, ...]:
        """Its index into `[*B, H, Sq, D]`."""
        return ..., *self.items, self.heads, self.rows, ALL

    @property
    def keys(self) -> tuple[Any, ...]:
        return ..., *self.items, self.kv_heads, self.columns, ALL

    def window(self, tensor: Tensor) -> Tensor:
        """A view of a tensor that broadcasts to the scores."""
        index = *self.items, self.heads, self.rows, self.columns
        return tensor[broadcast_index(tensor.shape, index)]

    def of_heads(self, tensor: Tensor) -> Tensor:
        """A view of one whose last two dimensions are its own."""
        return tensor[broadcast_index(tensor.shape, (*self.items, self.heads, ALL, ALL))]

    def of(self, tensor: Tensor) -> Tensor:
        """Its values at the chunk's scores."""
        return self.window(tensor)

    def sum_to(self, values: Tensor, shape: Sequence[int]) -> Tensor:
        """What `values` add to the gradient of a tensor of `shape`. It may need more sums."""
        return values
