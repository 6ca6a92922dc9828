"""From the arguments of a public attention operator to its output and log-sum-exp."""

import importlib
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from operator import is_, itemgetter
from typing import Any

import torch
from torch import Tensor

from .. import _backends, _torch
from .._arguments import is_sparse
from .._backends import dropout, heads_first
from .._backends.replay import Replayer
from .._problem import Operands, Options
from . import autograd, opaque

Describe = Callable[..., tuple[Operands, Options]]


def run(
    is_plain: bool, operands: Operands, options: Options, backend: Any = None, shard: int = 0
) -> tuple[Tensor, Tensor]:
    """Each `shard` of the items or heads gets its own dropout, even from equal generators."""
    if not is_plain and any(map(_torch.is_dtensor, operands)):
        dtensor = importlib.import_module("fused_mha._ops.dtensor")
        return dtensor.run_locally(partial(run, False), operands, options)
    # Drawn inside the opaque operator, compile would merge two calls with equal arguments.
    if options.dropout_p > 0:
        seed = dropout.draw_seed(operands.q.device)
        operands = operands._replace(seed=seed + shard if shard else seed)
    if is_plain:
        if backend is None and operands.q.is_cuda and not options.ring:
            memory = _memory_of(options, *_layouts(operands))
            backend = memory.replayer = memory.replayer or Replayer()
        out, lse, _ = autograd.eager_forward(backend or _backends, operands, options)
    else:
        out, lse, _ = opaque.forward(operands, options)
    return out, lse


class _Memory:
    """Of calls with one signature."""

    replayer: Replayer | None = None
    # If the arguments passed all checks, and became the operands as they were.
    known: tuple[Callable[[Sequence[Any]], Sequence[Any]], Options] | None = None


@lru_cache(maxsize=1024)
def _memory_of(*signature: Any) -> _Memory:
    return _Memory()


def _layouts(values: Sequence[Any]) -> list[Any]:
    return [
        (v.shape, v.stride(), v.dtype, v.device) if v is not None and isinstance(v, Tensor) else v
        for v in values
    ]


def composite(
    describe: Describe, *fields: str, is_heads_first: bool = False
) -> Callable[..., tuple[Tensor, Tensor]]:
    """Implements an operator whose positional arguments become these `fields` of `Operands`.

    With `is_heads_first`, q, k, v and the output are `[..., H, S, D]`.
    """

    def turned(tensors: Sequence[Any], count: int) -> Any:
        return heads_first.turned(tensors, count) if is_heads_first else tensors

    def attend(is_plain: bool, *arguments: Any, **keywords: Any) -> tuple[Tensor, Tensor]:
        if not (is_plain and arguments[0].is_cuda) or (
            "mask" in keywords and is_sparse(keywords["mask"])
        ):
            return turned(run(is_plain, *describe(*turned(arguments, 3), **keywords)), 1)
        values = (*arguments, *keywords.values(), None)
        autocast = torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda")
        memory = _memory_of(attend, autocast, *keywords, *_layouts(values))
        if not memory.known:
            given = turned(values, 3)
            operands, options = describe(*given[: len(arguments)], **keywords)
            names = [*fields, *keywords]
            pick: Any = itemgetter(
                *(names.index(f) if f in names else -1 for f in Operands._fields)
            )
            if not all(map(is_, pick(given), operands)):
                return turned(run(True, operands, options), 1)
            memory.replayer = Replayer(is_heads_first)
            memory.known = pick, options
        pick, options = memory.known
        return run(True, Operands._make(pick(values)), options, memory.replayer)

    return attend
