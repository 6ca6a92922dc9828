"""Which keys a case's queries see, in each of the forms that entrants take.

pad           the first `n`, with `n` uniform in `[Sk / 8, Sk]` per item
leftpad       the last `n`, drawn the same way, and the diagonal
docs          those of the same document; each token starts one with probability 1/700
bigbird       blocks of 64: three around the diagonal, the first row and column, about three more
random:P      each with probability `P`, and the diagonal; one pattern for all
randomeach:P  one pattern for each item and head, without the diagonal
"""

import torch
from torch import Tensor

from .cases import Case

_DOCUMENT_TOKENS = 700
_BIGBIRD_BLOCK = 64
# With few items, the visible work depends on the draw. This one gives about 56% of keys for `pad`,
# 32% of the causal scores for `leftpad`, and 15% for `docs`.
_SEED = 2371


class Pattern:
    def __init__(self, case: Case, device: torch.device) -> None:
        self._case, self._device = case, device
        generator = torch.Generator().manual_seed(_SEED)
        lengths = torch.randint(case.keys // 8, case.keys + 1, (case.batch,), generator=generator)
        starts = torch.rand(case.batch, case.keys, generator=generator) < 1 / _DOCUMENT_TOKENS
        self.lengths, self._documents = lengths.int().to(device), starts.cumsum(1).to(device)
        self.hides = bool(case.pattern or case.window or case.causal)
        rows = 1 if case.pattern == "pad" and not (case.causal or case.window) else case.queries
        self.shape = (case.batch if case.pattern else 1, 1, rows, case.keys)
        self._table = self._draw() if case.family == "sparse" else None
        if self._table is not None:
            self.shape = (*self._table.shape[:2], rows, case.keys)  # type: ignore[assignment]

    def _draw(self) -> Tensor:
        """`[B or 1, H or 1, Sq, Sk]`"""
        case, generator = self._case, torch.Generator(self._device).manual_seed(_SEED)
        kind, _, share = case.pattern.partition(":")
        block = _BIGBIRD_BLOCK if kind == "bigbird" else 1
        i, j = (torch.arange(n // block, device=self._device) for n in (case.queries, case.keys))
        units = (case.batch, case.heads) if kind == "randomeach" else (1, 1)
        draws = torch.rand(*units, len(i), len(j), generator=generator, device=self._device)
        i = i[:, None]
        if kind != "bigbird":
            return (draws < float(share)) | ((i == j) & (kind == "random"))
        blocks = (draws < 3 / len(j)) | ((i - j).abs() <= 1) | (i == 0) | (j == 0)
        return blocks.repeat_interleave(block, 2).repeat_interleave(block, 3)

    def csr(self) -> Tensor:
        """Of the sparse family: `[Sq, Sk]` or `[B * H * Sq, Sk]`."""
        return self.dense().flatten(0, 2).to_sparse_csr()

    def rule(self, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        case = self._case
        if self._table is not None:
            return self._table[b, h, i, j] if self.shape[1] > 1 else self._table[0, 0, i, j]
        diagonal = i + case.keys - case.queries
        visible = j <= diagonal if case.causal else j >= 0
        if case.window:
            visible = visible & (j > diagonal - case.window)
        if case.pattern == "pad":
            return visible & (j < self.lengths[b])
        if case.pattern == "leftpad":
            return visible & ((j >= case.keys - self.lengths[b]) | (j == i))
        if case.pattern == "docs":
            return visible & (self._documents[b, i] == self._documents[b, j])
        return visible

    def dense(self, items: Tensor | None = None, rows: Tensor | None = None) -> Tensor:
        """`[items, heads, rows, keys]`; by default, of `shape`."""
        b, h, i, j = (torch.arange(size, device=self._device) for size in self.shape)
        b, i = b if items is None else items, i if rows is None else rows
        return (
            self.rule(b[:, None, None, None], h[:, None, None], i[:, None], j)
            .expand(len(b), len(h), len(i), -1)
            .contiguous()
        )

    def packed(self) -> tuple[Tensor, Tensor]:
        """For `leftpad` and `docs`: which rows are not padding, and their sequences' offsets."""
        case = self._case
        position = torch.arange(case.keys, device=self._device)
        first = (
            case.keys - self.lengths[:, None]
            if case.pattern == "leftpad"
            else 0 * self.lengths[:, None]
        )
        starts = position == first
        if case.pattern == "docs":
            starts[:, 1:] |= self._documents.diff() != 0
        is_real = position >= first
        end = starts.new_ones(1)
        return is_real, torch.cat([starts[is_real], end]).nonzero()[:, 0].int()

    def flops(self, training: bool) -> float:
        """Of the visible scores only. Training attention counts as 3.5 times its forward."""
        case = self._case
        pairs = 0.0
        for rows in torch.arange(self.shape[2], device=self._device).split(256):
            pairs += self.dense(rows=rows).sum().item()
        pairs *= (
            case.batch / self.shape[0] * case.heads / self.shape[1] * case.queries / self.shape[2]
        )
        if case.operation in ("qk", "valatt"):
            return 2 * pairs * case.head_size * (3 if training else 1)
        return 2 * pairs * (case.head_size + case.value_size) * (3.5 if training else 1)
