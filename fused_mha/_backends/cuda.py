"""Runs the kernels: allocates with PyTorch, and passes addresses, the device and the stream on."""

import warnings
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from .._problem import (
    Gradients,
    Operands,
    Options,
    Upstream,
    empty_like,
    empty_results,
    slots,
    unpack,
)
from . import layout
from .plan import _C, NO_FLOAT64, NO_KERNELS, c_dtype, gpu_of, make_plan


@cache
def _missing_code(device: int, arch: int, dtype: torch.dtype) -> str | None:
    """Why `device` cannot run this build's kernels. Warns once, or raises if `arch` is set."""
    if torch.version.hip:
        return "the kernels need an NVIDIA GPU"
    planned = gpu_of(device, arch).arch
    reason = NO_KERNELS if _C is None else _C.missing_code(device, planned, c_dtype(dtype))
    if reason is None:
        return None
    own = gpu_of(device, 0).arch
    remedy = f"TORCH_CUDA_ARCH_LIST={own / 10} pip install --no-deps -e . in its source folder"
    if arch:
        raise RuntimeError(f"use_arch({arch}): {reason}. Run FUSED_MHA_PRESET=all {remedy}")
    _warn(f"fused_mha takes its slower PyTorch path: {reason}. To build them, run {remedy}")
    return reason


@cache
def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=1)


def device_obstacle(tensor: Tensor, arch: int) -> str | None:
    """Why no kernel will run on this tensor's device and dtype, if none will."""
    if not tensor.is_cuda:
        return f"the kernels need an NVIDIA GPU, and q is on {tensor.device}"
    if tensor.dtype == torch.float64:
        return NO_FLOAT64
    return _missing_code(tensor.get_device(), arch, tensor.dtype)


def obstacle(operands: Operands, options: Options, backward: bool = False) -> str | None:
    """Why the kernels will not run a problem, if they will not."""
    if reason := device_obstacle(operands.q, options.arch):
        return reason
    gpu = gpu_of(operands.q.get_device(), options.arch)
    plan = make_plan(unpack(operands, options), options, gpu, backward=backward)
    missing = [launch.kernel for launch in plan.launches if not launch.is_built]
    return f"this build has no {missing[0]}" if missing else plan.obstacle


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
        plan = make_plan(operands, options, gpu_of(device, options.arch), self._split, backward)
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
    operands = unpack(operands, options)
    out, lse = empty_results(operands.q, operands.v)
    call = _Call(operands, batch_split(operands))
    call.params(options, call.output(out), lse, backward=False).forward()
    call.finish()
    return out, lse


def backward(
    upstream: Upstream, operands: Operands, options: Options, wanted: Sequence[bool]
) -> Gradients:
    grad_out, grad_lse, out, lse = upstream
    stored = [empty_like(t) for t in (operands.q, operands.k, operands.v)[: 4 - options.packed]]
    gradients = (
        [stored[holder][..., channels] for holder, channels in slots(operands, options)]
        if options.packed > 1
        else stored
    )
    operands = unpack(operands, options)
    call = _Call(operands, batch_split(operands, grad_out, out))
    call.params(options, call.input(out), lse.contiguous(), backward=True).backward(
        call.input(grad_out),
        0 if grad_lse is None else call.pointer(grad_lse.contiguous()),
        *(call.output(gradient) for gradient in gradients),
    )
    call.finish()
    return tuple(stored[index] if is_wanted else None for index, is_wanted in enumerate(wanted))
