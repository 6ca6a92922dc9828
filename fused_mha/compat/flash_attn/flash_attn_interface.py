"""The attention functions. The packed forms write one gradient, with no copy."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ... import _ops
from ..._arguments import require_pair, require_tensor
from ..._keywords import op_keywords
from . import _cache


def _keywords(
    dropout_p: float,
    scale: float | None,
    causal: bool,
    window: Sequence[int],
    softcap: float,
    slopes: Tensor | None,
) -> dict[str, Any]:
    left, right = require_pair("window_size", window, "(left, right)")
    return op_keywords(
        dropout_p=dropout_p,
        scale=scale,
        causal=True if causal else False,  # noqa: SIM210 - unlike bool(), this makes compile decide
        window=(max(left, -1), max(right, -1)),
        softcap=softcap,
        alibi_slopes=slopes,
    )


def _attend(
    operator: Callable[..., Any],
    tensors: Sequence[Tensor | None],
    keywords: dict[str, Any],
    deterministic: bool,
    return_attn_probs: bool,
) -> Any:
    require_tensor("q", tensors[0])
    if return_attn_probs and keywords.get("dropout_p", 0) > 0:
        raise NotImplementedError("return_attn_probs with dropout: the probabilities are not kept")
    out, lse = operator(*tensors, **keywords, deterministic=bool(deterministic))
    return (out, lse, out.new_empty(0)) if return_attn_probs else out


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """On `[B, S, H, D]`. `return_attn_probs` adds the log-sum-exp, and an empty tensor."""
    keywords = _keywords(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _attend(_ops.attention, (q, k, v), keywords, deterministic, return_attn_probs)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`kv` is `[B, Sk, 2, Hkv, D]`."""
    keywords = _keywords(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _attend(_ops.stacked_attention, (q, kv), keywords, deterministic, return_attn_probs)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`qkv` is `[B, S, 3, H, D]`."""
    keywords = _keywords(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _attend(_ops.stacked_attention, (qkv, None), keywords, deterministic, return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """On `[total, H, D]`. With `block_table`, `k` and `v` are pages."""
    keywords = _keywords(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    operator = _ops.varlen_attention if block_table is None else _ops.paged_attention
    tensors = [q, k, v, cu_seqlens_q, cu_seqlens_k]
    if block_table is not None:
        tensors[3:] = block_table, cu_seqlens_k.diff(), cu_seqlens_q
    return _attend(operator, tensors, keywords, deterministic, return_attn_probs)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`kv` is `[total, 2, Hkv, D]`."""
    keywords = _keywords(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    tensors = q, kv, cu_seqlens_q, cu_seqlens_k
    return _attend(_ops.stacked_attention, tensors, keywords, deterministic, return_attn_probs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`qkv` is `[total, 3, H, D]`."""
    keywords = _keywords(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    tensors = qkv, None, cu_seqlens, cu_seqlens
    return _attend(_ops.stacked_attention, tensors, keywords, deterministic, return_attn_probs)


@torch.no_grad()
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Writes `k` and `v` into the cache from `cache_seqlens` on, and attends to it all.

    `cache_seqlens` does not count them, and is left as it is. `num_splits` is a hint, and not used.
    """
    if cache_leftpad is not None:
        raise NotImplementedError("cache_leftpad: call fused_mha.attention with a mask of keys")
    if cache_batch_idx is not None and block_table is not None:
        raise ValueError("cache_batch_idx and block_table exclude each other")
    if (k is None) != (v is None) or (k is not None and cache_seqlens is None):
        raise ValueError("k and v come together, and with cache_seqlens")
    if (rotary_cos is None) != (rotary_sin is None) or (rotary_cos is not None and k is None):
        raise ValueError("rotary_cos and rotary_sin come together, and with k and v")
    keywords = _keywords(0.0, softmax_scale, causal, window_size, softcap, alibi_slopes)
    # An item's row of a flat cache is one long page.
    table = block_table if cache_batch_idx is None else cache_batch_idx[:, None]
    batch, queries = q.shape[:2]
    if cache_seqlens is None:
        cache_seqlens = k_cache.shape[1] * (1 if table is None else table.shape[1])
    if not isinstance(cache_seqlens, Tensor):
        cache_seqlens = torch.full((batch,), cache_seqlens, device=q.device)

    lengths, new = cache_seqlens, 0 if k is None else k.shape[1]
    if k is not None and v is not None:
        if rotary_cos is not None and rotary_sin is not None:
            rotary = rotary_cos, rotary_sin, rotary_interleaved
            steps = queries if causal or max(window_size) >= 0 else 1
            q = _cache.rotate(q, _cache.positions(lengths, steps), *rotary)
            k = _cache.rotate(k, _cache.positions(lengths, new), *rotary)
        _cache.write(k_cache, v_cache, table, lengths, k, v)
        lengths = lengths + new
    if queries > max(new, 1):  # Even if that leaves the first queries without a key.
        keywords["q_lengths"] = torch.full_like(lengths, queries)

    if table is None:
        flat = k_cache[:batch], v_cache[:batch]
        out, lse = _ops.attention(q, *flat, kv_lengths=lengths, **keywords)
    else:
        out, lse = _ops.paged_attention(q, k_cache, v_cache, table, lengths, None, **keywords)
    return (out, lse) if return_softmax_lse else out
