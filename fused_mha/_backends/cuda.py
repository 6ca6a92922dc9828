"""Runs the kernels: allocates with PyTorch, and passes addresses, the device and the stream on."""

import warnings
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from .._problem import Gradients, Operands, Options, Upstream, empty_like, empty_results
from . import layout
from .plan import _C, Gpu, gpu_of, make_plan, missing_code


@cache
def _has_code(gpu: Gpu) -> bool:
    if reason := missing_code(gpu):
        warnings.warn(f"fused_mha takes its slower PyTorch path: {reason}", stacklevel=1)
    return reason is None


def takes(operands: Operands, options: Options, backward: bool = False) -> bool:
    if not operands.q.is_cuda:
        return False
    gpu = gpu_of(operands.q.get_device())
    return _has_code(gpu) and not make_plan(operands, options, gpu, backward=backward).obstacle


def batch_split(operands: Operands, *others: Tensor) -> int:
    """Lengths use up the kernels' second batch dimension."""
    if operands.q_lengths is not None or operands.kv_lengths is not None:
        return 0
    return layout.choose_split((operands.q, operands.k, operands.v, *others))


class _Call:
    """The addresses of one launch. It keeps the temporaries behind them alive."""

    def __init__(self, operands: Operands, split: int) -> None:
        self._operands, self._split = operands, split
        self._temporaries: list[Tensor] = []
        self._staged_results: list[tuple[Tensor, Tensor]] = []

    def pointer(self, temporary: Tensor) -> int:
        self._temporaries.append(temporary)
        return temporary.data_ptr()

    def input(self, tensor: Tensor) -> layout.Address:
        if address := layout.input_address(tensor, self._split):
            return address
        self._temporaries.append(layout.addressable_like(tensor).copy_(tensor))
        return self.input(self._temporaries[-1])

    def output(self, tensor: Tensor) -> layout.Address:
        if address := layout.output_address(tensor, self._split):
            return address
        self._staged_results.append((tensor, layout.addressable_like(tensor)))
        return self.output(self._staged_results[-1][1])

    def _lengths(self, lengths: Tensor | None) -> tuple[int, bool]:
        if lengths is None:
            return 0, False
        on_device = lengths.contiguous().to(self._operands.q.device, non_blocking=True)
        return self.pointer(on_device), lengths.dtype == torch.int64

    def params(self, options: Options, out: layout.Address, lse: Tensor, backward: bool) -> Any:
        operands = self._operands
        device = operands.q.get_device()
        plan = make_plan(operands, options, gpu_of(device), self._split, backward)
        size = plan.workspace_bytes
        workspace = self.pointer(operands.q.new_empty(size, dtype=torch.uint8)) if size else 0
        return _C.Params(
            plan.problem,
            (workspace, size, device, _torch.current_stream(device)),
            self.input(operands.q),
            self.input(operands.k),
            self.input(operands.v),
            self._lengths(operands.q_lengths),
            self._lengths(operands.kv_lengths),
            out,
            self.pointer(lse),
        )

    def finish(self) -> None:
        for result, staged in self._staged_results:
            result.copy_(staged)


def forward(operands: Operands, options: Options) -> tuple[Tensor, Tensor]:
    out, lse = empty_results(operands.q, operands.v)
    call = _Call(operands, batch_split(operands))
    call.params(options, call.output(out), lse, backward=False).forward()
    call.finish()
    return out, lse


def backward(
    upstream: Upstream, operands: Operands, options: Options, wanted: Sequence[bool]
) -> Gradients:
    grad_out, grad_lse, out, lse = upstream
    gradients = [empty_like(t) for t in (operands.q, operands.k, operands.v)]
    call = _Call(operands, batch_split(operands, grad_out, out))
    call.params(options, call.input(out), lse.contiguous(), backward=True).backward(
        call.input(grad_out),
        0 if grad_lse is None else call.pointer(grad_lse.contiguous()),
        *(call.output(gradient) for gradient in gradients),
    )
    call.finish()
    return tuple(gradients[index] if is_wanted else None for index, is_wanted in enumerate(wanted))
