"""The tile map in PyTorch operations. `csrc/include/fused_mha/attention.h` gives its format."""

import torch
from torch import Tensor

CELL = 64
EMPTY, FULL = 0, -1
BITMAP_SHAPE = (2, 128)


def _pack(cells: Tensor) -> Tensor:
    """`[n, 64, 64]` bools to one orientation of their bitmaps."""
    by_lane = cells.reshape(-1, 4, 2, 8, 8, 4, 2).permute(0, 1, 3, 5, 2, 4, 6).reshape(-1, 128, 32)
    shifts = torch.arange(32, dtype=torch.int32, device=cells.device)
    return (by_lane.int() << shifts).sum(-1, dtype=torch.int32)


def analyse(visible: Tensor, first_index: int) -> tuple[Tensor, Tensor]:
    """The cells and bitmaps of `[n, rows, columns]` bools. Bitmaps count from `first_index`."""
    for dim in (1, 2):
        size = visible.shape[dim]
        if size % CELL:  # The last row or column stands in, and so keeps a full cell full.
            index = torch.arange(size + -size % CELL, device=visible.device).clamp(max=size - 1)
            visible = visible.index_select(dim, index)
    blocks = visible.unflatten(2, (-1, CELL)).unflatten(1, (-1, CELL)).transpose(2, 3)
    is_full = blocks.all(-1).all(-1)
    is_partial = blocks.any(-1).any(-1) & ~is_full
    numbers = is_partial.flatten().cumsum(0).view_as(is_partial) + first_index
    cells = torch.where(is_partial, numbers, torch.where(is_full, FULL, EMPTY))
    partial = blocks[is_partial]
    return cells.int(), torch.stack([_pack(partial), _pack(partial.mT)], 1)


def visible(cells: Tensor, bitmaps: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """`[..., rows, columns]` bools. A side with a single cell may stand for any length."""
    last_row, last_column = (size - 1 for size in cells.shape[-2:])
    own = cells.index_select(-2, (rows // CELL).clamp(max=last_row))
    own = own.index_select(-1, (columns // CELL).clamp(max=last_column))
    i, j = (rows % CELL)[:, None], columns % CELL
    word = i // 16 * 32 + i % 8 * 4 + j % 8 // 2
    bit = i % 16 // 8 * 16 + j // 8 * 2 + j % 2
    words = torch.where(own > 0, bitmaps[(own - 1).clamp(min=0), 0, word], own)
    return (words >> bit) & 1 != 0
