"""Runs a problem on the kernels if they take it, and on the PyTorch path otherwise."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .. import _torch
from .._problem import Gradients, Operands, Options, Results, Upstream
from . import cuda, pytorch


def _refuse(rule: str, values: Tensor, is_bad: Tensor) -> None:
    if values.is_cuda:
        _torch.assert_on_device(~is_bad.any(), rule)
    elif is_bad.any():
        raise ValueError(f"{rule}, got {int(values[is_bad][0])}")


def _check_indices(operands: Operands, on_gpu: bool) -> None:
    """Checks those on a GPU, or else the others."""

    def is_due(indices: Tensor) -> bool:
        return indices.is_cuda == on_gpu and not indices.is_meta

    for rows, lengths, offsets, lengths_name, offsets_name in (
        (operands.q, operands.q_lengths, operands.q_offsets, "q_lengths", "cu_seqlens_q"),
        (operands.k, operands.kv_lengths, operands.kv_offsets, "kv_lengths", "cu_seqlens_k"),
    ):
        size = rows.shape[-3]
        if lengths is not None and is_due(lengths):
            _refuse(
                f"{lengths_name} must be in [0, {size}]", lengths, (lengths < 0) | (lengths > size)
            )
        if offsets is not None and is_due(offsets):
            is_bad = torch.cat([offsets[:1] != 0, offsets.diff() < 0]) | (offsets > size)
            _refuse(f"{offsets_name} must rise from 0 to at most {size}", offsets, is_bad)


def forward(operands: Operands, options: Options) -> Results:
    _check_indices(operands, on_gpu=False)
    if results := cuda.forward(operands, options):
        return results
    _check_indices(operands, on_gpu=True)  # The kernels do that themselves.
    return pytorch.forward(operands, options)


def backward(
    upstream: Upstream, operands: Operands, options: Options, wanted: Sequence[bool]
) -> Gradients:
    arguments = upstream, operands, options, wanted
    return cuda.backward(*arguments) or pytorch.backward(*arguments)
