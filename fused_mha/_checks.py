"""Checks the arguments of an attention call, and turns them into `Operands` and `Options`."""

import sys
from collections.abc import Collection, Sequence
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from ._problem import OPEN, Operands, Options
from .arch import chosen_arch

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_INDICES = (torch.int32, torch.int64)
_INTEGERS = (torch.uint8, torch.int8, torch.int16, *_INDICES)
_TENSOR_OPTIONS = ("mask", "bias", "q_lengths", "kv_lengths", "alibi_slopes", "sinks")
_FAR = 2**60  # A window side past every key, to which positions can still be added in 64 bits.
_FLOAT32_MAX = torch.finfo(torch.float32).max


def require_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.is_nested or value.layout != torch.strided:
        kind = "a nested tensor" if value.is_nested else value.layout
        raise TypeError(f"{name} must be a dense tensor, got {kind}")


def require_bool(name: str, value: object, expected: str = "a bool") -> bool:
    if not isinstance(value, (bool, torch.SymBool)):
        raise TypeError(f"{name} must be {expected}, got {type(value).__name__}")
    return True if value else False  # noqa: SIM210 - unlike bool(), this makes compile decide


def require_integer(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, torch.SymInt, Integral)):
        raise TypeError(f"{name} must be an integer, got {type(value).__name__}")
    return int(value)


def _number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, (float, int, torch.SymFloat, Real)):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    return float(value)


def _window_side(side: Any) -> int:
    if side is None:
        return OPEN
    if isinstance(side, bool) or not isinstance(side, (int, torch.SymInt, Integral)):
        raise TypeError(f"window sides must be integers or None, got {type(side).__name__}")
    side = side if isinstance(side, (int, torch.SymInt)) else int(side)
    return OPEN if side > _FAR else max(side, -_FAR)


def _pair(name: str, value: Any, expected: str) -> Sequence[Any]:
    if not isinstance(value, (tuple, list)):
        raise TypeError(f"{name} must be {expected}, got {type(value).__name__}")
    if len(value) != 2:
        raise ValueError(f"{name} must be {expected}, got {len(value)} entries")
    return value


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
        ids = _pair("segment_ids", ids, "a tensor or a (query, key) pair of tensors")
        for side, value in zip(("q_segment_ids", "kv_segment_ids"), ids, strict=True):
            require_tensor("segment_ids", value)
            tensors[side] = value
    keywords = {name: value for name, value in tensors.items() if value is not None}
    for name, value in keywords.items():
        require_tensor(name, value)

    if isinstance(causal, str):
        if causal != "top_left":
            raise ValueError(f"causal must be a bool or 'top_left', got {causal!r}")
        keywords.update(causal=True, top_left=True)
    elif require_bool("causal", causal, "a bool or 'top_left'"):
        keywords["causal"] = True
    if window is not None:
        keywords["window"] = [_window_side(s) for s in _pair("window", window, "(left, right)")]
    if scale is not None:
        keywords["scale"] = _number("scale", scale)
    if softcap is not None:
        keywords["softcap"] = _number("softcap", softcap)
    keywords["dropout_p"] = _number("dropout_p", dropout_p)
    if arch := chosen_arch():  # Read here too, where compile sees it and guards on it.
        keywords["arch"] = arch
    return keywords


def check_dtype(name: str, tensor: Tensor, allowed: Collection[torch.dtype]) -> None:
    if tensor.dtype not in allowed:
        expected = " or ".join(str(dtype) for dtype in dict.fromkeys(allowed))
        raise TypeError(f"{name} must be {expected}, got {tensor.dtype}")


def _check_device(name: str, tensor: Tensor, q: Tensor) -> None:
    if tensor.device != q.device:
        raise ValueError(f"{name} must be on q's device, {q.device}, got {tensor.device}")


def _check_qkv(q: Tensor, k: Tensor, v: Tensor) -> None:
    check_dtype("q", q, FLOATS)
    if not q.dtype == k.dtype == v.dtype:
        raise TypeError(f"q, k and v must have one dtype, got {q.dtype}, {k.dtype} and {v.dtype}")
    _check_device("k", k, q)
    _check_device("v", v, q)

    q_shape, k_shape, v_shape = q.shape, k.shape, v.shape
    if min(len(q_shape), len(k_shape), len(v_shape)) < 3:
        rule = "q, k and v must each be [..., length, heads, head size]"
    elif q_shape[:-3] != k_shape[:-3]:
        rule = "q and k must have the same batch dimensions"
    elif k_shape[:-1] != v_shape[:-1]:
        rule = "k and v must have the same batch dimensions, length and heads"
    elif q_shape[-1] != k_shape[-1]:
        rule = "q and k must have the same head size"
    elif (q_shape[-2] % k_shape[-2] if k_shape[-2] else q_shape[-2]) != 0:
        rule = "q's heads (dimension -2) must be a multiple of k's"
    else:
        return
    raise ValueError(f"{rule}, got q {list(q_shape)}, k {list(k_shape)} and v {list(v_shape)}")


