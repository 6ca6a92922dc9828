"""The masks that `memory_efficient_attention` takes in place of a tensor."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from .....functional import attention
from .....varlen import varlen_attention


class AttentionBias:
    bias: Tensor | None = None

    def attend(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        raise NotImplementedError(f"attn_bias of type {type(self).__name__}")

    def _visible(self, queries: int, keys: int) -> Tensor:
        raise NotImplementedError

    def materialize(
        self,
        shape: Sequence[int],
        dtype: torch.dtype = torch.float32,
        device: str | torch.device = "cpu",
    ) -> Tensor:
        """As a tensor to add to the scores."""
        bias = (
            torch.where(self._visible(*shape[-2:]), 0, -torch.inf).to(device, dtype).expand(shape)
        )
        return bias if self.bias is None else bias + self.bias


class LowerTriangularMask(AttentionBias):
    """Query `i` sees the keys up to `i`."""

    def __init__(self, device: object = None) -> None:
        self.bias = None

    def to(self, device: torch.device | str) -> "LowerTriangularMask":
        return self if self.bias is None else LowerTriangularMask().add_bias(self.bias.to(device))

    def add_bias(self, bias: Tensor) -> "LowerTriangularMask":
        both = LowerTriangularMask()
        both.bias = bias if self.bias is None else self.bias + bias
        return both

    def attend(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        return attention(q, k, v, causal="top_left", **options)

    def _visible(self, queries: int, keys: int) -> Tensor:
        return torch.ones(queries, keys, dtype=torch.bool).tril()


@dataclass(frozen=True, eq=False)
class _Sequences:
    """Under the names that programs read."""

    seqstart: Tensor
    seqstart_py: list[int]
    max_seqlen: int

    @staticmethod
    def of(lengths: Sequence[int] | Tensor, device: torch.device | None) -> "_Sequences":
        lengths = lengths.tolist() if isinstance(lengths, Tensor) else lengths
        starts = [0, *itertools.accumulate(lengths)]
        offsets = torch.tensor(starts, dtype=torch.int32, device=device)
        return _Sequences(offsets, starts, max(lengths, default=0))

    def intervals(self) -> list[tuple[int, int]]:
        return list(itertools.pairwise(self.seqstart_py))

    def split(self, tensor: Tensor, batch_sizes: Sequence[int] | None) -> list[Tensor]:
        counts = batch_sizes or [1] * (len(self.seqstart_py) - 1)
        starts = [self.seqstart_py[item] for item in (0, *itertools.accumulate(counts))]
        parts = tensor.squeeze(0).split([end - first for first, end in itertools.pairwise(starts)])
        return [p.unflatten(0, (n, len(p) // n)) for p, n in zip(parts, counts, strict=True)]


def _join(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([t.flatten(0, 1) for t in tensors])[None]


def _lengths(tensors: Sequence[Tensor]) -> list[int]:
    return [t.shape[1] for t in tensors for _ in range(len(t))]


@dataclass(eq=False)
class BlockDiagonalMask(AttentionBias):
    """The one item of the batch is sequences end to end, which do not see each other."""

    q_seqinfo: _Sequences
    k_seqinfo: _Sequences
    causal: bool | str = False
    window_size: int | None = None
    _batch_sizes: Sequence[int] | None = None  # Programs such as DINOv2 set it.

    @classmethod
    def from_seqlens(
        cls,
        q_seqlen: Sequence[int] | Tensor,
        kv_seqlen: Sequence[int] | Tensor | None = None,
        *,
        device: torch.device | None = None,
    ) -> "BlockDiagonalMask":
        queries = _Sequences.of(q_seqlen, device)
        return cls(queries, queries if kv_seqlen is None else _Sequences.of(kv_seqlen, device))

    @classmethod
    def from_tensor_list(cls, tensors: Sequence[Tensor]) -> tuple["BlockDiagonalMask", Tensor]:
        """Joins tensors `[B, S, ...]` into `[1, total, ...]`. `split` takes such a one apart."""
        return cls._of_tensors(tensors, tensors), _join(tensors)

    @classmethod
    def from_tensor_lists_qkv(
        cls,
        tensors_q: Sequence[Tensor],
        tensors_k: Sequence[Tensor],
        tensors_v: Sequence[Tensor] | None = None,
    ) -> tuple["BlockDiagonalMask", Tensor, Tensor, Tensor | None]:
        values = None if tensors_v is None else _join(tensors_v)
        return cls._of_tensors(tensors_q, tensors_k), _join(tensors_q), _join(tensors_k), values

    @classmethod
    def _of_tensors(cls, queries: Sequence[Tensor], keys: Sequence[Tensor]) -> "BlockDiagonalMask":
        mask = cls.from_seqlens(_lengths(queries), _lengths(keys), device=queries[0].device)
        return replace(mask, _batch_sizes=[len(t) for t in queries])

    def split_queries(self, tensor: Tensor) -> list[Tensor]:
        return self.q_seqinfo.split(tensor, self._batch_sizes)

    def split_kv(self, tensor: Tensor) -> list[Tensor]:
        return self.k_seqinfo.split(tensor, self._batch_sizes)

    split = split_queries

    def to(self, device: torch.device | str) -> "BlockDiagonalMask":
        queries, keys = (
            replace(side, seqstart=side.seqstart.to(device))
            for side in (self.q_seqinfo, self.k_seqinfo)
        )
        return replace(self, q_seqinfo=queries, k_seqinfo=keys)

    def make_causal(self) -> "BlockDiagonalMask":
        return replace(self, causal="top_left")

    def make_causal_from_bottomright(self) -> "BlockDiagonalMask":
        return replace(self, causal=True)

    def make_local_attention(self, window_size: int) -> "BlockDiagonalMask":
        """Causal, over so many keys."""
        if window_size < 1:
            raise ValueError(f"window_size must be at least 1, got {window_size}")
        return replace(self, causal="top_left", window_size=window_size)

    def make_local_attention_from_bottomright(self, window_size: int) -> "BlockDiagonalMask":
        return replace(self.make_local_attention(window_size), causal=True)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        queries, keys = self.q_seqinfo, self.k_seqinfo
        expected = [1, queries.seqstart_py[-1], keys.seqstart_py[-1]]
        if [*q.shape[:2], k.shape[1]] != expected:
            raise ValueError(
                f"attn_bias is for [batch, queries, keys] = {expected}, "
                f"got {[*q.shape[:2], k.shape[1]]}"
            )
        window = None if self.window_size is None else (self.window_size - 1, 0)
        packed = q.squeeze(0), k.squeeze(0), v.squeeze(0), queries.seqstart, keys.seqstart
        return varlen_attention(*packed, causal=self.causal, window=window, **options)[None]

    def _visible(self, queries: int, keys: int) -> Tensor:
        visible = torch.zeros(queries, keys, dtype=torch.bool)
        for rows, columns in zip(
            self.q_seqinfo.intervals(), self.k_seqinfo.intervals(), strict=True
        ):
            block = visible[slice(*rows), slice(*columns)].fill_(True)
            shift = block.shape[1] - block.shape[0] if self.causal is True else 0
            if self.causal:
                block.tril_(shift)
            if self.window_size is not None:
                block.triu_(shift - self.window_size + 1)
        return visible


@dataclass(eq=False)
class BlockDiagonalCausalMask(BlockDiagonalMask):
    causal: bool | str = "top_left"
