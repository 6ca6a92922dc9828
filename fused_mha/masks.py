"""Masks that are analysed once, for many calls."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from . import _csr, _tile_map, _torch
from ._arguments import (
    broadcasts,
    check_mask_dtype,
    is_sparse,
    require_csr,
    require_integer,
    require_tensor,
)
from ._problem import ENTRY_LISTS, PARTIAL_TILES, SCATTERED_TILES, TILES, without_repeats
from ._tile_map import CELL

Rule = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]

_FORMAT = 1


@dataclass(frozen=True, repr=False, eq=False)
class PreparedMask:
    """What `prepare_mask` returns, to be passed as `mask`.

    Attributes:
        shape: That of the mask, which broadcasts to `[..., H, Sq, Sk]`.
    """

    table: Tensor
    details: Tensor
    shape: tuple[int, ...]
    kind: int
    format: int = _FORMAT  # Saved along with a mask, for later releases to read.

    @property
    def device(self) -> torch.device:
        return self.table.device

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "PreparedMask":
        """The same mask on `device`."""
        table, details = (
            t.to(device=device, non_blocking=non_blocking) for t in (self.table, self.details)
        )
        return PreparedMask(table, details, self.shape, self.kind)

    def __repr__(self) -> str:
        text = f"PreparedMask(shape={list(self.shape)}, device='{self.device}'"
        if self.kind == ENTRY_LISTS:
            return f"{text}, lists of {self.details.shape[1]:,} entries)"
        if not self.table.numel() or not _torch.has_values(self.table):
            return text + ")"
        tests = self.table == _tile_map.EMPTY, self.table > 0, self.table == _tile_map.FULL
        empty, partial, full = (test.float().mean().item() for test in tests)
        return f"{text}, tiles: {empty:.1%} empty, {partial:.1%} partial, {full:.1%} full)"


_torch.register_container(
    PreparedMask,
    lambda mask: (
        {"table": mask.table, "details": mask.details},
        [mask.format, mask.kind, *mask.shape],
    ),
    lambda tensors, n: PreparedMask(tensors[0], tensors[1], tuple(n[2:]), n[1], n[0]),
)


def _from_tile_map(cells: Tensor, bitmaps: Tensor, shape: Sequence[int]) -> PreparedMask:
    if _tile_map.is_mostly_partial(cells):
        kind = PARTIAL_TILES
    else:
        kind = SCATTERED_TILES if _tile_map.is_scattered(cells) else TILES
    return PreparedMask(cells, bitmaps, tuple(shape), kind)


def _checked_shape(shape: Any) -> tuple[int, ...]:
    if not isinstance(shape, (tuple, list)):
        raise TypeError(f"shape must be (B, H, Sq, Sk), got {type(shape).__name__}")
    sizes = tuple(require_integer("each size in shape", size) for size in shape)
    if len(sizes) != 4 or min(sizes) < 0:
        raise ValueError(f"shape must be (B, H, Sq, Sk), with 1 to broadcast, got {sizes}")
    return sizes


def _checked_device(device: Any, mask: Tensor | Rule) -> torch.device:
    own = mask.device if isinstance(mask, Tensor) else torch.get_default_device()
    if not isinstance(device, (torch.device, str, int, type(None))):
        raise TypeError(f"device must be a torch.device or its name, got {type(device).__name__}")
    try:
        chosen = own if device is None else torch.empty(0, device=torch.device(device)).device
    except (AssertionError, RuntimeError, ValueError) as error:
        raise ValueError(f"device must name a device of this machine, got {device!r}") from error
    if chosen.type == "meta" or (isinstance(mask, Tensor) and mask.is_meta):
        raise ValueError("mask needs values to be analysed, which the meta device does not hold")
    return chosen


def _rule_reader(rule: Rule, heads: int) -> Callable[..., Tensor]:
    """Like FlexAttention, calls the rule as if on single indices."""
    for dims in ((None, None, None, 0), (None, None, 0, None), (0, 0, None, None)):
        rule = torch.vmap(rule, dims)

    def read(units: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
        result = rule(units // heads, units % heads, rows, columns)
        check_mask_dtype("a rule's result", result)
        if result.dim() != 3:
            raise ValueError(f"a rule must return one value, got {list(result.shape[3:])}")
        return result

    return read


def _dense_reader(mask: Tensor) -> Callable[..., Tensor]:
    def read(units: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
        *leading, i, j = (
            t.to(mask.device) for t in (*torch.unravel_index(units, mask.shape[:-2]), rows, columns)
        )
        return mask[(*(index[:, None, None] for index in leading), i[:, None], j)]

    return read


def _prepare(
    read: Callable[..., Tensor], shape: Sequence[int], device: torch.device
) -> PreparedMask:
    sizes = (math.prod(shape[:-2]), *shape[-2:])
    grid = _tile_map.grid(*shape[-2:])
    cells = torch.empty(sizes[0], *grid, dtype=torch.int32, device=device)
    # A bitmap to spare keeps the tensor from being empty.
    bitmaps = [cells.new_zeros(1, *_tile_map.BITMAP_SHAPE)]
    count = 1

    budget = _tile_map.CHUNK_CELLS
    across = max(min(grid[1], budget), 1)
    down = max(min(grid[0], budget // across), 1)
    steps = (budget // (across * down), down * CELL, across * CELL)
    for unit, row, column in itertools.product(*map(range, (0, 0, 0), sizes, steps)):
        indices = (
            torch.arange(start, min(start + step, size), device=device)
            for start, step, size in zip((unit, row, column), steps, sizes, strict=True)
        )
        part, new = _tile_map.analyse(read(*indices).to(device) != 0, count)
        cells[unit:, row // CELL :, column // CELL :][tuple(map(slice, part.shape))] = part
        bitmaps.append(new)
        count += len(new)
    return _from_tile_map(cells.view(*shape[:-2], *grid), torch.cat(bitmaps), shape)


def _prepare_csr(mask: Tensor, shape: Sequence[int] | None, device: torch.device) -> PreparedMask:
    require_csr("mask", mask)
    own = mask.shape if shape is None else _csr.pattern_shape(mask, _checked_shape(shape))
    table, details, own, kind = _csr.analyse(mask, own, device)
    if kind == ENTRY_LISTS:
        return PreparedMask(table, details, tuple(own), kind)
    return _from_tile_map(*_tile_map.compact(table, details), own)


def prepare_mask(
    mask: Tensor | Rule,
    shape: Sequence[int] | None = None,
    *,
    device: torch.device | str | None = None,
) -> PreparedMask:
    """Analyses a mask once, so that calls need not. It may wait for the GPU.

    Args:
        mask: A dense or CSR tensor, as `attention` takes; or a rule `(b, h, i, j)` like
            FlexAttention's `mask_mod`, which says whether query `i` sees key `j`. Neither a
            rule nor a CSR tensor ever exists densely as a whole.
        shape: `(B, H, Sq, Sk)`, with 1 where the mask is the same throughout. A rule needs it, and
            so does a CSR tensor that is `[B*H, Sq, Sk]` or `[B*H*Sq, Sk]`.
        device: Where the result lies, and a rule's indices. By default, that of the tensor, or
            PyTorch's default device.

    Example:
        >>> prepare_mask(lambda b, h, i, j: j <= i, (1, 1, 256, 256))
        PreparedMask(shape=[1, 1, 256, 256], device='cpu', tiles: 37.5% empty, 25.0% partial, 37.5% full)
    """  # noqa: E501
    device = _checked_device(device, mask)
    if callable(mask):
        if shape is None:
            raise ValueError("a rule needs shape=(B, H, Sq, Sk)")
        shape = _checked_shape(shape)
        return _prepare(_rule_reader(mask, shape[1]), shape, device)

    if is_sparse(mask):
        return _prepare_csr(mask, shape, device)
    require_tensor("mask", mask)
    check_mask_dtype("mask", mask)
    if shape is not None:
        shape = _checked_shape(shape)
        if not broadcasts(mask.shape, shape):
            raise ValueError(f"mask must broadcast to shape {list(shape)}, got {list(mask.shape)}")
    mask = mask[(None,) * (3 - mask.dim())]
    own = without_repeats(mask)
    prepared = _prepare(_dense_reader(own), own.shape, device)
    return replace(prepared, shape=tuple(mask.shape))
