"""Dropout's random bits, as a function of (seed, item, head, query, key) alone.

They are those of `csrc/core/dropout.h`. The words are int32 and wrap around.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

_WORDS = 2**32


def _signed(word: int) -> int:
    return (word + _WORDS // 2) % _WORDS - _WORDS // 2


_QUERY_STEP, _KEY_STEP = _signed(0x9E3779B1), _signed(0x7FEB352D)
_FIRST_FACTOR, _SECOND_FACTOR = _signed(0x85EBCA6B), _signed(0xC2B2AE35)
_DRAW_FACTOR = 0x93D765DD


def draw_seed(device: torch.device) -> Tensor:
    return torch.randint(-_WORDS // 2, _WORDS // 2, (2,), dtype=torch.int32, device=device)


def _mix(words: Tensor) -> Tensor:
    for shift, factor in ((16, _FIRST_FACTOR), (13, _SECOND_FACTOR), (16, 1)):
        words = (words ^ ((words >> shift) & (2 ** (32 - shift) - 1))) * factor
    return words


def _fold(words: Tensor, factor: int) -> Tensor:
    product = words.long() * factor
    return (product ^ (product >> 32)).int()


class Dropout:
    """The draws of one call. `seed[..., 0]` broadcasts to its scores."""

    def __init__(self, seed: Tensor, probability: float, heads: int) -> None:
        self._low, self._high = seed.unbind(-1)
        self._head = torch.arange(heads, dtype=torch.int32, device=seed.device)[:, None, None]
        threshold = min(math.floor((1 - probability) * _WORDS), _WORDS - 1)
        self._last_dropped = _WORDS // 2 - 1 - threshold
        self.gain = 1 / (1 - probability) if threshold else 1.0

    def dropped(self, select: Callable[[Tensor], Tensor], *indices: Tensor) -> Tensor:
        """For the scores that `select` takes. `indices` are the items, queries and keys of all."""
        low, high, head, item, queries, keys = (
            select(t).int() for t in (self._low, self._high, self._head, *indices)
        )
        start = _mix(_mix(low + item) ^ high) + head * _SECOND_FACTOR
        salt = _mix(_mix(high + item) + low) + head * _FIRST_FACTOR

        def side(index: Tensor, step: int, factor: int) -> tuple[Tensor, Tensor]:
            rank = index // 16 * 8 + index % 8
            return rank * step, torch.where(index % 16 < 8, 1, _signed(factor)).int()

        query_count, query_factor = side(queries, _QUERY_STEP, _DRAW_FACTOR**2)
        key_count, key_factor = side(keys, _KEY_STEP, _DRAW_FACTOR)
        words = _fold(_fold(start + query_count + key_count, _FIRST_FACTOR) ^ salt, _SECOND_FACTOR)
        # Flipping the top bit makes an unsigned comparison of a signed one.
        return (words * query_factor * key_factor) ^ (-_WORDS // 2) <= self._last_dropped
