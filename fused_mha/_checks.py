"""Checks the arguments of an attention call, and turns them into `Operands` and `Options`."""

import sys
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from . import _csr, _tile_map
from ._arguments import (
    FLOATS,
    INDICES,
    INTEGERS,
    broadcasts,
    check_dtype,
    check_mask_dtype,
    require_csr,
    require_pair,
)
from ._problem import ENTRY_LISTS, OPEN, PARTIAL_TILES, TILES, Operands, Options
from .arch import chosen_arch

_FLOAT32_MAX = torch.finfo(torch.float32).max


def check_device(name: str, tensor: Tensor, q: Tensor) -> None:
    if tensor.device != q.device:
        raise ValueError(f"{name} must be on q's device, {q.device}, got {tensor.device}")


def check_qkv(q: Tensor, k: Tensor, v: Tensor) -> None:
    check_dtype("q", q, FLOATS)
    if not q.dtype == k.dtype == v.dtype:
        raise TypeError(f"q, k and v must have one dtype, got {q.dtype}, {k.dtype} and {v.dtype}")
    check_device("k", k, q)
    check_device("v", v, q)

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
    check_device(name, tensor, q)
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


def _fit_table(
    table: Tensor,
    details: Tensor | None,
    shape: Sequence[int] | None,
    kind: int,
    q: Tensor,
    scores: Sequence[int],
) -> Tensor | None:
    if details is None or shape is None or not TILES <= kind <= PARTIAL_TILES:
        raise ValueError("mask_table needs mask_details, mask_shape and a mask_kind from 0 to 3")
    check_device("mask", details, q)
    check_dtype("mask_details", details, (torch.int32,))
    # A rule has a batch, even where q has none.
    if len(shape) == len(scores) + 1 and shape[0] == 1:
        shape, table = shape[1:], table[0]
    if not broadcasts(shape, scores):
        raise ValueError(f"mask must broadcast to {list(scores)}, got {list(shape)}")
    if kind == ENTRY_LISTS:
        if details.dim() != 2 or details.shape[0] != 2:
            raise ValueError(f"mask_details must be [2, entries], got {list(details.shape)}")
        exact = (scores[-2] + scores[-1] + 2,)
        return _fit("mask", table, q, (torch.int64,), loose=(*scores[:-2], 1), exact=exact)
    if details.shape[1:] != _tile_map.BITMAP_SHAPE:
        raise ValueError(f"mask_details must be [n, 2, 128], got {list(details.shape)}")
    grid = _tile_map.grid(*scores[-2:])
    return _fit("mask", table, q, (torch.int32,), loose=(*scores[:-2], *grid))


def _check_lengths(name: str, lengths: Tensor | None, q: Tensor) -> None:
    if lengths is None:
        return
    check_dtype(name, lengths, INDICES)
    if not lengths.is_cpu:
        check_device(name, lengths, q)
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
    left, right = require_pair("window", window, "(left, right)")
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
    deterministic: bool = False,
    mask_table: Tensor | None = None,
    mask_details: Tensor | None = None,
    mask_shape: Sequence[int] | None = None,
    mask_kind: int = TILES,
) -> tuple[Operands, Options]:
    """The problem behind the operator's arguments, still without a dropout seed."""
    q, k, v = autocast(q, k, v)
    if bias is not None and bias.dtype != q.dtype:
        bias = _autocast_bias(bias)
    check_qkv(q, k, v)
    window = (OPEN, OPEN) if window is None else window
    options = _options(
        q, causal, top_left, window, scale, softcap or 0.0, dropout_p, arch or chosen_arch()
    )
    if deterministic:
        options = options._replace(deterministic=True)
    _check_lengths("q_lengths", q_lengths, q)
    _check_lengths("kv_lengths", kv_lengths, q)
    if (q_segment_ids is None) != (kv_segment_ids is None):
        raise ValueError("q_segment_ids and kv_segment_ids must be given together")

    *batch, queries, heads, _ = q.shape
    keys = k.shape[-3]
    scores = (*batch, heads, queries, keys)
    if mask is not None and mask.layout != torch.strided:
        require_csr("mask", mask)
        check_device("mask", mask, q)
        if mask_table is not None:
            raise ValueError("a sparse mask takes the place of mask_table")
        analysis = _csr.analyse(mask, _csr.pattern_shape(mask, scores), q.device)
        mask, (mask_table, mask_details, mask_shape, mask_kind) = None, analysis
    if mask is not None:
        check_mask_dtype("mask", mask)
    if sinks is not None and sinks.shape != (heads,):
        raise ValueError(f"sinks must have one entry per head, [{heads}], got {list(sinks.shape)}")
    operands = Operands(
        q,
        k,
        v,
        _fit("bias", bias, q, (q.dtype, torch.float32), loose=scores),
        _fit("alibi_slopes", alibi_slopes, q, FLOATS, loose=batch, exact=(heads,)),
        _fit("sinks", sinks, q, FLOATS, loose=batch, exact=(heads,)),
        _fit("mask", mask, q, (torch.bool, *INTEGERS), loose=scores),
        _fit("segment_ids of queries", q_segment_ids, q, INTEGERS, loose=batch, exact=(queries,)),
        _fit("segment_ids of keys", kv_segment_ids, q, INTEGERS, loose=batch, exact=(keys,)),
        q_lengths,
        kv_lengths,
    )
    if mask_table is not None:
        table = _fit_table(mask_table, mask_details, mask_shape, mask_kind, q, scores)
        operands = operands._replace(mask_table=table, mask_details=mask_details)
        options = options._replace(mask_kind=mask_kind)
    return operands, options


def describe_packed(
    q: Tensor, k: Tensor, v: Tensor, q_offsets: Tensor, kv_offsets: Tensor, **keywords: Any
) -> tuple[Operands, Options]:
    if not q.dim() == k.dim() == v.dim() == 3:
        raise ValueError(
            "q, k and v must each be [total length, heads, head size], "
            f"got q {list(q.shape)}, k {list(k.shape)} and v {list(v.shape)}"
        )
    for name, offsets in (("cu_seqlens_q", q_offsets), ("cu_seqlens_k", kv_offsets)):
        check_dtype(name, offsets, INDICES)
        if not offsets.is_cpu:
            check_device(name, offsets, q)
    if q_offsets.dim() != 1 or q_offsets.shape != kv_offsets.shape or q_offsets.shape[0] == 0:
        raise ValueError(
            "cu_seqlens_q and cu_seqlens_k must both be [sequences + 1], "
            f"got {list(q_offsets.shape)} and {list(kv_offsets.shape)}"
        )
    slopes = keywords.pop("alibi_slopes", None)
    operands, options = describe(q, k, v, **keywords)
    items = (q_offsets.shape[0] - 1,)
    slopes = _fit("alibi_slopes", slopes, q, FLOATS, loose=items, exact=(q.shape[1],))
    return operands._replace(
        alibi_slopes=slopes, q_offsets=q_offsets, kv_offsets=kv_offsets
    ), options
