"""Attention in chunked PyTorch operations, for any device, dtype and option.

A chunk is some queries of some heads, with the keys that they might see, so memory is linear in
length. Autograd and functorch can pass through both directions: that is where tangents and second
derivatives come from. So only plain tensors' values are read, and results are made from their first
part, which has every transform that later parts have.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from .._problem import (
    ENTRY_LISTS,
    Gradients,
    Operands,
    Options,
    Results,
    Upstream,
    empty_like,
    empty_results,
    meta_like,
    slots,
    unpack,
)
from .chunks import Chunk, keys_per_chunk
from .entries import EntryScores
from .scores import Scores, Softmax, update


def _zeros_as(part: Tensor, layout: Tensor) -> Tensor:
    return part.new_empty_strided(layout.shape, layout.stride(), dtype=layout.dtype).zero_()


class _Sum:
    """A result laid out as `layout`, to which chunks add their parts."""

    def __init__(self, layout: Tensor) -> None:
        self._layout = layout
        self._total: Tensor | None = None

    def _add(self, part: Tensor, find: Callable[[Tensor], Tensor]) -> None:
        if self._total is None:
            self._total = _zeros_as(part, self._layout)
        window = find(self._total)
        window.add_(part.sum_to_size(window.shape).to(window.dtype))

    def add(self, part: Tensor, chunk: Chunk, missing: int = 0) -> None:
        """To a result that broadcasts to the scores, but for their last `missing` dimensions."""
        self._add(part, lambda total: chunk.window(total.view(*total.shape, *[1] * missing)))

    def add_rows(self, place: Sequence[slice], heads_first: Tensor, index: Any) -> None:
        own: Any = ..., *place
        self._add(heads_first, lambda total: total[own].transpose(-2, -3)[index])

    def total(self, dtype: torch.dtype) -> Tensor:
        assert self._total is not None
        return self._total.to(dtype)


def _scores(operands: Operands, options: Options) -> Scores:
    return (EntryScores if options.mask_kind == ENTRY_LISTS else Scores)(operands, options)


def _weighted_values(scores: Scores, chunk: Chunk, has_sinks: bool) -> tuple[Softmax, Tensor]:
    softmax = scores.softmax(chunk, scores.of_products(chunk), has_sinks)
    values = scores.weigh(chunk, scores.drop(chunk, softmax.weights), scores.v)
    return softmax._replace(weights=values.new_empty(0)), values  # The next chunk gets the memory.


def forward(operands: Operands, options: Options) -> Results:
    with _torch.without_autocast():
        operands = unpack(operands, options)
        scores = _scores(operands, options)
        layouts = empty_results(operands._replace(q=meta_like(operands.q)))
        out, lse, residual = _Sum(layouts.out), _Sum(layouts.lse), _Sum(layouts.lse)
        has_residual = layouts.lse_residual is not None
        for chunk, *further in scores.chunks(keys_per_chunk(operands.q.device)):
            softmax, values = _weighted_values(scores, chunk, has_sinks=True)
            for part in further:
                other, more = _weighted_values(scores, part, has_sinks=False)
                softmax, own, theirs = softmax.joined(other)
                values = values * own + more * theirs
            values = (values * (scores.gain / softmax.total)).masked_fill(softmax.is_empty, 0)
            out.add_rows((), values, chunk.queries)
            lse.add(softmax.lse(), chunk, 1)
            if has_residual:
                residual.add(softmax.lse_residual(), chunk, 1)
        return Results(
            out.total(operands.q.dtype),
            lse.total(scores.dtype),
            residual.total(scores.dtype) if has_residual else None,
        )


def backward(
    upstream: Upstream, operands: Operands, options: Options, wanted: Sequence[bool]
) -> Gradients:
    """Recomputes the softmax: a large bias would round a saved log-sum-exp too coarsely."""
    with _torch.without_autocast():
        scores = _scores(unpack(operands, options), options)
        tensors = {
            name: tensor
            for name, tensor, is_wanted in zip(Operands._fields, operands, wanted, strict=False)
            if is_wanted and tensor is not None
        }
        sums = {name: _Sum(empty_like(meta_like(t, scores.dtype))) for name, t in tensors.items()}
        targets: dict[str, Callable[..., None]] = {name: total.add for name, total in sums.items()}
        for name, (holder, place) in zip("qkv", slots(operands, options), strict=True):
            if total := sums.get("qkv"[holder]):
                targets[name] = partial(total.add_rows, place)
        for (chunk,) in scores.chunks():
            _add_gradients(scores, chunk, upstream, targets)
        gradients = {name: sums[name].total(tensor.dtype) for name, tensor in tensors.items()}
        return tuple(gradients.get(name) for name in Operands._fields[: len(wanted)])


def _add_gradients(
    scores: Scores, chunk: Chunk, upstream: Upstream, add: dict[str, Callable[..., None]]
) -> None:
    options = scores.options
    capped = scores.of_products(chunk)
    slope = 1 - (capped / options.softcap).square() if options.softcap else None
    softmax = scores.softmax(chunk, capped)
    if options.is_key_shard:
        softmax = softmax.within(upstream.lse, upstream.lse_residual, chunk)
    probabilities = update(softmax.weights, "div", scores.spread(softmax.total))
    grad_out = scores.rows_of(chunk, upstream.grad_out)
    grad_out = grad_out.masked_fill(softmax.is_empty, 0) * scores.gain
    if "v" in add:
        grad_v = scores.gather(scores.drop(chunk, probabilities), grad_out)
        add["v"](grad_v, chunk.keys)

    grad_probabilities = scores.drop(chunk, scores.pair(chunk, grad_out, scores.v))
    weighted = update(grad_probabilities, "mul", probabilities)
    if options.is_key_shard:
        out = scores.rows_of(chunk, upstream.out)
        delta = (grad_out * out).sum(-1, keepdim=True) / scores.gain
    else:
        delta = scores.row_sum(weighted)
    if upstream.grad_lse is not None:
        delta = delta - chunk.window(upstream.grad_lse[..., None]).masked_fill(softmax.is_empty, 0)
    grad_scores = update(weighted, "addcmul", probabilities, scores.spread(-delta))

    if "sinks" in add:
        add["sinks"](-(softmax.sink_weight / softmax.total * delta), chunk, 2)
    if "alibi_slopes" in add:
        by_row = -scores.row_sum(grad_scores * scores.distance(chunk).abs())
        slopes, items = scores.operands.alibi_slopes, scores.slope_items(chunk)
        if slopes is not None and items is not None:
            by_item = by_row.new_zeros(len(slopes), len(by_row), 1)
            by_row = by_item.index_add(0, items, by_row.transpose(0, 1))[..., None]
        add["alibi_slopes"](by_row, chunk, 2)
    if "bias" in add and (bias := scores.operands.bias) is not None:
        add["bias"](chunk.sum_to(grad_scores, bias.shape), chunk)
    if slope is not None:
        grad_scores = grad_scores * slope
    if "q" in add:
        grad_q = scores.weigh(chunk, grad_scores, scores.k) * options.scale
        grad_q = grad_q.masked_fill(softmax.is_empty, 0)
        add["q"](grad_q, chunk.queries)
    if "k" in add:
        grad_k = scores.gather(grad_scores, scores.scaled_queries(chunk))
        add["k"](grad_k, chunk.keys)
