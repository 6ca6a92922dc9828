"""Turns operands into the addresses and strides of the C++ `Params`."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .._problem import (
    ENTRY_LISTS,
    PARTIAL_TILES,
    SCATTERED_TILES,
    Operands,
    Options,
    key_count,
    without_repeats,
)
from . import layout
from .entries import Entries, entry_shape
from .plan import _C, Gpu, c_problem

# A bias with unaligned rows is copied only if so many heads and items share it: an estimate.
_USES_THAT_REPAY_A_COPY = 4
_FEW_KEYS = 64  # Their kernels read a bias as it is.


class Call:
    """The `params` of one launch. It keeps the temporaries behind them alive.

    It also takes meta tensors, and then serves to make a plan.

    Attributes:
        copies: The names of the tensors that the kernels could not address as they were.
        results: What the kernels write, for those who made it to note.
        workspace_bytes: Likewise.
    """

    results: Sequence[Tensor | None] = ()
    workspace_bytes = 0

    def __init__(self, operands: Operands, options: Options, gpu: Gpu, *others: Tensor) -> None:
        """`others` are further tensors that are laid out like `q`."""
        q = operands.q
        self._operands, self._gpu, self._batch = operands, gpu, q.shape[:-3]
        self._temporaries: list[Tensor] = []
        self._afterwards: list[Callable[[], object]] = []
        self.copies: list[str] = []
        self._has_lengths = operands.q_lengths is not None or operands.kv_lengths is not None
        self._mask_kind, self._split = options.mask_kind, 0
        if len(self._batch) > 1:
            over_scores = (operands.bias, operands.mask, operands.mask_table)
            self._split = layout.choose_split(
                (q, operands.k, operands.v, *others),
                [self._spread(t) for t in over_scores if t is not None],
            )
        self.params = _C.Params(c_problem(operands, options, gpu.arch, self._split), q.get_device())
        if any(operand is not None for operand in operands[3:]):
            self._set_options()

    def pointer(self, temporary: Tensor | None) -> int:
        if temporary is None:
            return 0
        self._temporaries.append(temporary)
        return layout.pointer(temporary)

    def _note_copy(self, name: str, copy: Tensor) -> Tensor:
        self.copies.append(name)
        self._temporaries.append(copy)
        return copy

    def input(self, name: str, tensor: Tensor) -> layout.Address:
        address = layout.input_address(tensor, self._split)
        if address and not (self._has_lengths and self._split and not layout.address(tensor, 0)):
            return address
        return self.input(
            name, self._note_copy(name, layout.addressable_like(tensor).copy_(tensor))
        )

    def output(self, name: str, tensor: Tensor) -> layout.Address:
        self._temporaries.append(tensor)  # Even an unwanted result is written.
        if address := layout.address(tensor, self._split):
            return address
        staged = self._note_copy(name, layout.addressable_like(tensor))
        self._afterwards.append(lambda: tensor.copy_(staged))
        return self.output(name, staged)

    def finish(self) -> None:
        for step in self._afterwards:
            step()

    def _spread(self, tensor: Tensor) -> Tensor:
        return tensor.expand(*self._batch, *tensor.shape[-3:])

    def _over_scores(self, name: str, tensor: Tensor) -> layout.Address:
        if address := layout.address(self._spread(tensor), self._split):
            return address
        own = without_repeats(tensor)
        shape = layout.mergeable_shape(own.shape, self._batch, self._split)
        return self._over_scores(name, self._note_copy(name, own.new_empty(shape).copy_(own)))

    def _bias(self, bias: Tensor) -> layout.Address:
        own = without_repeats(bias)
        if min(own.shape[-2:]) > 1 and not layout.has_aligned_rows(own):
            uses = (
                math.prod(self._operands.q.shape[:-1])
                * key_count(self._operands)
                / max(own.numel(), 1)
            )
            is_staged = self._gpu.arch == 90 and own.shape[-1] > _FEW_KEYS
            if own.stride(-1) != 1 or (is_staged and uses >= _USES_THAT_REPAY_A_COPY):
                bias = self._note_copy("bias", layout.addressable_like(own).copy_(own))
        return self._over_scores("bias", bias)

    def _per_item(self, values: Tensor, dtype: torch.dtype) -> tuple[int, int]:
        size = values.shape[-1]
        is_shared = values.numel() == size
        if not is_shared and self._operands.q_offsets is None:
            values = values.expand(*self._batch, size)
        return self.pointer(values.to(dtype).contiguous()), 0 if is_shared else size

    def _set_options(self) -> None:
        operands, params = self._operands, self.params
        for name in ("q_lengths", "kv_lengths", "q_offsets", "kv_offsets"):
            if (indices := getattr(operands, name)) is not None:
                indices = indices.contiguous().to(operands.q.device, non_blocking=True)
                getattr(params, f"set_{name}")(self.pointer(indices), indices.dtype == torch.int64)
        for name, dtype in (
            ("alibi_slopes", torch.float32),
            ("sinks", torch.float32),
            ("q_segment_ids", torch.int64),
            ("kv_segment_ids", torch.int64),
        ):
            if (values := getattr(operands, name)) is not None:
                getattr(params, f"set_{name}")(*self._per_item(values, dtype))
        if (table := operands.page_table) is not None:
            table = table.to(operands.q.device, non_blocking=True)
            table = table if table.stride(1) == 1 else table.contiguous()
            pages, size = operands.k.shape[:2]
            params.set_pages(
                self.pointer(table), table.dtype == torch.int64, table.stride(0), size, pages
            )
        if (bias := operands.bias) is not None:
            params.set_bias(self._bias(bias), bias.dtype == torch.float32)
        if (mask := operands.mask) is not None:
            params.set_mask(self._over_scores("mask", mask), mask.itemsize)
        if operands.mask_table is not None and operands.mask_details is not None:
            self._set_prepared_mask(operands.mask_table, operands.mask_details)
        if (seed := operands.seed) is not None:
            items_each = math.prod(self._batch[seed.dim() - 1 :]) if seed.dim() > 1 else 0
            params.set_seeds(self.pointer(seed.contiguous()), items_each)

    def _set_prepared_mask(self, table: Tensor, details: Tensor) -> None:
        address = self._over_scores("mask", table if table.stride(-1) == 1 else table.contiguous())
        pointer = self.pointer(details.contiguous())
        if self._mask_kind == ENTRY_LISTS:
            self.params.set_entry_lists(address, pointer, details.shape[1])
        else:
            spreads = {SCATTERED_TILES: _C.Spread.scattered, PARTIAL_TILES: _C.Spread.partial}
            spread = spreads.get(self._mask_kind, _C.Spread.any)
            self.params.set_tile_map(address, pointer, len(details), spread)

    def _ask_for_entry_gradients(self, gradient: Tensor) -> None:
        *leading, entries = entry_shape(self._operands)
        shape = layout.mergeable_shape((*leading, 1, entries), self._batch, self._split)
        parts = gradient.new_zeros(shape, dtype=torch.float32)
        self.params.set_grad_entry_bias(self._over_scores("", parts))
        operands = self._operands

        def add_up() -> None:
            by_entry = parts.sum_to_size(*leading, 1, entries)
            gradient.copy_(Entries(operands).sum_to(by_entry, gradient.shape))

        self._afterwards.append(add_up)

    def _ask_for_bias_gradient(self, gradient: Tensor) -> None:
        if self._mask_kind == ENTRY_LISTS:
            return self._ask_for_entry_gradients(gradient)
        target = gradient
        shape = layout.mergeable_shape(gradient.shape, self._batch, self._split)
        if not layout.address(self._spread(gradient), self._split):
            target = self._note_copy("the gradient of bias", gradient.new_empty(shape))
            self._afterwards.append(lambda: gradient.copy_(target.sum_to_size(gradient.shape)))
        self.params.set_grad_bias(self._over_scores("", target))

    def _summed_into(self, gradient: Tensor | None, shape: tuple[int, ...]) -> int:
        """Float32 parts, of which `gradient` will be the sum."""
        if gradient is None:
            return 0
        parts = gradient.new_empty(shape, dtype=torch.float32)
        self._afterwards.append(lambda: gradient.copy_(parts.sum_to_size(gradient.shape)))
        return self.pointer(parts)

    def ask_for_gradients(
        self, bias: Tensor | None, slopes: Tensor | None, sinks: Tensor | None
    ) -> None:
        """Has the kernels fill those that are given. Each has its input's shape."""
        if bias is not None and bias.shape[-1] > 1:
            self._ask_for_bias_gradient(bias)
            bias = None
        offsets, (queries, heads) = self._operands.q_offsets, self._operands.q.shape[-3:-1]
        per_head = (*self._batch, heads) if offsets is None else (len(offsets) - 1, heads)
        self.params.set_row_gradients(
            self._summed_into(bias, (*per_head, queries, 1)),
            self._summed_into(slopes, per_head),
            self._summed_into(sinks, per_head),
        )
