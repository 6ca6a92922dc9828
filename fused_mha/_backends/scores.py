"""The scores and softmax of one chunk of queries, for the PyTorch path.

Tensors here are `[*B, heads, rows, columns]`, in float32 unless the inputs are float64.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _torch
from .._problem import OPEN, Operands, Options, accumulator_dtype
from .dropout import Dropout

# Scores per chunk: a CPU wants them in its cache, and other devices want few launches.
_CPU_CHUNK_SCORES = 2**21
_DEVICE_CHUNK_SCORES = 2**26
# With fewer rows, each product would be bound by reading the keys.
_MIN_CHUNK_ROWS = 64


def exact_product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`, at float32's accuracy even where the program allows TF32."""
    if a.dtype == torch.float32 and _torch.rounds_float32_products(a.device):
        return (a.double() @ b.double()).float()
    return a @ b


class Chunk(NamedTuple):
    rows: slice
    columns: slice

    def within(self, tensor: Any) -> tuple[slice, slice]:
        """The chunk's index into the last two dimensions of a tensor that may broadcast them."""
        rows, columns = tensor.shape[-2:]
        whole = slice(None)
        return whole if rows == 1 else self.rows, whole if columns == 1 else self.columns

    def of(self, tensor: Tensor) -> Tensor:
        return tensor[(..., *self.within(tensor))]


class Softmax(NamedTuple):
    """Probabilities are `weights / total`. All but `weights` have one column."""

    weights: Tensor
    sink_weight: Tensor
    total: Tensor
    peak: Tensor
    is_empty: Tensor  # Neither a key nor a sink has any weight.

    def lse(self) -> Tensor:
        return (self.peak + self.total.log()).masked_fill(self.is_empty, -math.inf)


