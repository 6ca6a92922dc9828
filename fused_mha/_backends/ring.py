"""Ring attention: shards of K and V pass from rank to rank, while each attends to the one before.

A block is a piece of this rank's queries with a piece of some rank's keys, and goes to the other
backends as a problem of its own. In backward, float32 sums of dK and dV follow their shard round
the ring, and so come home one step after it has met the last rank.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _torch
from .._arguments import refuse_values
from .._problem import (
    OPEN,
    Gradients,
    Operands,
    Options,
    Results,
    Upstream,
    accumulator_dtype,
    empty_like,
    empty_results,
)
from . import merge
from .chunks import Chunk

Visit = tuple[int, Tensor, Tensor]
"""A rank, and its shards of K and V."""


def require_equal_shards(group: Any, *shards: Tensor) -> None:
    """Or the transfers that follow would hang, or mix rows up."""
    own = torch.cat([t.new_full((1,), t.numel(), dtype=torch.int64) for t in shards])
    largest = torch.cat([own, -own])
    dist.all_reduce(largest, dist.ReduceOp.MAX, group)
    most, least = largest.chunk(2)
    refuse_values("all ranks' shards must have one number of elements", own, most != -least)


def _pass_on(group: Any, tensors: Sequence[Tensor]) -> Callable[[], Sequence[Tensor]]:
    """Starts sending to the next rank. Returns a function that awaits those of the rank before."""
    if group.size() == 1:
        return lambda: tensors
    later, earlier = (
        dist.get_global_rank(group, (group.rank() + step) % group.size()) for step in (1, -1)
    )
    received = [t.new_empty(t.shape) for t in tensors]
    transfers = [dist.P2POp(dist.isend, t.contiguous(), later, group) for t in tensors]
    transfers += [dist.P2POp(dist.irecv, t, earlier, group) for t in received]
    requests = dist.batch_isend_irecv(transfers)

    def wait() -> Sequence[Tensor]:
        for request in requests:
            request.wait()
        transfers.clear()  # Until now, they kept what is sent alive.
        return received

    return wait


def _visits(group: Any, k: Tensor, v: Tensor) -> Iterator[Visit]:
    for step in range(group.size()):
        wait = _pass_on(group, (k, v)) if step + 1 < group.size() else None
        yield (group.rank() - step) % group.size(), k, v
        if wait:
            k, v = wait()


class _Block(NamedTuple):
    piece: int  # Of the queries.
    local: Chunk  # Within the two shards.
    whole: Chunk
    operands: Operands
    options: Options


def _pieces(options: Options, rank: int, length: int) -> list[tuple[slice, slice]]:
    """Where each lies in the shard of `rank`, and in the whole sequence."""
    numbers = (rank, 2 * _torch.group(options.ring).size() - 1 - rank)[: 1 + options.zigzag]
    size = length // len(numbers)
    return [
        (slice(i * size, (i + 1) * size), slice(n * size, (n + 1) * size))
        for i, n in enumerate(numbers)
    ]


def _block_operands(operands: Operands, local: Chunk, whole: Chunk) -> Operands:
    def cut(tensor: Tensor | None, take: Callable[[Tensor], Tensor]) -> Tensor | None:
        return None if tensor is None else take(tensor)

    first, end = whole.columns.start, whole.columns.stop
    return operands._replace(
        q=operands.q[..., local.rows, :, :],
        k=operands.k[..., local.columns, :, :],
        v=operands.v[..., local.columns, :, :],
        bias=cut(operands.bias, whole.of),
        mask=cut(operands.mask, whole.of),
        q_segment_ids=cut(operands.q_segment_ids, lambda ids: ids[..., whole.rows]),
        kv_segment_ids=cut(operands.kv_segment_ids, lambda ids: ids[..., whole.columns]),
        kv_lengths=cut(operands.kv_lengths, lambda lengths: lengths.clamp(first, end) - first),
    )


def _blocks(operands: Operands, options: Options, visit: Visit) -> Iterator[_Block]:
    """Those that the window leaves visible. Each piece's own block has its sinks."""
    rank, (source, k, v) = _torch.group(options.ring).rank(), visit
    left, right = options.window_left, options.window_right
    for i, (rows, all_rows) in enumerate(_pieces(options, rank, operands.q.shape[-3])):
        for j, (columns, all_columns) in enumerate(_pieces(options, source, k.shape[-3])):
            # How far a key of the block may lie after its query.
            least = all_columns.start - all_rows.stop + 1
            most = all_columns.stop - 1 - all_rows.start
            is_own = (source, j) == (rank, i)
            if not is_own and ((left != OPEN and most < -left) or OPEN != right < least):
                continue
            local, whole = Chunk(rows, columns), Chunk(all_rows, all_columns)
            visiting = operands._replace(k=k, v=v, sinks=operands.sinks if is_own else None)
            own_options = options._replace(
                ring="",
                top_left=False,
                window_left=OPEN if least >= -left else left,
                window_right=OPEN if most <= right else right,
                query_position=all_rows.start,
                key_position=all_columns.start,
            )
            yield _Block(i, local, whole, _block_operands(visiting, local, whole), own_options)


