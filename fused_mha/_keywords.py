"""Turns the options of the Python functions into the keywords of the operators."""

from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from ._arguments import require_bool, require_number, require_pair, require_tensor
from ._problem import OPEN
from .arch import chosen_arch
from .masks import PreparedMask

_TENSOR_OPTIONS = ("mask", "bias", "q_lengths", "kv_lengths", "alibi_slopes", "sinks")
_FAR = 2**60  # A window side past every key, to which positions can still be added in 64 bits.


def _window_side(side: Any) -> int:
    if side is None:
        return OPEN
    if isinstance(side, bool) or not isinstance(side, (int, torch.SymInt, Integral)):
        raise TypeError(f"window sides must be integers or None, got {type(side).__name__}")
    side = side if isinstance(side, (int, torch.SymInt)) else int(side)
    return OPEN if side > _FAR else max(side, -_FAR)


def op_keywords(
    *,
    causal: object = False,
    window: object = None,
    segment_ids: object = None,
    scale: object = None,
    softcap: object = None,
    dropout_p: object = 0.0,
    **tensors: object,
) -> dict[str, Any]:
    """`attention`'s options in the types of the operator's schema, less those that are unset."""
    if unknown := [name for name in tensors if name not in _TENSOR_OPTIONS]:
        raise TypeError(f"attention has no option {unknown[0]!r}")
    if segment_ids is not None:
        ids = (segment_ids, segment_ids) if isinstance(segment_ids, Tensor) else segment_ids
        ids = require_pair("segment_ids", ids, "a tensor or a (query, key) pair of tensors")
        for side, value in zip(("q_segment_ids", "kv_segment_ids"), ids, strict=True):
            require_tensor("segment_ids", value)
            tensors[side] = value
    keywords: dict[str, Any] = {name: value for name, value in tensors.items() if value is not None}
    prepared = keywords.pop("mask") if isinstance(tensors.get("mask"), PreparedMask) else None
    for name, value in keywords.items():
        require_tensor(name, value)
    if isinstance(prepared, PreparedMask):
        keywords.update(
            mask_cells=prepared.cells,
            mask_bitmaps=prepared.bitmaps,
            mask_shape=list(prepared.shape),
        )

    if isinstance(causal, str):
        if causal != "top_left":
            raise ValueError(f"causal must be a bool or 'top_left', got {causal!r}")
        keywords.update(causal=True, top_left=True)
    elif require_bool("causal", causal, "a bool or 'top_left'"):
        keywords["causal"] = True
    if window is not None:
        keywords["window"] = [
            _window_side(s) for s in require_pair("window", window, "(left, right)")
        ]
    if scale is not None:
        keywords["scale"] = require_number("scale", scale)
    if softcap is not None:
        keywords["softcap"] = require_number("softcap", softcap)
    keywords["dropout_p"] = require_number("dropout_p", dropout_p)
    if arch := chosen_arch():  # Read here too, where compile sees it and guards on it.
        keywords["arch"] = arch
    return keywords
