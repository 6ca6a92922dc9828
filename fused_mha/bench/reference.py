"""Samples of a case's output and first gradient in float64, by which entrants are judged."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .cases import Case
from .patterns import Pattern

_CHECKED_ROWS = 256
# Relative to the result's norm. A right kernel is several times closer, and a wrong mask far off.
_TOLERANCES = {"bfloat16": 2e-2, "float16": 3e-3, "float32": 2e-5}


class Reference:
    """Of the first item's first head, and the last item's last head."""

    expected: Sequence[Tensor]

    def __init__(self, case: Case) -> None:
        self.case = case

    def sample(self, tensor: Tensor) -> Tensor:
        raise NotImplementedError

    def fault(self, results: Sequence[Tensor]) -> str | None:
        for name, got, exact in zip(("output", "gradient"), results, self.expected, strict=False):
            # With a single key the gradient is 0, so the norm has a floor.
            error = (self.sample(got) - exact).norm() / exact.norm().clamp(min=1)
            if not error <= _TOLERANCES[self.case.dtype]:
                return f"wrong {name}: relative error {error:.1e}"
        return None


class _Attention(Reference):
    """Takes evenly spread rows."""

    def __init__(self, case: Case, q: Tensor, k: Tensor, v: Tensor, *rest: Tensor) -> None:
        super().__init__(case)
        *bias, grad_out = rest
        pattern, count = Pattern(case, q.device), min(_CHECKED_ROWS, case.queries)
        # Packed peers drop the padding rows.
        first = case.keys - int(pattern.lengths[[0, -1]].min()) if case.pattern == "leftpad" else 0
        steps = torch.arange(count, device=q.device)
        self._rows = first + steps * (case.queries - first - 1) // max(count - 1, 1)
        queries = self.sample(q).requires_grad_()
        keys, values = (t[[0, -1], :, [0, -1]].double() for t in (k, v))
        scores = queries @ keys.mT * case.head_size**-0.5
        if case.softcap:
            scores = case.softcap * torch.tanh(scores / case.softcap)
        if bias:
            scores = scores + bias[0][0, [0, -1]][:, self._rows]
        hidden = ~pattern.dense(steps.new_tensor([0, case.batch - 1]), self._rows)[[0, 1], [0, -1]]
        out = scores.masked_fill(hidden, -torch.inf).softmax(-1).masked_fill(hidden, 0) @ values
        self.expected = (out.detach(), *torch.autograd.grad(out, queries, self.sample(grad_out)))

    def sample(self, tensor: Tensor) -> Tensor:
        return tensor.detach()[[0, -1], :, [0, -1]][:, self._rows].double()


class _Interleaved(Reference):
    def __init__(self, case: Case, *tensors: Tensor) -> None:
        super().__init__(case)
        qkv, *attention, grad_out = map(self.sample, tensors)
        q, k, v = qkv.requires_grad_().chunk(3, -1)
        out = q @ k.mT * case.head_size**-0.5
        if case.operation != "qk":
            out = (attention[0] if attention else out.softmax(-1)) @ v
        self.expected = (out.detach(), *torch.autograd.grad(out, qkv, grad_out))

    def sample(self, tensor: Tensor) -> Tensor:
        case = self.case
        if tensor.shape != (case.batch * case.heads, case.keys, case.keys):
            tensor = tensor.reshape(case.keys, case.batch * case.heads, -1).transpose(0, 1)
        return tensor.detach()[[0, -1]].double()


def reference_for(case: Case, inputs: Sequence[Tensor]) -> Reference:
    return (
        _Attention(case, *inputs) if case.operation == "attention" else _Interleaved(case, *inputs)
    )