def _merged(a: Results, b: Results) -> Results:
    residuals: Any = [a.lse_residual, b.lse_residual]
    has_residual = a.lse_residual is not None
    (of_a, of_b), lse, residual = merge.shares(
        torch.stack([a.lse, b.lse]), torch.stack(residuals) if has_residual else 0
    )
    out = torch.addcmul(a.out * of_a, b.out, of_b)
    return Results(out, lse, residual if has_residual else None)


def attend(
    run: Callable[..., Results], operands: Operands, options: Options, visits: Iterable[Visit]
) -> Results:
    """Derivatives pass through, if they pass through `run` and `visits`."""
    totals: dict[int, Results] = {}
    for visit in visits:
        for block in _blocks(operands, options, visit):
            new = run(block.operands, block.options._replace(is_key_shard=True))
            totals[block.piece] = (
                _merged(totals[block.piece], new) if block.piece in totals else new
            )
    outs, lses, residuals = zip(*(totals[piece] for piece in sorted(totals)), strict=True)
    return Results(
        torch.cat([out.to(operands.q.dtype) for out in outs], -3),
        torch.cat(lses, -1),
        None if residuals[0] is None else torch.cat(residuals, -1),
    )


def forward(run: Callable[..., Results], operands: Operands, options: Options) -> Results:
    group = _torch.group(options.ring)
    require_equal_shards(group, *operands[:3])
    results = attend(run, operands, options, _visits(group, operands.k, operands.v))
    if operands.q.is_contiguous():
        return results._replace(out=results.out.contiguous())
    return results._replace(out=empty_results(operands).out.copy_(results.out))


def _grad_sinks(upstream: Upstream, sinks: Tensor) -> Tensor:
    lse = upstream.lse
    delta = (upstream.grad_out.to(lse.dtype) * upstream.out).sum(-1).mT
    if upstream.grad_lse is not None:
        delta = delta - upstream.grad_lse
    logit = sinks[..., None] - lse - (0 if upstream.lse_residual is None else upstream.lse_residual)
    return -(logit.exp() * delta).masked_fill(lse == -torch.inf, 0).sum(-1).sum_to_size(sinks.shape)


def backward(
    run: Callable[..., Gradients],
    upstream: Upstream,
    operands: Operands,
    options: Options,
    wanted: Sequence[bool],
) -> Gradients:
    group, dtype = _torch.group(options.ring), accumulator_dtype(operands.q)
    inputs: Sequence[Any] = operands[: len(wanted)]
    of_blocks = [True, True, True, *wanted[3:5], False]
    sums: list[Any] = [
        t.new_zeros(t.shape, dtype=dtype) if is_made else None
        for t, is_made in zip(inputs, of_blocks, strict=True)
    ]
    grad_q, grad_k, grad_v, grad_bias, grad_slopes, _ = sums
    by_row: Sequence[Any] = upstream.grad_lse, upstream.lse, upstream.lse_residual
    wait: Any = None
    for visit in _visits(group, operands.k, operands.v):
        of_keys = []
        for _, local, whole, own, own_options in _blocks(operands, options, visit):
            grad_out, out = (t[..., local.rows, :, :] for t in (upstream.grad_out, upstream.out))
            own_rows: list[Any] = [t if t is None else t[..., local.rows] for t in by_row]
            parts: Any = run(
                Upstream(grad_out, own_rows[0], out, *own_rows[1:]),
                own._replace(sinks=None),
                own_options._replace(is_key_shard=True),
                of_blocks,
            )
            grad_q[..., local.rows, :, :].add_(parts[0])
            of_keys.append((local.columns, parts[1], parts[2]))
            if grad_bias is not None:
                whole.of(grad_bias).add_(parts[3])
            if grad_slopes is not None:
                grad_slopes.add_(parts[4])
        if wait:
            grad_k, grad_v = wait()
        for columns, part_of_k, part_of_v in of_keys:
            grad_k[..., columns, :, :].add_(part_of_k)
            grad_v[..., columns, :, :].add_(part_of_v)
        wait = _pass_on(group, (grad_k, grad_v))
    sums[5] = _grad_sinks(upstream, inputs[5]) if wanted[5] else None
    sums[1:3] = wait()
    return tuple(
        empty_like(t).copy_(total) if is_wanted else None
        for t, total, is_wanted in zip(inputs, sums, wanted, strict=True)
    )
