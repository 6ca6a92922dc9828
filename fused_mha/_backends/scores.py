"""The scores and softmax of one chunk of queries, for the PyTorch path.

Tensors here are `[*B, heads, rows, columns]`, in float32 unless the inputs are float64.
"""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _tile_map, _torch
from .._problem import ENTRY_LISTS, OPEN, Operands, Options, accumulator_dtype
from .chunks import ANY_COUNT, Chunk, boxes, chunk_elements
from .dropout import Dropout
from .merge import rounded_away
from .positions import Positions


def exact_product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`, at float32's accuracy even where the program allows TF32."""
    if a.dtype == torch.float32 and _torch.rounds_float32_products(a.device):
        return (a.double() @ b.double()).float()
    return a @ b


def update(tensor: Tensor, method: str, *others: Tensor) -> Tensor:
    """May use up `tensor`. On a CPU, fresh memory costs more than the arithmetic."""
    is_free = not (_torch.is_transformed() or any(t.requires_grad for t in (tensor, *others)))
    return getattr(tensor, method + "_" if is_free else method)(*others)


def _span(flags: Tensor) -> slice:
    """From the first column in which any is set to the last."""
    if flags.numel() == 0:
        return slice(0, 0)
    columns = flags.view(torch.uint8).flatten(0, -2).amax(0).nonzero()
    return slice(int(columns[0]), int(columns[-1]) + 1) if len(columns) else slice(0, 0)


class Softmax(NamedTuple):
    """Probabilities are `weights / total`. All but `weights` have one column."""

    weights: Tensor
    sink_weight: Tensor
    total: Tensor
    peak: Tensor
    is_empty: Tensor  # Neither a key nor a sink has any weight.

    def lse(self) -> Tensor:
        return (self.peak + self.total.log()).masked_fill(self.is_empty, -math.inf)

    def lse_residual(self) -> Tensor:
        peak, log_total = self.peak.detach(), self.total.detach().log()
        return rounded_away(peak, log_total)

    def joined(self, other: "Softmax") -> tuple["Softmax", Tensor, Tensor]:
        """The totals over the keys of both, and the factors of each one's weights in them."""
        own, theirs = (each.peak.masked_fill(each.is_empty, -math.inf) for each in (self, other))
        is_empty = self.is_empty & other.is_empty
        peak = torch.maximum(own, theirs).masked_fill(is_empty, 0)
        own, theirs = (own - peak).exp(), (theirs - peak).exp()
        total = (self.total * own + other.total * theirs).masked_fill(is_empty, 1)
        return self._replace(total=total, peak=peak, is_empty=is_empty), own, theirs

    def within(self, lse: Tensor, residual: Tensor | None, chunk: Chunk) -> "Softmax":
        """As a part of the softmax over more keys."""
        lead = chunk.window(lse[..., None]) - self.peak
        if residual is not None:
            lead = lead + chunk.window(residual[..., None])
        return self._replace(total=lead.exp().masked_fill(self.is_empty, 1))


class Scores:
    def __init__(self, operands: Operands, options: Options) -> None:
        q, k, v = operands.q, operands.k, operands.v
        self.operands, self.options = operands, options
        self.dtype, self._device = accumulator_dtype(q), q.device
        *self._batch, _, self._heads, _ = q.shape
        self._kv_heads = k.shape[-2]
        self._group = self._heads // max(self._kv_heads, 1)
        self.positions = Positions(operands, options)

        self.k, self.v = (t.transpose(-2, -3).contiguous().to(self.dtype) for t in (k, v))
        if (is_padding := self.positions.is_padding_key) is not None:
            self.k, self.v = (t.masked_fill(is_padding.mT, 0) for t in (self.k, self.v))

        self._dropout, self.gain = None, 1.0
        if (seed := operands.seed) is not None:
            seed = seed.reshape(*seed.shape[:-1], *[1] * (q.dim() - seed.dim() + 1), 2)
            self._dropout = Dropout(seed, options.dropout_p, self._heads)
            self.gain = self._dropout.gain

    def rows_of(self, chunk: Chunk, tensor: Tensor) -> Tensor:
        """Takes `[*B, Sq, H, D]`."""
        return tensor.transpose(-2, -3)[chunk.queries].contiguous().to(self.dtype)

    def _by_group(self, tensor: Tensor) -> Tensor:
        """Stacks the rows of the query heads that share a key head."""
        *items, heads, rows, columns = tensor.shape
        kv_heads = heads // self._group if self._group else self._kv_heads
        return tensor.reshape(*items, kv_heads, rows * self._group, columns)

    def _multiply(self, per_head: Tensor, per_kv_head: Tensor) -> Tensor:
        """Each query head's matrix times its key head's."""
        product = exact_product(self._by_group(per_head), per_kv_head)
        return product.reshape(*per_head.shape[:-1], per_kv_head.shape[-1])

    # These seven are all that knows that a chunk's scores form a matrix.

    def chunks(self, most_keys: int = ANY_COUNT) -> Iterator[list[Chunk]]:
        """Of as many heads and items as fit. Those in one list differ only in their keys."""
        group, queries = self._group, self.operands.q.shape[-3]
        for band in self.positions.chunks():
            first, end = band.columns.start, band.columns.stop
            starts = range(first, max(end, first + 1), most_keys)
            size = len(range(queries)[band.rows]) * min(end - first, most_keys) * group
            most = chunk_elements(self._device) // size if size > 0 else ANY_COUNT
            for items in boxes(self._batch, most // max(self._kv_heads, 1)):
                # The heads of an item share the making of its mask.
                parts = [
                    self._narrowed(Chunk(band.rows, slice(key, min(key + most_keys, end)), items))
                    for key in starts
                ]
                parts = [p for p in parts if p.columns.stop > p.columns.start] or parts[:1]
                for (kv_heads,) in boxes([self._kv_heads], most):
                    yield [part.for_heads(kv_heads, group) for part in parts]

    def pair(self, chunk: Chunk, rows: Tensor, keys: Tensor) -> Tensor:
        """`rows . keys^T`, of the chunk's rows and all keys."""
        return self._multiply(rows, keys[chunk.keys].mT)

    def weigh(self, chunk: Chunk, weights: Tensor, keys: Tensor) -> Tensor:
        """`weights . keys`"""
        return self._multiply(weights, keys[chunk.keys])

    def gather(self, weights: Tensor, rows: Tensor) -> Tensor:
        """`weights^T . rows`, summed over the query heads of each key head."""
        if self._group > 1 and self.operands.q.dtype == torch.float32:
            # One long sum would round more than the inputs do.
            return exact_product(weights.mT, rows).unflatten(-3, (-1, self._group)).sum(-3)
        return exact_product(self._by_group(weights).mT, self._by_group(rows))

    def row_sum(self, values: Tensor) -> Tensor:
        return values.sum(-1, keepdim=True)

    def row_max(self, values: Tensor) -> Tensor:
        if values.shape[-1] == 0:
            return values.new_full((*values.shape[:-1], 1), -math.inf)
        return values.amax(-1, keepdim=True)

    def spread(self, per_row: Tensor) -> Tensor:
        return per_row

    def _padding_rows(self, chunk: Chunk) -> Tensor | None:
        is_padding = self.positions.is_padding_query
        return None if is_padding is None else chunk.window(is_padding)

    def scaled_queries(self, chunk: Chunk) -> Tensor:
        queries = self.rows_of(chunk, self.operands.q) * self.options.scale
        is_padding = self._padding_rows(chunk)
        return queries if is_padding is None else queries.masked_fill(is_padding, 0)

    def of_products(self, chunk: Chunk) -> Tensor:
        """The scores after scale and softcap."""
        scores = self.pair(chunk, self.scaled_queries(chunk), self.k)
        softcap = self.options.softcap
        return softcap * torch.tanh(scores / softcap) if softcap else scores

    def distance(self, chunk: Chunk) -> Tensor:
        """How far each key lies after the one that its query lines up with."""
        return chunk.of(self.positions.key) - chunk.of(self.positions.diagonal)

    def slope_items(self, chunk: Chunk) -> Tensor | None:
        """The index of each row's slopes, if items are packed."""
        slopes = self.operands.alibi_slopes
        if self.operands.q_offsets is None or slopes is None:
            return None
        return self.positions.item[chunk.rows, 0].clamp(max=len(slopes) - 1)

    def _hidden(self, chunk: Chunk) -> Iterator[Tensor]:
        operands, options, positions = self.operands, self.options, self.positions
        least, most = positions.distance_bounds(chunk)
        if options.window_left != OPEN and least < -options.window_left:
            yield self.distance(chunk) < -options.window_left
        if options.window_right != OPEN and most > options.window_right:
            yield self.distance(chunk) > options.window_right
        if operands.mask is not None:
            yield chunk.of(operands.mask) == 0
        if operands.q_segment_ids is not None and operands.kv_segment_ids is not None:
            ids = chunk.of(operands.q_segment_ids[..., None, :, None])
            yield ids != chunk.of(operands.kv_segment_ids[..., None, None, :])
        table, details = operands.mask_table, operands.mask_details
        if table is not None and details is not None and options.mask_kind != ENTRY_LISTS:
            rows, columns = positions.query[chunk.rows, 0], positions.key[0, chunk.columns]
            yield ~_tile_map.visible(chunk.of_heads(table), details, rows, columns)
        if positions.key_item is not None:
            yield chunk.of(positions.item) != chunk.of(positions.key_item)
        if positions.is_padding_key is not None:
            yield chunk.of(positions.is_padding_key)
        if positions.is_padding_query is not None:
            yield chunk.of(positions.is_padding_query)

    def _is_hidden(self, chunk: Chunk) -> Tensor | None:
        hidden = list(self._hidden(chunk))
        return functools.reduce(torch.logical_or, hidden) if hidden else None

    def _narrowed(self, chunk: Chunk) -> Chunk:
        """Without the columns at each end that none of its rows sees, where that needs no wait."""
        hidden = self._is_hidden(chunk)
        if hidden is not None and hidden.is_cpu and _torch.has_values(hidden) and hidden.numel():
            first, end = chunk.columns.start, chunk.columns.stop
            hidden = hidden.expand(*hidden.shape[:-1], max(end - first, 0))
            seen = _span(~hidden)
            chunk.columns = slice(first + seen.start, first + seen.stop)
            chunk.hiding = _span(hidden := hidden[..., seen])
            hidden = hidden[..., chunk.hiding]
        chunk.hidden = hidden
        return chunk

    def softmax(self, chunk: Chunk, scores: Tensor, has_sinks: bool = True) -> Softmax:
        """Takes the scores from `of_products`, and uses them up."""
        bias, slopes, sinks = self.operands.bias, self.operands.alibi_slopes, self.operands.sinks
        if bias is not None:
            scores = scores + chunk.of(bias)
        if slopes is not None:
            items = self.slope_items(chunk)
            if items is None:
                slopes = chunk.of(slopes[..., None, None])
            else:
                slopes = slopes[items, chunk.heads].mT[..., None]
            scores = scores - slopes.to(self.dtype) * self.distance(chunk).abs()
        if chunk.hiding is not None:
            scores[..., chunk.hiding].masked_fill_(chunk.hidden, -math.inf)
        elif chunk.hidden is not None:
            scores = scores.masked_fill(chunk.hidden, -math.inf)

        sink = torch.full((), -math.inf, dtype=self.dtype, device=self._device)
        if sinks is not None and has_sinks:
            sink = chunk.window(sinks[..., None, None]).to(self.dtype)
            if (is_padding := self._padding_rows(chunk)) is not None:
                sink = sink.masked_fill(is_padding, -math.inf)
        peak = torch.maximum(sink.detach(), self.row_max(scores.detach()))
        is_empty = peak == -math.inf
        peak = peak.masked_fill(is_empty, 0)
        # A CPU's `exp` is several times slower than `exp2`, and thirty times for minus infinity.
        weights = update(scores, "sub", self.spread(peak)).mul_(math.log2(math.e)).exp2_()
        sink_weight = (sink - peak).exp()
        total = (self.row_sum(weights) + sink_weight).masked_fill(is_empty, 1)
        return Softmax(weights, sink_weight, total, peak, is_empty)

    def drop(self, chunk: Chunk, tensor: Tensor) -> Tensor:
        """Zeroes the dropped entries. The caller applies `gain`, to something smaller."""
        if self._dropout is None:
            return tensor
        positions, options = self.positions, self.options
        query, key = positions.query + options.query_position, positions.key + options.key_position
        indices = positions.item, query, key
        return tensor.masked_fill(self._dropout.dropped(chunk.of, *indices), 0)
