"""Lets a backend take q, k, v and the output as `[..., H, S, D]`.

Views that autograd has to follow would cost a small call a third of its host time.
"""

from collections.abc import Callable, Sequence
from typing import Any

from .._problem import Gradients, Operands, Upstream


def turned(tensors: Sequence[Any], count: int) -> tuple[Any, ...]:
    """With heads and rows swapped in the first so many."""
    return *(t if t is None else t.transpose(-2, -3) for t in tensors[:count]), *tensors[count:]


def forward(run: Callable[..., Any], operands: Operands, *others: Any) -> Sequence[Any]:
    out, *rest = run(Operands._make(turned(operands, 3)), *others)
    return out.transpose(-2, -3).detach(), *rest  # Or autograd would forbid writing to the view.


def backward(
    run: Callable[..., Gradients], upstream: Upstream, operands: Operands, *others: Any
) -> Gradients:
    grad_out, out = turned((upstream.grad_out, upstream.out), 2)
    upstream = upstream._replace(grad_out=grad_out, out=out)
    return turned(run(upstream, Operands._make(turned(operands, 3)), *others), 3)
