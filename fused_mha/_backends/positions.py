"""Where each query and key stands in its item, for the PyTorch path."""

import bisect
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from .._problem import OPEN, Operands, Options
from .chunks import Chunk, rows_per_chunk


class Positions:
    """Its tensors broadcast to `[*B, H, Sq, Sk]`. Those that are None would hide nothing.

    Attributes:
        item: Of each query, counted within the dimensions that one dropout seed serves.
        query, key: Indices within the item.
        diagonal: The key that each query lines up with.
        key_item: Only for packed items.
    """

    def __init__(self, operands: Operands, options: Options) -> None:
        self._operands, self._options = operands, options
        self._device = operands.q.device
        *self._batch, self._queries, self._heads, _ = operands.q.shape
        self._keys = operands.k.shape[-3]
        self.query, self.key = self._count(self._queries)[:, None], self._count(self._keys)[None]
        self.key_item: Tensor | None = None
        shift: Any

        q_length, kv_length = (
            self._per_item(operands.q_lengths),
            self._per_item(operands.kv_lengths),
        )
        if operands.q_offsets is not None and operands.kv_offsets is not None:
            self.item, self.query, q_length = self._unpack(operands.q_offsets, self.query)
            self.key_item, self.key, kv_length = self._unpack(operands.kv_offsets, self.key)
            shift = self._lengths(operands.kv_offsets)[self.item] - q_length
        else:
            own = self._batch[0 if operands.seed is None else operands.seed.dim() - 1 :]
            self.item = self._count(math.prod(own)).view(*own, 1, 1, 1)
            shift = (self._keys if kv_length is None else kv_length) - (
                self._queries if q_length is None else q_length
            )
            if q_length is None and kv_length is not None:
                shift = shift.clamp(min=0)
        offset = options.query_position - options.key_position
        self.diagonal = self.query + offset + (0 if options.top_left else shift)
        self._diagonals = [bound + offset for bound in self._shift_bounds()]  # Least and most.
        self.is_padding_query = None if q_length is None else self.query >= q_length
        self.is_padding_key = None if kv_length is None else self.key >= kv_length

    def _count(self, size: int) -> Tensor:
        return torch.arange(size, device=self._device)

    def _on_device(self, indices: Tensor) -> Tensor:
        return indices.to(self._device, torch.int64, non_blocking=True)

    def _per_item(self, lengths: Tensor | None) -> Any:
        return None if lengths is None else self._on_device(lengths)[..., None, None, None]

    def _lengths(self, offsets: Tensor) -> Tensor:
        """With one more item of length 0, to which the rows after the last belong."""
        offsets = self._on_device(offsets)
        return offsets.diff(append=offsets[-1:])

    def _unpack(self, offsets: Tensor, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each row's item, index and length."""
        starts = self._on_device(offsets).contiguous()
        item = (torch.searchsorted(starts, rows, right=True) - 1).clamp(min=0)
        return item, rows - starts[item], self._lengths(offsets)[item]

    def _shift_bounds(self) -> tuple[int, int]:
        """Those that are known without reading the lengths."""
        queries, keys, operands = self._queries, self._keys, self._operands
        if self._options.top_left:
            return 0, 0
        if operands.kv_lengths is None:
            return keys - queries, keys - queries if operands.q_lengths is None else keys
        return (0, max(keys - queries, 0)) if operands.q_lengths is None else (-queries, keys)

    def distance_bounds(self, chunk: Chunk) -> tuple[float, float]:
        """Of how far its keys lie after those that its queries line up with."""
        rows, columns = chunk.rows, chunk.columns
        if self.key_item is not None or rows.start is None:
            return -math.inf, math.inf
        least, most = self._diagonals
        return columns.start - (rows.stop - 1 + most), columns.stop - 1 - (rows.start + least)

    def _rows_per_chunk(self, keys: int, is_banded: bool) -> int:
        return rows_per_chunk(self._device, math.prod(self._batch) * self._heads, keys, is_banded)

    def chunks(self) -> Iterator[Chunk]:
        """At least one, so that empty results are made like any other."""
        if self.key_item is not None:
            yield from self._packed_chunks()
            return
        left, right = self._options.window_left, self._options.window_right
        least_shift, most_shift = self._diagonals
        step = self._rows_per_chunk(self._keys, (left, right) != (OPEN, OPEN))
        for first in range(0, max(self._queries, 1), step):
            end = min(first + step, self._queries)
            low = 0 if left == OPEN else first + least_shift - left
            high = self._keys if right == OPEN else end + most_shift + right
            low, high = (min(max(column, 0), self._keys) for column in (low, high))
            yield Chunk(slice(first, end), slice(low, high))

    def _packed_chunks(self) -> Iterator[Chunk]:
        """A chunk takes only its own items' keys, if the offsets can be read without a wait."""
        offsets: Any = self._operands.q_offsets, self._operands.kv_offsets
        if all(_torch.has_values(t) and not t.is_cuda for t in offsets):
            q_starts, kv_starts = (t.tolist() for t in offsets)
        else:
            q_starts, kv_starts = [0, self._queries], [0, self._keys]

        def keys_of(first: int, end: int) -> slice:
            low, high = bisect.bisect_right(q_starts, first) - 1, bisect.bisect_left(q_starts, end)
            return slice(kv_starts[low], kv_starts[min(max(high, low), len(kv_starts) - 1)])

        first = 0
        while True:
            end = min(first + self._rows_per_chunk(1, True), self._queries)
            columns = keys_of(first, end)
            end = min(first + self._rows_per_chunk(columns.stop - columns.start, True), end)
            yield Chunk(slice(first, end), keys_of(first, end))
            if (first := end) >= self._queries:
                return
