"""Turns the options of the Python functions into the keywords of the operators."""

from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from ._arguments import is_sparse, require_bool, require_number, require_pair, require_tensor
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
    keywords: dict[str, Any] = {}
    for name, value in tensors.items():
        if name not in _TENSOR_OPTIONS:
            raise TypeError(f"attention has no option {name!r}")
        if value is None:
            continue
        if name == "mask" and isinstance(value, PreparedMask):
            keywords.update(
                mask_table=value.table,
                mask_details=value.details,
                mask_shape=value.shape,
                mask_kind=value.kind,
            )
            continue
        if name != "mask" or not is_sparse(value):
            require_tensor(name, value)
        keywords[name] = value
    if segment_ids is not None:
        ids = (segment_ids, segment_ids) if isinstance(segment_ids, Tensor) else segment_ids
        ids = require_pair("segment_ids", ids, "a tensor or a (query, key) pair of tensors")
        for side, value in zip(("q_segment_ids", "kv_segment_ids"), ids, strict=True):
            require_tensor("segment_ids", value)
            keywords[side] = value

    if isinstance(causal, str):
        if causal != "top_left":
            raise ValueError(f"causal must be a bool or 'top_left', got {causal!r}")
        keywords.update(causal=True, top_left=True)
    elif causal is not False and require_bool("causal", causal, "a bool or 'top_left'"):
        keywords["causal"] = True
    if window is not None:
        left, right = require_pair("window", window, "(left, right)")
        keywords["window"] = _window_side(left), _window_side(right)
    if scale is not None:
        keywords["scale"] = require_number("scale", scale)
    if softcap is not None:
        keywords["softcap"] = require_number("softcap", softcap)
    if type(dropout_p) is not float or dropout_p != 0:
        keywords["dropout_p"] = require_number("dropout_p", dropout_p)
    if arch := chosen_arch():  # Read here too, where compile sees it and guards on it.
        keywords["arch"] = arch
    return keywords
