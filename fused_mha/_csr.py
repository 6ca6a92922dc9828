"""Analyses a CSR mask into a tile map or into entry lists, from its indices alone."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from . import _tile_map, _torch
from ._arguments import broadcasts, refuse_values
from ._backends import cuda
from ._problem import ENTRY_LISTS, TILES
from ._tile_map import CELL

# On an H100, gathering so many entries takes as long as one cell of the tile map.
_ENTRIES_PER_CELL = 64


class Analysis(NamedTuple):
    """The keywords that operators take for a prepared mask."""

    mask_table: Tensor
    mask_details: Tensor
    mask_shape: list[int]
    mask_kind: int


class _Patterns(NamedTuple):
    """A `number` of them, in groups: all in one, or one in each."""

    offsets: Tensor  # [groups, rows + 1]
    columns: Tensor  # [groups, entries]
    number: int
    queries: int
    keys: int

    def places(self) -> Tensor:
        """Each entry's index in a dense `[number, queries, keys]`, after checking it."""
        offsets, columns = self.offsets, self.columns
        groups, entries = columns.shape
        is_bad = torch.cat([offsets[:, :1] != 0, offsets.diff() < 0], 1)
        is_bad[:, -1] |= offsets[:, -1] != entries
        refuse_values(f"the mask's crow_indices must rise from 0 to {entries}", offsets, is_bad)
        is_bad = (columns < 0) | (columns >= self.keys)
        refuse_values(f"the mask's col_indices must be in [0, {self.keys})", columns, is_bad)
        rows = torch.repeat_interleave(
            offsets.diff().flatten().long(), output_size=groups * entries
        )
        return rows.mul_(self.keys).add_(columns.flatten())

    def cells_of(self, places: Tensor) -> Tensor:
        down, across = _tile_map.grid(self.queries, self.keys)
        cells = places // (self.queries * self.keys) * down
        cells += places // self.keys % self.queries // CELL
        return cells.mul_(across).add_(places % self.keys // CELL)


def pattern_shape(mask: Tensor, scores: Sequence[int], name: str = "mask") -> list[int]:
    """The shape of `mask`, or `scores` if it has one pattern for each of their items and heads."""
    units = math.prod(scores[:-2])
    if mask.shape in ((units, *scores[-2:]), (units * scores[-2], scores[-1])) and units != 1:
        return list(scores)
    if not broadcasts(mask.shape, scores):
        raise ValueError(
            f"{name} must broadcast to {list(scores)}, or be {[units, *scores[-2:]]} or "
            f"{[units * scores[-2], scores[-1]]}; got {list(mask.shape)}"
        )
    return list(mask.shape)


@_torch.outside_transforms
def analyse(mask: Tensor, shape: Sequence[int], device: torch.device) -> Analysis:
    """`shape` has the patterns of `mask` in their order. Bitmaps may be left unused."""
    *leading, queries, keys = shape = [1] * (3 - len(shape)) + list(shape)
    if max(queries, keys) >= 2**31:
        raise ValueError(f"a sparse mask's sides must be below 2^31, got {(queries, keys)}")
    groups = math.prod(mask.shape[:-2])
    offsets, columns = (
        t.to(device).reshape(groups, t.shape[-1]).contiguous()
        for t in (mask.crow_indices(), mask.col_indices())
    )
    patterns = _Patterns(offsets, columns.to(offsets.dtype), math.prod(leading), queries, keys)
    grid = (*leading, *_tile_map.grid(queries, keys))
    visits = _cells_to_visit(patterns, math.prod(grid))
    if visits is None:
        table, indices = _entry_lists(patterns)
        return Analysis(table.view(*leading, 1, -1), indices, shape, ENTRY_LISTS)
    cells, count = visits
    bitmaps = cells.new_zeros(max(count, 1), *_tile_map.BITMAP_SHAPE)
    if not (keys > 1 and count and cuda.pack_csr(*patterns, cells, bitmaps)):
        places = patterns.places().unique()
        rows, columns = places // max(keys, 1) % max(queries, 1), places % max(keys, 1)
        _tile_map.fill(cells.view(grid), bitmaps, patterns.cells_of(places), rows, columns, shape)
    return Analysis(cells.view(grid), bitmaps, shape, TILES)


def _cells_to_visit(patterns: _Patterns, grid: int) -> tuple[Tensor, int] | None:
    """Numbers the cells that may have an entry, from 1 on. None if gathering would be faster."""
    entries, device = patterns.columns.numel(), patterns.columns.device
    # Only a tile map can broadcast a side of 1.
    needs_tiles = min(patterns.queries, patterns.keys) <= 1
    if needs_tiles or entries >= _ENTRIES_PER_CELL * grid:
        return torch.arange(1, grid + 1, dtype=torch.int32, device=device), grid
    if entries < grid:  # The cells alone would outgrow the lists.
        return None
    is_visited = torch.zeros(grid, dtype=torch.bool, device=device)
    is_visited[patterns.cells_of(patterns.places())] = True
    count = int(is_visited.sum())
    if entries < _ENTRIES_PER_CELL * count:
        return None
    return is_visited.cumsum(0, dtype=torch.int32) * is_visited, count


def _entry_lists(patterns: _Patterns) -> tuple[Tensor, Tensor]:
    """`csrc/include/fused_mha/attention.h` gives their format."""
    count, queries, keys = patterns[2:]
    places = patterns.places().unique()
    indices = places.new_empty(2, len(places), dtype=torch.int32)

    def offsets(rows: int, columns: int) -> Tensor:
        starts = torch.arange(count * rows + 1, device=places.device) * columns
        return torch.searchsorted(places, starts).unfold(0, rows + 1, rows)

    indices[0] = places % keys
    by_query = offsets(queries, keys)
    indices[1] = places.floor_divide_(keys) % queries
    places.floor_divide_(queries).mul_(keys).add_(indices[0]).mul_(queries).add_(indices[1])
    places = places.unique()  # It sorts with half the memory of `sort`.
    indices[1] = places % queries
    return torch.cat([by_query, offsets(keys, queries)], 1), indices