class Scores:
    def __init__(self, operands: Operands, options: Options) -> None:
        q, k, v = operands.q, operands.k, operands.v
        self.operands, self.options = operands, options
        self.dtype, self._device = accumulator_dtype(q), q.device
        *self._batch, self._queries, self._heads, _ = q.shape
        self._keys, self._kv_heads = k.shape[-3:-1]
        self._q_lengths = self._per_item(operands.q_lengths)
        self._kv_lengths = self._per_item(operands.kv_lengths)
        self._shift, self._least_shift, self._most_shift = self._shifts()

        self.k, self.v = self.heads_first(k), self.heads_first(v)
        if self._kv_lengths is not None:
            is_padding = self._positions(slice(0, self._keys))[:, None] >= self._kv_lengths
            self.k, self.v = self.k.masked_fill(is_padding, 0), self.v.masked_fill(is_padding, 0)

        self._dropout, self.gain = None, 1.0
        if operands.seed is not None:
            shape = (*self._batch, self._heads, self._queries, self._keys)
            self._dropout = Dropout(operands.seed, options.dropout_p, shape)
            self.gain = self._dropout.gain

    def _per_item(self, lengths: Tensor | None) -> Tensor | None:
        if lengths is None:
            return None
        return lengths.to(self._device, torch.int64, non_blocking=True)[..., None, None, None]

    def _shifts(self) -> tuple[Tensor | int, int, int]:
        """The shift, and bounds on it that are known without reading the lengths."""
        queries, keys = self._queries, self._keys
        if self.options.top_left:
            return 0, 0, 0
        if self._kv_lengths is None:
            if self._q_lengths is None:
                return keys - queries, keys - queries, keys - queries
            return keys - self._q_lengths, keys - queries, keys
        if self._q_lengths is None:
            return (self._kv_lengths - queries).clamp(min=0), 0, max(keys - queries, 0)
        return self._kv_lengths - self._q_lengths, -queries, keys

    def _positions(self, span: slice) -> Tensor:
        return torch.arange(span.start, span.stop, device=self._device)

    def chunks(self) -> Iterator[Chunk]:
        """At least one, so that empty results are made like any other."""
        left, right = self.options.window_left, self.options.window_right
        budget = _CPU_CHUNK_SCORES if self._device.type == "cpu" else _DEVICE_CHUNK_SCORES
        all_heads = max(math.prod(self._batch) * self._heads, 1)
        step = budget // (all_heads * max(self._keys, 1))
        if (left, right) != (OPEN, OPEN):
            # A chunk computes a square of hidden scores at each edge.
            step = min(step, math.isqrt(budget // all_heads) // 4)
        step = max(step, _MIN_CHUNK_ROWS)
        for first in range(0, max(self._queries, 1), step):
            end = min(first + step, self._queries)
            low = 0 if left == OPEN else first + self._least_shift - left
            high = self._keys if right == OPEN else end + self._most_shift + right
            low, high = (min(max(column, 0), self._keys) for column in (low, high))
            yield Chunk(slice(first, end), slice(low, high))

    def heads_first(self, tensor: Tensor) -> Tensor:
        return tensor.transpose(-2, -3).contiguous().to(self.dtype)

    def _by_group(self, tensor: Tensor) -> Tensor:
        """Stacks the rows of the query heads that share a key head."""
        rows = tensor.shape[-2] * self._heads // max(self._kv_heads, 1)
        return tensor.reshape(*self._batch, self._kv_heads, rows, tensor.shape[-1])

    def weigh(self, per_head: Tensor, per_kv_head: Tensor) -> Tensor:
        """Each query head's matrix times its key head's."""
        product = exact_product(self._by_group(per_head), per_kv_head)
        return product.reshape(*per_head.shape[:-1], per_kv_head.shape[-1])

    def gather(self, weights: Tensor, rows: Tensor) -> Tensor:
        """`weights^T . rows`, summed over the query heads of each key head."""
        return exact_product(self._by_group(weights).mT, self._by_group(rows))

    def _padding_rows(self, chunk: Chunk) -> Tensor | None:
        if self._q_lengths is None:
            return None
        return self._positions(chunk.rows)[:, None] >= self._q_lengths

    def scaled_queries(self, chunk: Chunk) -> Tensor:
        queries = self.heads_first(self.operands.q[..., chunk.rows, :, :]) * self.options.scale
        is_padding = self._padding_rows(chunk)
        return queries if is_padding is None else queries.masked_fill(is_padding, 0)

    def of_products(self, chunk: Chunk) -> Tensor:
        """The scores after scale and softcap."""
        scores = self.weigh(self.scaled_queries(chunk), self.k[..., chunk.columns, :].mT)
        softcap = self.options.softcap
        return softcap * torch.tanh(scores / softcap) if softcap else scores

    def distance(self, chunk: Chunk) -> Tensor:
        """How far each key lies after the one that its query lines up with."""
        return self._positions(chunk.columns) - (self._positions(chunk.rows)[:, None] + self._shift)

    def _hidden(self, chunk: Chunk) -> Iterator[Tensor]:
        operands, options = self.operands, self.options
        if options.window_left != OPEN:
            yield self.distance(chunk) < -options.window_left
        if options.window_right != OPEN:
            yield self.distance(chunk) > options.window_right
        if operands.mask is not None:
            yield chunk.of(operands.mask) == 0
        if operands.q_segment_ids is not None and operands.kv_segment_ids is not None:
            ids = operands.q_segment_ids[..., None, chunk.rows, None]
            yield ids != operands.kv_segment_ids[..., None, None, chunk.columns]
        if self._kv_lengths is not None:
            yield self._positions(chunk.columns) >= self._kv_lengths
        if (is_padding := self._padding_rows(chunk)) is not None:
            yield is_padding

    def softmax(self, chunk: Chunk, scores: Tensor) -> Softmax:
        """Takes the scores from `of_products`."""
        bias, slopes, sinks = self.operands.bias, self.operands.alibi_slopes, self.operands.sinks
        if bias is not None:
            scores = scores + chunk.of(bias)
        if slopes is not None:
            scores = scores - slopes.to(self.dtype)[..., None, None] * self.distance(chunk).abs()
        if hidden := list(self._hidden(chunk)):
            scores = scores.masked_fill(functools.reduce(torch.logical_or, hidden), -math.inf)

        sink = torch.full((), -math.inf, dtype=self.dtype, device=self._device)
        if sinks is not None:
            sink = sinks.to(self.dtype)[..., None, None]
            if (is_padding := self._padding_rows(chunk)) is not None:
                sink = sink.masked_fill(is_padding, -math.inf)
        peak = sink.detach().expand(*scores.shape[:-1], 1)
        if scores.shape[-1] > 0:
            peak = torch.maximum(peak, scores.detach().amax(-1, keepdim=True))
        is_empty = peak == -math.inf
        peak = peak.masked_fill(is_empty, 0)
        weights, sink_weight = (scores - peak).exp_(), (sink - peak).exp()
        total = (weights.sum(-1, keepdim=True) + sink_weight).masked_fill(is_empty, 1)
        return Softmax(weights, sink_weight, total, peak, is_empty)

    def drop(self, chunk: Chunk, tensor: Tensor) -> Tensor:
        """Zeroes the dropped entries. The caller applies `gain`, to something smaller."""
        if self._dropout is None:
            return tensor
        return tensor.masked_fill(self._dropout.dropped(*chunk), 0)
