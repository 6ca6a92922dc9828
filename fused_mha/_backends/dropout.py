"""Dropout's random bits, as a function of (seed, item, head, query, key) alone.

Each query and each key of a head gets a well-mixed 32-bit word, and an entry's draw is a short mix
of the two. So the draw does not depend on how the work is cut, and costs the same by rows as by
columns. The words are int32 and wrap around.
"""

import math

import torch
from torch import Tensor

_WORDS = 2**32
# MurmurHash3's finaliser constants, by Austin Appleby (public domain).
_FIRST_FACTOR = 0x85EBCA6B - _WORDS
_SECOND_FACTOR = 0xC2B2AE35 - _WORDS


def draw_seed(device: torch.device) -> Tensor:
    return torch.randint(-_WORDS // 2, _WORDS // 2, (2,), dtype=torch.int32, device=device)


def _fold(words: Tensor, shift: int) -> Tensor:
    return words ^ ((words >> shift) & (2 ** (32 - shift) - 1))


def _multiply(words: Tensor) -> Tensor:
    return _fold(words * _FIRST_FACTOR, 13) * _SECOND_FACTOR


def _mix(words: Tensor) -> Tensor:
    return _fold(_multiply(_fold(words, 16)), 16)


class Dropout:
    """The draws of one call, whose scores are `[*batch, heads, queries, keys]`."""

    def __init__(self, seed: Tensor, probability: float, scores_shape: tuple[int, ...]) -> None:
        *batch, heads, queries, keys = scores_shape
        mapped, own = seed.shape[:-1], batch[seed.dim() - 1 :]

        def count(size: int) -> Tensor:
            return torch.arange(size, dtype=torch.int32, device=seed.device)

        item = count(math.prod(own)).view(*own, 1, 1)
        low, high = seed.reshape(*mapped, *[1] * item.dim(), 2).unbind(-1)
        head = count(heads)[:, None]
        query_stream = _mix(_mix(_mix(low + item) ^ high) + head)
        key_stream = _mix(_mix(_mix(high + item) + low) ^ head)
        self._query_words = _mix(query_stream + _mix(count(queries)))
        self._key_words = _mix(key_stream ^ _mix(~count(keys)))
        self._threshold = min(round(probability * _WORDS), _WORDS - 1) - _WORDS // 2
        self.gain = 0.0 if probability == 1 else 1 / (1 - probability)

    def dropped(self, rows: slice, columns: slice) -> Tensor:
        words = self._query_words[..., rows, None] ^ self._key_words[..., None, columns]
        return _multiply(words) < self._threshold
