"""Forward and backward in a form that autograd and functorch pass through: the PyTorch path.

A ring first gathers all keys here, since derivatives do not pass through its transfers.
"""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from .._backends import pytorch, ring
from .._problem import Gradients, Operands, Options, Results, Upstream
from .exchange import exchange


def _spread(values: Sequence[Tensor], places: Sequence[bool]) -> Gradients:
    remaining = iter(values)
    return tuple(next(remaining) if is_place else None for is_place in places)


def pull_back(
    function: Callable[..., Any], inputs: Sequence[Any], wanted: Sequence[bool], upstream: Any
) -> Gradients:
    """The gradients of `function(*inputs)`, one for each of `wanted`."""

    def of_wanted(*primals: Tensor) -> Any:
        pairs = zip(_spread(primals, wanted), inputs, strict=False)
        return function(*(old if new is None else new for new, old in pairs))

    with _torch.without_autocast():
        return _spread(torch.func.vjp(of_wanted, *compress(inputs, wanted))[1](upstream), wanted)


def forward(operands: Operands, options: Options) -> Results:
    if not options.ring:
        return pytorch.forward(operands, options)
    size = _torch.group(options.ring).size()
    keys, values = (exchange(t.expand(size, *t.shape), options.ring, True) for t in operands[1:3])
    visits = zip(range(size), keys, values, strict=True)
    return ring.attend(pytorch.forward, operands, options, visits)


def backward(
    upstream: Upstream, operands: Operands, options: Options, wanted: Sequence[bool]
) -> Gradients:
    if not options.ring:
        return pytorch.backward(upstream, operands, options, wanted)
    gradients = upstream[: 1 if upstream.grad_lse is None else 2]

    def results(*inputs: Tensor) -> Any:
        replaced = Operands._make((*inputs, *operands[len(inputs) :]))
        return forward(replaced, options)[: len(gradients)]

    return pull_back(results, operands, wanted, gradients)
