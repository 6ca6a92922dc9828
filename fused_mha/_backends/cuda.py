"""Runs the kernels: allocates with PyTorch, and passes addresses, the device and the stream on."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from .._problem import (
    Gradients,
    Operands,
    Options,
    Results,
    Upstream,
    empty_like,
    empty_results,
    slot_views,
    unpack,
)
from .call import Call
from .plan import _C, NO_FLOAT64, NO_KERNELS, Gpu, c_dtype, direction, gpu_of

Observer = Callable[[Call], None] | None
"""Is shown a call that the kernels have run."""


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


def pack_csr(
    offsets: Tensor,
    columns: Tensor,
    count: int,
    queries: int,
    keys: int,
    cells: Tensor,
    bitmaps: Tensor,
) -> bool:
    """See `csrc/sparse/pack.h`. False if there is no kernel for the device."""
    device = cells.get_device()
    if not cells.is_cuda or _missing_code(device, 0, torch.float16):
        return False
    _C.pack_csr(
        offsets.data_ptr(),
        columns.data_ptr(),
        columns.dtype == torch.int64,
        *columns.shape,
        (count, queries, keys),
        cells.data_ptr(),
        bitmaps.data_ptr(),
        device,
        _torch.current_stream(device),
    )
    return True


def forward_call(operands: Operands, options: Options, gpu: Gpu) -> tuple[Call, Results]:
    operands = unpack(operands, options)
    results = out, lse, residual = empty_results(operands)
    call = Call(operands, options, gpu)
    call.results = results
    inputs = call.input("q", operands.q), call.input("k", operands.k), call.input("v", operands.v)
    call.params.set_tensors(
        *inputs, call.output("out", out), call.pointer(lse), call.pointer(residual)
    )
    return call, results


def backward_call(
    upstream: Upstream, operands: Operands, options: Options, wanted: Sequence[bool], gpu: Gpu
) -> tuple[Call, Gradients]:
    """The kernels make dQ, dK and dV whether they are wanted or not."""
    holders = 4 - options.packed
    pairs: Iterable[tuple[Any, bool]] = zip(operands, wanted, strict=False)
    gradients: list[Any] = [
        empty_like(t) if is_wanted or index < holders else None
        for index, (t, is_wanted) in enumerate(pairs)
    ]
    views = slot_views(gradients, operands, options)
    operands = unpack(operands, options)

    call = Call(operands, options, gpu, upstream.grad_out, upstream.out)
    call.results = gradients
    inputs = call.input("q", operands.q), call.input("k", operands.k), call.input("v", operands.v)
    lse, residual, grad_lse = (
        call.pointer(t if t is None else t.contiguous())
        for t in (upstream.lse, upstream.lse_residual, upstream.grad_lse)
    )
    call.params.set_tensors(*inputs, call.input("out in backward", upstream.out), lse, residual)
    outputs = [call.output("a gradient", view) for view in views]
    call.params.set_gradients(
        call.input("the gradient of out", upstream.grad_out), grad_lse, *outputs
    )
    if any(wanted[3:]):
        call.ask_for_gradients(*gradients[3:])
    return call, tuple(
        g if is_wanted else None for g, is_wanted in zip(gradients, wanted, strict=True)
    )


def _run(call: Call, q: Tensor, gpu: Gpu, backward: bool, observe: Observer) -> bool:
    size = call.params.workspace_bytes_if_built(direction(backward), gpu.multiprocessors)
    if size is None:
        return False
    workspace = call.pointer(q.new_empty(size, dtype=torch.uint8)) if size else 0
    run = call.params.backward if backward else call.params.forward
    run(workspace, size, _torch.current_stream(q.get_device()))
    call.finish()
    if observe:
        call.workspace_bytes = size
        observe(call)
    return True


def forward(operands: Operands, options: Options, observe: Observer) -> Results | None:
    """None if the kernels do not take the problem."""
    if device_obstacle(operands.q, options.arch):
        return None
    gpu = gpu_of(operands.q.get_device(), options.arch)
    call, results = forward_call(operands, options, gpu)
    return results if _run(call, operands.q, gpu, False, observe) else None


def backward(
    upstream: Upstream,
    operands: Operands,
    options: Options,
    wanted: Sequence[bool],
    observe: Observer,
) -> Gradients | None:
    if device_obstacle(operands.q, options.arch):
        return None
    gpu = gpu_of(operands.q.get_device(), options.arch)
    call, gradients = backward_call(upstream, operands, options, wanted, gpu)
    return gradients if _run(call, operands.q, gpu, True, observe) else None
