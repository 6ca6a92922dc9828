"""The tile map in PyTorch operations. `csrc/include/fused_mha/attention.h` gives its format."""

from collections.abc import Sequence

import torch
from torch import Tensor

CELL = 64
EMPTY, FULL = 0, -1
BITMAP_SHAPE = (2, 128)
# What is made of a chunk of cells takes up to 8 bytes for each score.
CHUNK_CELLS = 2**12
# On an H100 a score costs about half as much again in tiles of one cell as in tiles of 2 x 2.
_SMALL_TILE_COST = 1.5


def grid(queries: int, keys: int) -> tuple[int, int]:
    return (queries + CELL - 1) // CELL, (keys + CELL - 1) // CELL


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


def fill(
    cells: Tensor,
    bitmaps: Tensor,
    places: Tensor,
    rows: Tensor,
    columns: Tensor,
    shape: Sequence[int],
) -> None:
    """Does what `csrc/sparse/pack.h` does. `places` are the cells of the distinct entries."""
    down, across = cells.shape[-2:]
    cells, within = cells.view(-1), torch.arange(CELL, device=cells.device)
    words = rows.new_zeros(len(bitmaps) * CELL)
    words.index_add_(0, (cells[places].long() - 1) * CELL + rows % CELL, 1 << columns % CELL)
    for own in cells.nonzero().split(CHUNK_CELLS):
        numbers = cells[own].long()
        # The last row or column stands in, as in `analyse`.
        i = within.minimum(shape[-2] - 1 - own // max(across, 1) % max(down, 1) * CELL)
        j = within.minimum(shape[-1] - 1 - own % max(across, 1) * CELL)
        states, new = analyse(words[(numbers - 1) * CELL + i][..., None] >> j[:, None] & 1 != 0, 0)
        is_partial = states[..., 0] > 0
        bitmaps[numbers[is_partial] - 1] = new
        cells[own] = torch.where(is_partial, numbers.int(), states[..., 0])


def compact(cells: Tensor, bitmaps: Tensor) -> tuple[Tensor, Tensor]:
    """Keeps the bitmaps in use, after one to spare that keeps the tensor from being empty."""
    is_partial = cells > 0
    numbers = is_partial.flatten().cumsum(0, dtype=torch.int32).view_as(cells) + 1
    kept = torch.cat([torch.zeros_like(bitmaps[:1]), bitmaps[cells[is_partial] - 1]])
    return torch.where(is_partial, numbers, cells), kept


def is_scattered(cells: Tensor) -> bool:
    """Whether tiles of one cell would be faster than larger ones."""
    down, across = cells.shape[-2:]
    if min(down, across) <= 2:
        return False
    is_used = cells[..., : down // 2 * 2, : across // 2 * 2] != EMPTY
    in_large_tiles = is_used.unflatten(-1, (-1, 2)).any(-1).unflatten(-2, (-1, 2)).any(-2)
    return bool(_SMALL_TILE_COST * is_used.sum() < 4 * in_large_tiles.sum())


def is_mostly_partial(cells: Tensor) -> bool:
    """Whether finding the tiles that need no mask would take longer than it saves."""
    return bool((cells > 0).sum() > 0.9 * cells.numel())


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
