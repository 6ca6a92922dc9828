"""Runs a problem on the kernels if they take it, and on the PyTorch path otherwise."""

from collections.abc import Sequence

from torch import Tensor

from .. import _torch
from .._problem import Gradients, Operands, Options, Upstream
from . import cuda, pytorch


def _check_lengths(name: str, lengths: Tensor | None, size: int, on_kernels: bool) -> None:
    """The kernels assert on lengths that are on the GPU themselves."""
    if lengths is None or lengths.is_meta or (lengths.is_cuda and on_kernels):
        return
    bad = (lengths < 0) | (lengths > size)
    if lengths.is_cuda:
        _torch.assert_on_device(~bad.any(), f"{name} must be in [0, {size}]")
    elif bad.any():
        raise ValueError(f"{name} must be in [0, {size}], got {int(lengths[bad][0])}")


def forward(operands: Operands, options: Options) -> tuple[Tensor, Tensor]:
    on_kernels = not cuda.obstacle(operands, options)
    _check_lengths("q_lengths", operands.q_lengths, operands.q.shape[-3], on_kernels)
    _check_lengths("kv_lengths", operands.kv_lengths, operands.k.shape[-3], on_kernels)
    return (cuda.forward if on_kernels else pytorch.forward)(operands, options)


def backward(
    upstream: Upstream, operands: Operands, options: Options, wanted: Sequence[bool]
) -> Gradients:
    obstacle = cuda.obstacle(operands, options, backward=True)
    return (pytorch.backward if obstacle else cuda.backward)(upstream, operands, options, wanted)
