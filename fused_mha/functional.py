"""Attention on `[..., length, heads, head size]` tensors, and the merging of partial results."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from . import _ops
from ._arguments import require_bool, require_tensor
from ._backends import merge
from ._keywords import op_keywords
from ._problem import accumulator_dtype
from .masks import PreparedMask


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool | Literal["top_left"] = False,
    window: tuple[int | None, int | None] | None = None,
    mask: Tensor | PreparedMask | None = None,
    bias: Tensor | None = None,
    q_lengths: Tensor | None = None,
    kv_lengths: Tensor | None = None,
    segment_ids: Tensor | tuple[Tensor, Tensor] | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
    return_lse: bool = False,
) -> Any:
    """Exact softmax attention. Every option combines with every other.

    Query `i` lines up with key `i + shift`, where `shift` puts the last query on the last key. A
    query that sees no key gives zeros.

    Args:
        q: `[..., Sq, H, D]`, with any strides.
        k: `[..., Sk, Hkv, D]`, where `Hkv` divides `H`.
        v: `[..., Sk, Hkv, Dv]`.
        causal: Hide keys after `i + shift`. `"top_left"` also makes `shift` 0.
        window: `(left, right)`: see only keys from `i + shift - left` to `i + shift + right`.
            `None` or -1 leaves a side open.
        mask: Bool or integer, broadcast to `[..., H, Sq, Sk]`. Zero hides a key. Or a CSR
            tensor, whose stored entries are visible; or the result of `prepare_mask`.
        bias: Added to the scores, broadcast like `mask`; float32 or `q`'s dtype.
        q_lengths: `[...]`. Later rows are padding: they may hold anything and give zeros.
        kv_lengths: `[...]`, likewise. Without `q_lengths`, `shift` is never negative.
        segment_ids: Integer `[..., S]`, or a (query, key) pair. Unequal ids hide a key.
        scale: Multiplies the scores; by default `D ** -0.5`.
        softcap: Scores become `softcap * tanh(scores / softcap)`, before the bias.
        alibi_slopes: `[H]` or `[..., H]`: subtracts `slope * abs(i + shift - j)`.
        sinks: `[H]`: one more logit per head, in the softmax's denominator only.
        dropout_p: The share of probabilities to drop.
        return_lse: Also return the log-sum-exp of each row, `[..., H, Sq]`.

    Returns:
        The output, `[..., Sq, H, Dv]`, or `(output, lse)`.

    Example:
        >>> q = torch.randn(2, 128, 8, 64)
        >>> k, v = torch.randn(2, 2, 128, 2, 64)
        >>> attention(q, k, v, causal=True, window=(31, 0)).shape
        torch.Size([2, 128, 8, 64])
    """
    require_tensor("q", q)
    require_tensor("k", k)
    require_tensor("v", v)
    return_lse = require_bool("return_lse", return_lse)
    keywords = op_keywords(
        causal=causal,
        window=window,
        mask=mask,
        bias=bias,
        q_lengths=q_lengths,
        kv_lengths=kv_lengths,
        segment_ids=segment_ids,
        scale=scale,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        sinks=sinks,
        dropout_p=dropout_p,
    )
    out, lse = _ops.attention(q, k, v, **keywords)
    return (out, lse) if return_lse else out


def merge_attention(
    outputs: Sequence[Tensor] | Tensor, lses: Sequence[Tensor] | Tensor
) -> tuple[Tensor, Tensor]:
    """Combines attention over disjoint sets of keys into attention over all of them.

    Args:
        outputs: One `[..., Sq, H, Dv]` per set of keys, in a sequence or stacked in front.
        lses: Their log-sum-exps, each `[..., H, Sq]`. Rows at `-inf` count for nothing.

    Returns:
        The output and its log-sum-exp.

    Example:
        >>> q, k, v = torch.randn(3, 2, 16, 4, 8)
        >>> early, early_lse = attention(q, k[:, :9], v[:, :9], return_lse=True)
        >>> late, late_lse = attention(q, k[:, 9:], v[:, 9:], return_lse=True)
        >>> out, lse = merge_attention([early, late], [early_lse, late_lse])
        >>> torch.allclose(out, attention(q, k, v), atol=1e-6)
        True
    """
    outputs, lses = _parts("outputs", outputs), _parts("lses", lses)
    if len(outputs) != len(lses):
        raise ValueError(f"outputs and lses must be as many, got {len(outputs)} and {len(lses)}")
    shape = outputs[0].shape
    if len(shape) < 3 or lses[0].shape != (*shape[:-3], shape[-2], shape[-3]):
        raise ValueError(
            "outputs must be [..., Sq, H, Dv] and lses [..., H, Sq], "
            f"got {list(shape)} and {list(lses[0].shape)}"
        )
    if outputs[0].device != lses[0].device:
        raise ValueError(f"outputs are on {outputs[0].device}, but lses on {lses[0].device}")

    shares, lse, _ = merge.shares(torch.stack(lses).to(accumulator_dtype(lses[0])))
    parts = [o.masked_fill(share == 0, 0) * share for o, share in zip(outputs, shares, strict=True)]
    return sum(parts[1:], parts[0]).to(outputs[0].dtype), lse


def _parts(name: str, parts: Sequence[Tensor] | Tensor) -> list[Tensor]:
    if not isinstance(parts, (Tensor, Sequence)):
        raise TypeError(f"{name} must be a sequence of tensors, got {type(parts).__name__}")
    if len(parts) == 0:
        raise ValueError(f"{name} must have at least one entry")
    first = parts[0]
    for part in parts:
        require_tensor(f"each of {name}", part)
        if not part.is_floating_point() or part.dtype != first.dtype:
            raise TypeError(f"{name} must have one float dtype, got {first.dtype} and {part.dtype}")
        if part.shape != first.shape or part.device != first.device:
            raise ValueError(
                f"{name} must have one shape and device, got {list(first.shape)} on {first.device} "
                f"and {list(part.shape)} on {part.device}"
            )
    return list(parts)
