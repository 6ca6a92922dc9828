"""The PyTorch path's scores for a mask of entry lists, of which only the listed ones exist.

A tensor over the scores is `[*B, H, entries]` here, with 1 where the patterns differ: each entry
then belongs to one item or head.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .._problem import Operands, Options
from .chunks import ALL, ANY_COUNT, Chunk, chunk_elements
from .scores import Scores


def _add_up(size: int, parts: Iterable[tuple[Tensor, Tensor]]) -> Tensor:
    """`size` sums, of terms that come with the index of theirs. There must be a part."""
    total = None
    for index, terms in parts:
        if total is None:
            # Terms are added one by one, which a hub's sum would feel in float32.
            dtype = torch.float64 if terms.is_cpu or terms.is_cuda else terms.dtype
            total = terms.new_zeros(size, *terms.shape[1:], dtype=dtype)
        if total.is_cuda:  # Each of the two adds in a fixed order only there.
            total.index_put_((index,), terms.to(dtype), accumulate=True)
        else:
            total.index_add_(0, index, terms.to(dtype))
    assert total is not None
    return total.to(terms.dtype)


def _lists(operands: Operands) -> tuple[Any, Any]:
    return operands.mask_table, operands.mask_details


def entry_shape(operands: Operands) -> list[int]:
    q, (table, indices) = operands.q, _lists(operands)
    sizes = zip((*q.shape[:-3], q.shape[-2]), table.shape, strict=False)
    return [*(size if own == 1 else 1 for size, own in sizes), indices.shape[1]]


class Entries(Chunk):
    """The one chunk of a call."""

    def __init__(self, operands: Operands) -> None:
        super().__init__(ALL, ALL)
        table, indices = _lists(operands)
        self.shape, queries = entry_shape(operands), operands.q.shape[-3]
        self.index = [
            torch.arange(size, device=table.device).view(size, *[1] * (len(self.shape) - 1 - d))
            for d, size in enumerate(self.shape)
        ]
        rows = (
            torch.searchsorted(
                table[..., :queries].flatten().contiguous(), self.index.pop(), right=True
            )
            - 1
        )
        self.index += [rows % queries, indices[0].long()]
        patterns = rows // queries
        for d in reversed(range(table.dim() - 2)):
            if table.shape[d] > 1:
                self.index[d], patterns = patterns % table.shape[d], patterns // table.shape[d]

    def place_in(self, shape: Sequence[int], index: Sequence[Any] = ()) -> Tensor:
        """Of each score, in a contiguous tensor that broadcasts to them."""
        place = self.index[0].new_zeros(())
        for size, along in zip(shape, (index or self.index)[-len(shape) :], strict=True):
            if size != 1:
                place = place * size + along
        return place

    def of(self, tensor: Tensor) -> Tensor:
        first = self.index[0].new_zeros(1)
        index = zip(tensor.shape, self.index[-tensor.dim() :], strict=True)
        return tensor[tuple(first if size == 1 else along for size, along in index)]

    def sum_to(self, values: Tensor, shape: Sequence[int]) -> Tensor:
        places = self.place_in(shape).expand(self.shape).flatten()
        return _add_up(math.prod(shape), [(places, values.flatten())]).view(shape)


class EntryScores(Scores):
    def __init__(self, operands: Operands, options: Options) -> None:
        super().__init__(operands, options)
        entries = self._entries = Entries(operands)
        *batch, queries, heads, _ = operands.q.shape
        keys, kv_heads = operands.k.shape[-3:-1]
        self._query_rows, self._key_rows = (*batch, heads, queries), (*batch, kv_heads, keys)
        *item, head, query, key = entries.index
        kv_head = head // max(heads // max(kv_heads, 1), 1)
        self._query, self._key = (
            entries.place_in(rows, (*item, *index)).expand(entries.shape).flatten()
            for rows, index in ((self._query_rows, (head, query)), (self._key_rows, (kv_head, key)))
        )

    def chunks(self, most_keys: int = ANY_COUNT) -> Iterator[list[Chunk]]:
        self._entries.hidden = self._is_hidden(self._entries)
        yield [self._entries]

    def _parts(self, rows: Tensor) -> Iterator[slice]:
        """So that what is gathered stays small. There is at least one."""
        step = max(chunk_elements(rows.device) // max(rows.shape[-1], 1), 1)
        return (slice(first, first + step) for first in range(0, max(len(self._key), 1), step))

    def pair(self, chunk: Chunk, rows: Tensor, keys: Tensor) -> Tensor:
        rows, keys = rows.flatten(0, -2), keys.flatten(0, -2)
        parts = [
            (rows.index_select(0, self._query[part]) * keys.index_select(0, self._key[part])).sum(1)
            for part in self._parts(rows)
        ]
        return torch.cat(parts).view(self._entries.shape)

    def _add_rows(
        self, weights: Tensor, rows: Tensor, source: Tensor, target: Tensor, shape: Sequence[int]
    ) -> Tensor:
        weights, rows = weights.reshape(-1, 1), rows.flatten(0, -2)
        parts = (
            (target[part], weights[part] * rows.index_select(0, source[part]))
            for part in self._parts(rows)
        )
        return _add_up(math.prod(shape), parts).view(*shape, rows.shape[1])

    def weigh(self, chunk: Chunk, weights: Tensor, keys: Tensor) -> Tensor:
        return self._add_rows(weights, keys, self._key, self._query, self._query_rows)

    def gather(self, weights: Tensor, rows: Tensor) -> Tensor:
        return self._add_rows(weights, rows, self._query, self._key, self._key_rows)

    def row_sum(self, values: Tensor) -> Tensor:
        total = _add_up(math.prod(self._query_rows), [(self._query, values.flatten())])
        return total.view(*self._query_rows, 1)

    def row_max(self, values: Tensor) -> Tensor:
        least = values.new_full((math.prod(self._query_rows),), -math.inf)
        return least.scatter_reduce(0, self._query, values.flatten(), "amax").view(
            *self._query_rows, 1
        )

    def spread(self, per_row: Tensor) -> Tensor:
        return per_row.flatten().index_select(0, self._query).view(self._entries.shape)
