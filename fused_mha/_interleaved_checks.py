"""Checks tensors that hold several of q, k and v, and describes attention on them."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ._arguments import FLOATS, check_dtype
from ._checks import autocast, describe, describe_packed
from ._problem import Operands, Options

_SLOTS = {"queries_keys_values": 3, "qkv": 3, "keys_values": 2, "kv": 2, "queries": 1, "q": 1}


def check_tensors(tensors: Mapping[str, Tensor], heads: int) -> None:
    """Each is known by its argument's name."""
    if heads < 1:
        raise ValueError(f"heads must be at least 1, got {heads}")
    (first_name, first), *_ = tensors.items()
    check_dtype(first_name, first, FLOATS)
    for name, tensor in tensors.items():
        check_dtype(name, tensor, (first.dtype,))
        if tensor.device != first.device:
            raise ValueError(
                f"{name} must be on {first_name}'s device, {first.device}, got {tensor.device}"
            )
        if name == "attention":
            _check_attention(tensor, first_name, first, heads)
        else:
            _check_projection(name, tensor, first_name, first, heads)


def _check_projection(
    name: str, tensor: Tensor, first_name: str, first: Tensor, heads: int
) -> None:
    slots = _SLOTS[name]
    width = f"heads * {slots} * D" if slots > 1 else "heads * D"
    if tensor.dim() != 3:
        raise ValueError(f"{name} must be [length, batch, {width}], got {list(tensor.shape)}")
    if tensor.shape[2] % (heads * slots):
        raise ValueError(
            f"{name}'s width must be {width}, but {tensor.shape[2]} is not a multiple of "
            f"{heads * slots} (heads={heads})"
        )
    if tensor.shape[1] != first.shape[1]:
        raise ValueError(
            f"{first_name} and {name} must have the same batch (dimension 1), "
            f"got {first.shape[1]} and {tensor.shape[1]}"
        )
    size, first_size = (
        t.shape[2] // (heads * _SLOTS[n]) for n, t in ((name, tensor), (first_name, first))
    )
    if size != first_size:
        raise ValueError(
            f"{first_name} and {name} must have the same head size, but with heads={heads} their "
            f"widths {first.shape[2]} and {tensor.shape[2]} give {first_size} and {size}"
        )


def _check_attention(attention: Tensor, packed_name: str, packed: Tensor, heads: int) -> None:
    keys, batch, _ = packed.shape
    is_self = _SLOTS[packed_name] == 3
    queries = keys if is_self or attention.dim() != 3 else attention.shape[1]
    if attention.shape != (batch * heads, queries, keys):
        raise ValueError(
            f"attention must be [batch * heads, queries, keys] = "
            f"[{batch * heads}, {keys if is_self else 'queries'}, {keys}], "
            f"got {list(attention.shape)}"
        )


def describe_interleaved(
    q: Tensor, kv: Tensor | None, heads: int, **keywords: Any
) -> tuple[Operands, Options]:
    """Without `kv`, `q` holds all three. The operands are views, and so are their gradients."""
    names = ("qkv",) if kv is None else ("q", "kv")
    tensors = autocast(q) if kv is None else autocast(q, kv)
    check_tensors(dict(zip(names, tensors, strict=True)), heads)
    views = [t.unflatten(2, (heads, t.shape[2] // heads)).transpose(0, 1) for t in tensors]
    packed = _SLOTS[names[-1]]
    keys = views[-1][..., : views[-1].shape[-1] // packed]
    operands, options = describe(keys if kv is None else views[0], keys, keys, **keywords)
    return operands._replace(q=views[0], k=views[-1], v=views[-1]), options._replace(packed=packed)


def describe_stacked(
    q: Tensor,
    kv: Tensor | None,
    q_offsets: Tensor | None = None,
    kv_offsets: Tensor | None = None,
    **keywords: Any,
) -> tuple[Operands, Options]:
    """`kv` is `[..., Sk, 2, Hkv, D]`. Without it, `q` is `[..., S, 3, H, D]`."""
    tensors = autocast(q) if kv is None else autocast(q, kv)
    name, stack = "qkv" if kv is None else "kv", tensors[-1]
    if stack.dim() < 4 or stack.shape[-3] != _SLOTS[name]:
        raise ValueError(
            f"{name} must be [..., length, {_SLOTS[name]}, heads, head size], "
            f"got {list(stack.shape)}"
        )
    keys, holder = stack.select(-3, 0), stack.flatten(-3, -2)
    qkv = keys if kv is None else tensors[0], keys, keys
    if q_offsets is None or kv_offsets is None:
        operands, options = describe(*qkv, **keywords)
    else:
        operands, options = describe_packed(*qkv, q_offsets, kv_offsets, **keywords)
    operands = operands._replace(q=holder if kv is None else qkv[0], k=holder, v=holder)
    return operands, options._replace(packed=_SLOTS[name], packed_dim=-2)
