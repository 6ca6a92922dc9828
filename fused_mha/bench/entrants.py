"""Ours and the peers. Each gets the best form of a case that it accepts, made before the timing."""

import importlib
import importlib.util
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from .. import attention, paged_attention, prepare_mask, scaled_dot_product_attention
from . import interleaved
from .cases import Case
from .patterns import Pattern

_DENSEST_GRAPH = 0.01
_PAGE_SIZE = 16

Attend = Callable[..., Tensor]
"""Takes a case's inputs. For attention, they and the result are `[B, S, H, D]`."""


@dataclass(frozen=True)
class Entrant:
    name: str
    prepare: Callable[[Case, torch.device], Attend]
    is_peer: bool = True
    trains: bool = True
    needs_gpu: bool = False
    groups_heads: bool = True  # If not, it gets K and V with their heads repeated.
    packs: bool = False  # It gets documents and left-padded items as `[total, H, D]`.
    waits: bool = False  # For the GPU, so it cannot be captured, and its host time counts.


def _refuse(case: Case, *features: str) -> None:
    if used := [feature for feature in features if getattr(case, feature)]:
        raise NotImplementedError(f"it takes no {used[0].removeprefix('has_')}")


def _heads_first(function: Callable[..., Any]) -> Attend:
    def attend(q: Tensor, k: Tensor, v: Tensor, *bias: Tensor) -> Tensor:
        return function(*(t.transpose(1, 2) for t in (q, k, v)), *bias).transpose(1, 2)

    return attend


def _ours(case: Case, device: torch.device) -> Attend:
    pattern = Pattern(case, device)
    options: dict[str, Any] = {
        "causal": case.causal,
        "softcap": case.softcap,
        "dropout_p": case.dropout_p,
    }
    if case.window:
        options["window"] = (case.window - 1, 0)
    if case.pattern == "pad":
        options["kv_lengths"] = pattern.lengths
    elif case.family == "sparse":
        options["mask"] = prepare_mask(pattern.csr(), pattern.shape)
    elif case.pattern:
        options["mask"] = prepare_mask(pattern.rule, pattern.shape, device=device)
    return lambda q, k, v, bias=None: attention(q, k, v, bias=bias, **options)


def _csr(case: Case, device: torch.device) -> Tensor:
    if case.family != "sparse":
        raise NotImplementedError("the case has no CSR mask")
    return Pattern(case, device).csr()


def _ours_raw_csr(case: Case, device: torch.device) -> Attend:
    return partial(attention, mask=_csr(case, device))


def _ours_paged(case: Case, device: torch.device) -> Attend:
    """The cache as shuffled pages."""
    if case.family != "decode":
        raise NotImplementedError("the case has no cache")
    count = case.batch * case.keys // _PAGE_SIZE
    lengths = (
        Pattern(case, device).lengths
        if case.pattern
        else torch.full((case.batch,), case.keys, device=device)
    )
    order = torch.randperm(count, generator=torch.Generator().manual_seed(0)).to(device)
    table = order.argsort().view(case.batch, -1).int()
    pools: list[Tensor] = []

    def attend(q: Tensor, *flat: Tensor) -> Tensor:
        if not pools:  # In the call that checks the result, which is not timed.
            pools.extend(t.view(count, _PAGE_SIZE, *t.shape[2:])[order] for t in flat)
        return paged_attention(q, pools[0], pools[1], table, lengths)

    return attend


def _edge_list(case: Case, device: torch.device) -> Attend:
    """As graph libraries do it, compiled."""
    pattern = _csr(case, device)
    if len(pattern) != case.queries or len(pattern.values()) > pattern.numel() * _DENSEST_GRAPH:
        raise NotImplementedError("the pattern is no sparse graph")
    i, j = pattern.to_sparse_coo().indices()

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        scores = (q[:, i].float() * k[:, j]).sum(-1) * case.head_size**-0.5
        least = scores.new_full(q.shape[:-1], -torch.inf)
        peak = least.scatter_reduce(1, i[None, :, None].expand_as(scores), scores.detach(), "amax")
        weights = (scores - peak[:, i]).exp()
        total = torch.zeros_like(peak).index_add(1, i, weights)
        out = weights.new_zeros(*q.shape[:-1], case.value_size)
        return (out.index_add(1, i, weights[..., None] * v[:, j]) / total[..., None]).to(q.dtype)

    torch.compiler.reset()
    return torch.compile(attend, dynamic=False)


def _sdpa(function: Callable[..., Tensor], case: Case, device: torch.device) -> Attend:
    """It has one argument for mask and bias, so a step includes making their sum."""
    _refuse(case, "softcap")
    options = {"enable_gqa": case.heads != case.kv_heads, "dropout_p": case.dropout_p}
    mask = None
    if case.pattern or case.window:
        mask = Pattern(case, device).dense()
    elif case.causal and case.queries != case.keys:
        bias = importlib.import_module("torch.nn.attention.bias")
        mask = bias.causal_lower_right(case.queries, case.keys)
    else:
        options["is_causal"] = case.causal

    def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> Tensor:
        if bias is not None and mask is not None:
            bias = torch.where(mask, bias, -torch.inf)
        return function(q, k, v, mask if bias is None else bias, **options)

    return _heads_first(attend)


