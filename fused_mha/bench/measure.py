"""Checks each entrant's result on a case against float64, and times those that are right."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .cases import Case
from .entrants import Entrant
from .timing import median_microseconds

MODES = ("forward", "training")
_CHECKED_ROWS = 256
# Relative to the result's norm. A right kernel is several times closer, and a wrong mask far off.
_TOLERANCES = {"bfloat16": 2e-2, "float16": 3e-3, "float32": 2e-5}


@dataclass(frozen=True)
class Timing:
    case: Case
    mode: str
    entrant: str
    is_peer: bool
    microseconds: float | None = None
    failure: str | None = None  # Why there is no time.


class _Reference:
    """The output and `dq` in float64, for evenly spread rows of the first and the last head."""

    def __init__(self, case: Case, q: Tensor, k: Tensor, v: Tensor, grad_out: Tensor) -> None:
        self._tolerance = _TOLERANCES[case.dtype]
        count = min(_CHECKED_ROWS, case.queries)
        self._rows = torch.arange(count, device=q.device) * (case.queries - 1) // max(count - 1, 1)
        queries = self._sample(q).requires_grad_()
        keys, values = (t[[0, -1], :, [0, -1]].double() for t in (k, v))
        scores = queries @ keys.mT * case.head_size**-0.5
        last_key = self._rows[:, None] + case.keys - case.queries
        hidden = (torch.arange(case.keys, device=q.device) > last_key) & case.causal
        out = scores.masked_fill(hidden, -torch.inf).softmax(-1).masked_fill(hidden, 0) @ values
        self._expected = (out.detach(), *torch.autograd.grad(out, queries, self._sample(grad_out)))

    def _sample(self, tensor: Tensor) -> Tensor:
        return tensor.detach()[[0, -1], :, [0, -1]][:, self._rows].double()

    def fault(self, results: Sequence[Tensor]) -> str | None:
        for name, got, expected in zip(("output", "dq"), results, self._expected, strict=False):
            # With a single key `dq` is 0, so the norm has a floor.
            error = (self._sample(got) - expected).norm() / expected.norm().clamp(min=1)
            if not error <= self._tolerance:
                return f"wrong {name}: relative error {error:.1e}"
        return None


def measure(
    case: Case, entrants: Sequence[Entrant], modes: Sequence[str], device: torch.device
) -> Iterator[Timing]:
    inputs = case.inputs(device)
    reference = _Reference(case, *inputs)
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
    case: Case, entrant: Entrant, training: bool, inputs: Sequence[Tensor], reference: _Reference
) -> tuple[float | None, str | None]:
    if training and not entrant.trains:
        return None, "refused: it has no backward"
    *qkv, grad_out = inputs
    if not entrant.groups_heads:
        qkv[1:] = (t.repeat_interleave(case.heads // case.kv_heads, 2) for t in qkv[1:])
        case = replace(case, kv_heads=case.heads)
    attend = entrant.prepare(case, grad_out.device)

    def step() -> Sequence[Tensor]:
        leaves = [t.detach().requires_grad_(training) for t in qkv]
        out = attend(*leaves)
        return (out, *torch.autograd.grad(out, leaves, grad_out)) if training else (out,)

    if fault := reference.fault(step()):
        return None, fault
    return median_microseconds(step, grad_out.device), None
