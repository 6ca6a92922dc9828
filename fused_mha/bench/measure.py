"""Checks each entrant's result on a case against float64, and times those that are right."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .cases import Case
from .entrants import Entrant
from .reference import Reference, reference_for
from .timing import median_microseconds

MODES = ("forward", "training")


@dataclass(frozen=True)
class Timing:
    case: Case
    mode: str
    entrant: str
    is_peer: bool
    microseconds: float | None = None
    failure: str | None = None  # Why there is no time.


def measure(
    case: Case, entrants: Sequence[Entrant], modes: Sequence[str], device: torch.device
) -> Iterator[Timing]:
    inputs = case.inputs(device)
    reference = reference_for(case, inputs)
    for mode in modes:
        for entrant in entrants:
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore" if entrant.is_peer else "default")
                    outcome = _run(case, entrant, mode == "training", inputs, reference)
            except Exception as error:  # Peers refuse a case in every way.
                if not entrant.is_peer:
                    raise
                outcome = None, f"refused: {str(error).strip().partition(chr(10))[0]}"
            yield Timing(case, mode, entrant.name, entrant.is_peer, *outcome)


def _run(
    case: Case, entrant: Entrant, training: bool, inputs: Sequence[Tensor], reference: Reference
) -> tuple[float | None, str | None]:
    if training and not entrant.trains:
        return None, "refused: it has no backward"
    *qkv, grad_out = inputs
    if not entrant.groups_heads and case.heads != case.kv_heads:
        qkv[1:] = (t.repeat_interleave(case.heads // case.kv_heads, 2) for t in qkv[1:])
        case = replace(case, kv_heads=case.heads)
    attend = entrant.prepare(case, grad_out.device)

    def step() -> Sequence[Tensor]:
        leaves = [t.detach().requires_grad_(training) for t in qkv]
        out = attend(*leaves)
        return (
            (out, *torch.autograd.grad(out, leaves, grad_out.view(out.shape)))
            if training
            else (out,)
        )

    if fault := reference.fault(step()):
        return None, fault
    return median_microseconds(step, grad_out.device), None
