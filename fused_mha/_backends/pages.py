"""Copies a paged cache into a flat one, for the PyTorch path and for derivatives."""

from typing import Any

import torch
from torch import Tensor

from .._problem import Operands, key_count


def is_used(operands: Operands) -> Tensor:
    """For each entry of the page table."""
    table: Any = operands.page_table
    lengths: Any = operands.kv_lengths
    starts = torch.arange(table.shape[1], device=table.device) * operands.k.shape[1]
    return starts < lengths.to(table.device)[:, None]


def flatten(operands: Operands) -> Operands:
    """The same problem without pages. Keys are packed if the queries are."""
    if operands.page_table is None:
        return operands
    device, items, keys = operands.q.device, len(operands.page_table), key_count(operands)
    table = (operands.page_table * is_used(operands)).to(device).flatten()
    k, v = (
        pages.index_select(0, table).reshape(items, keys, *pages.shape[2:])
        if len(pages)
        else pages.sum(0)[:1].expand(items, keys, -1, -1)
        for pages in (operands.k, operands.v)
    )
    flat = operands._replace(k=k, v=v, page_table=None)
    if operands.q_offsets is None or operands.kv_lengths is None:
        return flat
    offsets = torch.nn.functional.pad(operands.kv_lengths.cumsum(0), (1, 0))
    starts, rows = offsets.to(device), torch.arange(items * keys, device=device)
    item = (torch.searchsorted(starts, rows, right=True) - 1).clamp(max=items - 1)
    index = (item * keys + rows - starts[item]).clamp(max=items * keys - 1)
    k, v = (t.flatten(0, 1).index_select(0, index) for t in (k, v))
    return flat._replace(k=k, v=v, kv_lengths=None, kv_offsets=offsets)