def _sdpa_backend(backend: SDPBackend, case: Case, device: torch.device) -> Attend:
    return sdpa_kernel(backend)(_sdpa(F.scaled_dot_product_attention, case, device))


def _flex(mode: str | None, case: Case, device: torch.device) -> Attend:
    _refuse(case, "dropout_p")
    flex = importlib.import_module("torch.nn.attention.flex_attention")
    pattern, block_mask = Pattern(case, device), None
    if pattern.hides:
        sizes = *pattern.shape[:2], case.queries, case.keys
        block_mask = flex.create_block_mask(pattern.rule, *sizes, device=device)

    def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> Tensor:
        def change(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
            score = case.softcap * torch.tanh(score / case.softcap) if case.softcap else score
            return score if bias is None else score + bias[0, h, i, j]

        return flex.flex_attention(
            q, k, v, change, block_mask, enable_gqa=case.heads != case.kv_heads
        )

    torch.compiler.reset()  # Past its limit of shapes, compile would run the slow eager form.
    return _heads_first(torch.compile(attend, mode=mode, dynamic=False))


def _fa2_packed(case: Case, device: torch.device) -> Attend:
    _refuse(case, "has_bias", "softcap")
    if case.pattern not in ("leftpad", "docs"):
        raise NotImplementedError("there is nothing to pack")
    offsets = Pattern(case, device).packed()[1]
    sizes = offsets, offsets, *[int(offsets.diff().max())] * 2
    forward = torch.ops.aten._flash_attention_forward
    return lambda q, k, v: forward(q, k, v, *sizes, case.dropout_p, case.causal, False)[0]


def _fa3(module: str, pack_gqa: bool | None, case: Case, device: torch.device) -> Attend:
    _refuse(case, "has_bias", "dropout_p")
    interface, pattern = importlib.import_module(module), Pattern(case, device)
    sizes: tuple[Any, ...]
    options: dict[str, Any] = {"causal": case.causal, "pack_gqa": pack_gqa, "softcap": case.softcap}
    if case.window:
        options["window_size"] = (case.window - 1, 0)
    if case.family == "decode":
        lengths = pattern.lengths if case.pattern else None
        return partial(interface.flash_attn_with_kvcache, cache_seqlens=lengths, **options)
    if not case.pattern:
        return partial(interface.flash_attn_func, **options)
    if case.family == "sparse":
        raise NotImplementedError("it takes no mask")
    if case.pattern == "pad":
        sizes = None, None, case.queries, case.keys
        options["seqused_k"] = pattern.lengths
    else:
        offsets = pattern.packed()[1]
        sizes = offsets, offsets, *[int(offsets.diff().max())] * 2
    return lambda q, k, v: interface.flash_attn_varlen_func(q, k, v, *sizes, **options)


def _on_views(prepare: Callable[..., Attend], case: Case, device: torch.device) -> Attend:
    return interleaved.through_views(prepare(case, device), case)


def entrants_for(operation: str, autotune: bool) -> list[Entrant]:
    """Ours, and the installed peers."""
    if operation == "attention":
        return _attention_entrants(autotune)
    peers = [Entrant("cuBLAS", interleaved.batched_gemms)]
    if operation == "fused":
        peers = [
            replace(entrant, prepare=partial(_on_views, entrant.prepare))
            for entrant in _attention_entrants(autotune)
            if entrant.is_peer
        ]
    return [Entrant("fused_mha", interleaved.ours, is_peer=False), *peers]


def _attention_entrants(autotune: bool) -> list[Entrant]:
    entrants = [
        Entrant("fused_mha", _ours, is_peer=False),
        Entrant("fused_mha SDPA", partial(_sdpa, scaled_dot_product_attention), is_peer=False),
        Entrant("fused_mha raw CSR", _ours_raw_csr, is_peer=False, waits=True),
        Entrant("fused_mha paged", _ours_paged, is_peer=False),
        Entrant("SDPA", partial(_sdpa, F.scaled_dot_product_attention)),
        Entrant("cuDNN", partial(_sdpa_backend, SDPBackend.CUDNN_ATTENTION), needs_gpu=True),
        Entrant("FA2", partial(_sdpa_backend, SDPBackend.FLASH_ATTENTION), needs_gpu=True),
        Entrant("FA2 packed", _fa2_packed, needs_gpu=True, packs=True),
        Entrant(
            "efficient",
            partial(_sdpa_backend, SDPBackend.EFFICIENT_ATTENTION),
            needs_gpu=True,
            groups_heads=False,
        ),
        Entrant(
            "Flex",
            partial(_flex, "max-autotune-no-cudagraphs" if autotune else None),
            needs_gpu=True,
        ),
        Entrant("edge list", _edge_list, needs_gpu=True),
    ]
    # FlashAttention-3 built from source, or else the fa3-fwd wheel, which has its forward only.
    for module, trains in (("flash_attn_interface", True), ("fa3_fwd_interface", False)):
        if importlib.util.find_spec(module):
            return entrants + [
                Entrant(
                    name, partial(_fa3, module, pack_gqa), trains=trains, needs_gpu=True, packs=True
                )
                for name, pack_gqa in (("FA3", False), ("FA3 grouped", True))
            ]
    return entrants