def _fit(
    name: str,
    tensor: Tensor | None,
    q: Tensor,
    dtypes: Collection[torch.dtype],
    *,
    loose: Sequence[int],
    exact: Sequence[int] = (),
) -> Tensor | None:
    """Gives `tensor` the rank of `[*loose, *exact]`. It may broadcast over the `loose` sizes."""
    if tensor is None:
        return None
    check_dtype(name, tensor, dtypes)
    _check_device(name, tensor, q)
    missing = len(loose) + len(exact) - tensor.dim()
    shape = (1,) * missing + tuple(tensor.shape)
    if (
        not 0 <= missing <= len(loose)
        or shape[len(loose) :] != tuple(exact)
        or any(size != full and size != 1 for size, full in zip(shape, loose, strict=False))
    ):
        last = f" with a last dimension of {exact[0]}" if exact else ""
        expected = f"{[*loose, *exact]}{last}"
        raise ValueError(f"{name} must broadcast to {expected}, got {list(tensor.shape)}")
    return tensor[(None,) * missing] if missing else tensor


def _check_lengths(name: str, lengths: Tensor | None, q: Tensor) -> None:
    if lengths is None:
        return
    check_dtype(name, lengths, _INDICES)
    if not lengths.is_cpu:
        _check_device(name, lengths, q)
    if lengths.shape != q.shape[:-3]:
        raise ValueError(
            f"{name} must have the batch's shape, {list(q.shape[:-3])}, got {list(lengths.shape)}"
        )


def autocast(*tensors: Tensor) -> Sequence[Tensor]:
    """Casts as PyTorch's matrix products do."""
    device = tensors[0].device.type
    if not torch.amp.is_autocast_available(device) or not torch.is_autocast_enabled(device):
        return tensors
    dtype = torch.get_autocast_dtype(device)
    return [t.to(dtype) if t.dtype in FLOATS[:3] else t for t in tensors]


def _autocast_bias(bias: Tensor) -> Tensor:
    if bias.dtype not in FLOATS[:2]:
        return bias
    # The other 16-bit type would lose range or digits.
    return bias if autocast(bias.new_empty(0))[0].dtype == bias.dtype else bias.float()


def _options(
    q: Tensor,
    causal: bool,
    top_left: bool,
    window: Sequence[int],
    scale: float | None,
    softcap: float,
    dropout_p: float,
    arch: int,
) -> Options:
    if scale is None:
        if q.shape[-1] == 0:
            raise ValueError("scale must be given when the head size is 0")
        scale = int(q.shape[-1]) ** -0.5
    largest = sys.float_info.max if q.dtype == torch.float64 else _FLOAT32_MAX
    if not abs(scale) <= largest:
        raise ValueError(f"scale must be finite, got {scale}")
    if not 0 <= softcap <= largest:
        raise ValueError(f"softcap must be finite and not negative, got {softcap}")
    if not 0 <= dropout_p <= 1:
        raise ValueError(f"dropout_p must be in [0, 1], got {dropout_p}")
    left, right = _pair("window", window, "(left, right)")
    if left < OPEN or right < OPEN:
        raise ValueError(f"window sides must be at least 0, or -1 for open, got {(left, right)}")
    return Options(
        scale, top_left, left, 0 if causal or top_left else right, softcap, dropout_p, arch
    )


def describe(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    top_left: bool = False,
    window: Sequence[int] | None = None,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    q_lengths: Tensor | None = None,
    kv_lengths: Tensor | None = None,
    q_segment_ids: Tensor | None = None,
    kv_segment_ids: Tensor | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
    arch: int = 0,
) -> tuple[Operands, Options]:
    """The problem behind the operator's arguments, still without a dropout seed."""
    q, k, v = autocast(q, k, v)
    if bias is not None and bias.dtype != q.dtype:
        bias = _autocast_bias(bias)
    _check_qkv(q, k, v)
    window = (OPEN, OPEN) if window is None else window
    options = _options(
        q, causal, top_left, window, scale, softcap or 0.0, dropout_p, arch or chosen_arch()
    )
    _check_lengths("q_lengths", q_lengths, q)
    _check_lengths("kv_lengths", kv_lengths, q)
    if mask is not None and mask.is_floating_point():
        raise TypeError(
            f"mask must be bool or integer, got {mask.dtype}: "
            "pass mask=m != 0 for a 0/1 mask, or bias=m for an additive one"
        )
    if (q_segment_ids is None) != (kv_segment_ids is None):
        raise ValueError("q_segment_ids and kv_segment_ids must be given together")

    *batch, queries, heads, _ = q.shape
    keys = k.shape[-3]
    scores = (*batch, heads, queries, keys)
    if sinks is not None and sinks.shape != (heads,):
        raise ValueError(f"sinks must have one entry per head, [{heads}], got {list(sinks.shape)}")
    operands = Operands(
        q,
        k,
        v,
        _fit("bias", bias, q, (q.dtype, torch.float32), loose=scores),
        _fit("alibi_slopes", alibi_slopes, q, FLOATS, loose=batch, exact=(heads,)),
        _fit("sinks", sinks, q, FLOATS, loose=batch, exact=(heads,)),
        _fit("mask", mask, q, (torch.bool, *_INTEGERS), loose=scores),
        _fit("segment_ids of queries", q_segment_ids, q, _INTEGERS, loose=batch, exact=(queries,)),
        _fit("segment_ids of keys", kv_segment_ids, q, _INTEGERS, loose=batch, exact=(keys,)),
        q_lengths,
        kv_lengths,
    )
    return operands, options
