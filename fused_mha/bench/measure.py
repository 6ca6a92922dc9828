"""Checks each entrant's result on a case against float64, and times those that are right."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .cases import Case
from .entrants import Attend, Entrant
from .patterns import Pattern
from .reference import Reference, reference_for
from .timing import median_microseconds

MODES = ("forward", "training")


@dataclass(frozen=True)
class Timing:
    case: Case
    mode: str
    entrant: str
    is_peer: bool
    flops: float
    microseconds: float | None = None
    failure: str | None = None  # Why there is no time.


def measure(
    case: Case, entrants: Sequence[Entrant], modes: Sequence[str], device: torch.device
) -> Iterator[Timing]:
    inputs = case.inputs(device)
    reference = reference_for(case, inputs)
    for mode in modes:
        flops = Pattern(case, device).flops(mode == "training")
        for entrant in entrants:
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore" if entrant.is_peer else "default")
                    outcome = _run(case, entrant, mode == "training", inputs, reference)
            except Exception as error:  # Peers refuse a case in every way.
                if not entrant.is_peer and not isinstance(error, NotImplementedError):
                    raise
                outcome = None, f"refused: {str(error).strip().partition(chr(10))[0]}"
            yield Timing(case, mode, entrant.name, entrant.is_peer, flops, *outcome)


def _run(
    case: Case, entrant: Entrant, training: bool, inputs: Sequence[Tensor], reference: Reference
) -> tuple[float | None, str | None]:
    if training and not entrant.trains:
        return None, "refused: it has no backward"
    *tensors, grad_out = inputs
    device = grad_out.device
    if not entrant.groups_heads and case.heads != case.kv_heads:
        tensors[1:3] = (t.repeat_interleave(case.heads // case.kv_heads, 2) for t in tensors[1:3])
        case = replace(case, kv_heads=case.heads)
    is_real = None
    if entrant.packs and case.pattern in ("leftpad", "docs"):
        is_real = Pattern(case, device).packed()[0]
        *tensors, grad_out = (t[is_real] for t in (*tensors, grad_out))

    def step(attend: Attend) -> Sequence[Tensor]:
        leaves = [t.detach().requires_grad_(training) for t in tensors]
        out = attend(*leaves)
        gradients = torch.autograd.grad(out, leaves, grad_out.view(out.shape)) if training else ()
        return out, *gradients

    # Dropout is random, so the check leaves it out.
    attend = entrant.prepare(replace(case, dropout_p=0), device)
    results = step(attend)[:2]
    if is_real is not None:
        results = [
            t.new_zeros(*is_real.shape, *t.shape[1:]).index_put((is_real,), t) for t in results
        ]
    if fault := reference.fault(results):
        return None, fault
    if case.dropout_p:
        attend = entrant.prepare(case, device)
    return median_microseconds(lambda: step(attend), device, not entrant.waits), None
