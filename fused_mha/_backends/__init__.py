"""Runs a problem on the kernels if they take it, and on the PyTorch path otherwise."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .. import _torch
from .._arguments import refuse_values
from .._problem import Gradients, Operands, Options, Results, Upstream, key_count, whole_like
from . import cuda, pages, pytorch, ring


def _check_indices(operands: Operands, on_gpu: bool) -> None:
    """Checks those on a GPU, or else the others."""

    def is_due(indices: Tensor) -> bool:
        return indices.is_cuda == on_gpu and not indices.is_meta

    for size, lengths, offsets, lengths_name, offsets_name in (
        (operands.q.shape[-3], operands.q_lengths, operands.q_offsets, "q_lengths", "cu_seqlens_q"),
        (
            key_count(operands),
            operands.kv_lengths,
            operands.kv_offsets,
            "kv_lengths",
            "cu_seqlens_k",
        ),
    ):
        if lengths is not None and is_due(lengths):
            refuse_values(
                f"{lengths_name} must be in [0, {size}]", lengths, (lengths < 0) | (lengths > size)
            )
        if offsets is not None and is_due(offsets):
            is_bad = torch.cat([offsets[:1] != 0, offsets.diff() < 0]) | (offsets > size)
            refuse_values(f"{offsets_name} must rise from 0 to at most {size}", offsets, is_bad)
    if operands.page_table is not None and is_due(operands.page_table):
        table, count = operands.page_table, len(operands.k)
        is_bad = ((table < 0) | (table >= count)) & pages.is_used(operands)
        refuse_values(f"page_table must be in [0, {count}) up to each length", table, is_bad)


def forward(operands: Operands, options: Options, observe: cuda.Observer = None) -> Results:
    if options.ring:
        whole = operands._replace(k=whole_like(operands.k, _torch.group(options.ring).size()))
        for on_gpu in (False, True):
            _check_indices(whole, on_gpu)
        return ring.forward(forward, operands, options)
    _check_indices(operands, on_gpu=False)
    if results := cuda.forward(operands, options, observe):
        return results
    _check_indices(operands, on_gpu=True)  # The kernels do that themselves.
    if operands.page_table is not None:
        return forward(pages.flatten(operands), options)
    return pytorch.forward(operands, options)


def backward(
    upstream: Upstream,
    operands: Operands,
    options: Options,
    wanted: Sequence[bool],
    observe: cuda.Observer = None,
) -> Gradients:
    arguments = upstream, operands, options, wanted
    if options.ring:
        return ring.backward(backward, *arguments)
    return cuda.backward(*arguments, observe) or pytorch.backward(*arguments)
