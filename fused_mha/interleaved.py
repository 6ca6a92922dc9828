"""Attention and its two products on interleaved, time-major projections, as MXNet lays them out."""

from typing import Any

from torch import Tensor

from . import _ops
from ._arguments import require_bool, require_integer, require_tensor
from ._keywords import op_keywords
from ._ops import products
from .arch import chosen_arch


def _product(name: str, heads: int, **tensors: Tensor) -> Tensor:
    for argument, tensor in tensors.items():
        require_tensor(argument, tensor)
    heads = require_integer("heads", heads)
    return products.OPERATORS[name](*tensors.values(), heads, arch=chosen_arch())


def interleaved_matmul_selfatt_qk(queries_keys_values: Tensor, heads: int) -> Tensor:
    """The scores of self-attention, scaled by `D ** -0.5`.

    Args:
        queries_keys_values: `[S, B, H * 3 * D]`, where each head holds q, k and v in turn.
        heads: `H`.

    Returns:
        `[B * H, S, S]`, with item `b`'s head `h` at `b * H + h`.

    Example:
        >>> import torch
        >>> interleaved_matmul_selfatt_qk(torch.randn(10, 2, 4 * 3 * 8), heads=4).shape
        torch.Size([8, 10, 10])
    """
    return _product("selfatt_qk", heads, queries_keys_values=queries_keys_values)


def interleaved_matmul_selfatt_valatt(
    queries_keys_values: Tensor, attention: Tensor, heads: int
) -> Tensor:
    """Weighs the values of `[S, B, H * 3 * D]` by `[B * H, S, S]`, and gives `[S, B, H * D]`.

    Example:
        >>> import torch
        >>> qkv = torch.randn(10, 2, 4 * 3 * 8)
        >>> weights = interleaved_matmul_selfatt_qk(qkv, 4).softmax(-1)
        >>> interleaved_matmul_selfatt_valatt(qkv, weights, 4).shape
        torch.Size([10, 2, 32])
    """
    return _product(
        "selfatt_valatt", heads, queries_keys_values=queries_keys_values, attention=attention
    )


def interleaved_matmul_encdec_qk(queries: Tensor, keys_values: Tensor, heads: int) -> Tensor:
    """The scores of cross-attention, `[B * H, Sq, Sk]`, scaled by `D ** -0.5`.

    Args:
        queries: `[Sq, B, H * D]`.
        keys_values: `[Sk, B, H * 2 * D]`, where each head holds k and v in turn.
        heads: `H`.
    """
    return _product("encdec_qk", heads, queries=queries, keys_values=keys_values)


def interleaved_matmul_encdec_valatt(keys_values: Tensor, attention: Tensor, heads: int) -> Tensor:
    """Weighs the values of `[Sk, B, H * 2 * D]` by `[B * H, Sq, Sk]`, giving `[Sq, B, H * D]`."""
    return _product("encdec_valatt", heads, keys_values=keys_values, attention=attention)


def _attend(q: Tensor, kv: Tensor | None, heads: int, options: dict[str, Any]) -> Any:
    return_lse = require_bool("return_lse", options.pop("return_lse", False))
    heads = require_integer("heads", heads)
    out, lse = _ops.interleaved_attention(q, kv, heads, **op_keywords(**options))
    return (out, lse) if return_lse else out


def interleaved_self_attention(qkv: Tensor, heads: int, **options: Any) -> Any:
    """Scores, softmax and values in one step, with no copy of `qkv` or of its gradient.

    Args:
        qkv: `[S, B, H * 3 * D]`, where each head holds q, k and v in turn.
        heads: `H`.
        **options: Those of `attention`, with the same shapes: a mask is `[B, H, S, S]`.

    Returns:
        `[S, B, H * D]`, or that and the log-sum-exp, `[B, H, S]`.

    Example:
        >>> import torch
        >>> interleaved_self_attention(torch.randn(10, 2, 4 * 3 * 8), 4, causal=True).shape
        torch.Size([10, 2, 32])
    """
    require_tensor("qkv", qkv)
    return _attend(qkv, None, heads, options)


def interleaved_encdec_attention(q: Tensor, kv: Tensor, heads: int, **options: Any) -> Any:
    """`interleaved_self_attention` for `q`, `[Sq, B, H * D]`, and `kv`, `[Sk, B, H * 2 * D]`."""
    require_tensor("q", q)
    require_tensor("kv", kv)
    return _attend(q, kv, heads, options)
