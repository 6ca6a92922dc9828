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
from .._backends import dropout
from .._backends.replay import Replayer
from .._problem import Operands, Options
from . import autograd, opaque

Describe = Callable[..., tuple[Operands, Options]]


def run(
    is_plain: bool, operands: Operands, options: Options, backend: Any = _backends, shard: int = 0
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
        out, lse, _ = autograd.eager_forward(backend, operands, options)
    else:
        out, lse, _ = opaque.forward(operands, options)
    return out, lse


class _Memory:
    """Of a call whose arguments passed all checks and became its operands as they were."""

    known: tuple[Callable[[Sequence[Any]], Sequence[Any]], Options, Replayer] | None = None


@lru_cache(maxsize=1024)
def _memory_of(*signature: Any) -> _Memory:
    return _Memory()


def composite(describe: Describe, *fields: str) -> Callable[..., tuple[Tensor, Tensor]]:
    """Implements an operator whose positional arguments become these `fields` of `Operands`."""

    def attend(is_plain: bool, *arguments: Any, **keywords: Any) -> tuple[Tensor, Tensor]:
        if not (is_plain and arguments[0].is_cuda) or (
            "mask" in keywords and is_sparse(keywords["mask"])
        ):
            return run(is_plain, *describe(*arguments, **keywords))
        values = (*arguments, *keywords.values(), None)
        memory = _memory_of(
            describe,
            torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
            *keywords,
            *[
                (v.shape, v.stride(), v.dtype, v.device) if isinstance(v, Tensor) else v
                for v in values
            ],
        )
        if not memory.known:
            operands, options = describe(*arguments, **keywords)
            names = [*fields, *keywords]
            pick: Any = itemgetter(
                *(names.index(f) if f in names else -1 for f in Operands._fields)
            )
            if not all(map(is_, pick(values), operands)):
                return run(True, operands, options)
            memory.known = pick, options, Replayer()
        pick, options, replayer = memory.known
        return run(True, Operands._make(pick(values)), options, replayer)

    return attend
