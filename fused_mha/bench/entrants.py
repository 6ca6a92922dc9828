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

from .. import attention, scaled_dot_product_attention
from . import interleaved
from .cases import Case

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


def _heads_first(function: Callable[..., Any], **options: Any) -> Attend:
    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return function(*(t.transpose(1, 2) for t in (q, k, v)), **options).transpose(1, 2)

    return attend


def _ours(case: Case, device: torch.device) -> Attend:
    return partial(attention, causal=case.causal)


def _sdpa(function: Callable[..., Tensor], case: Case, device: torch.device) -> Attend:
    options: dict[str, Any] = {"enable_gqa": case.heads != case.kv_heads}
    if case.causal and case.queries != case.keys:
        bias = importlib.import_module("torch.nn.attention.bias")
        options["attn_mask"] = bias.causal_lower_right(case.queries, case.keys)
    else:
        options["is_causal"] = case.causal
    return _heads_first(function, **options)


def _sdpa_backend(backend: SDPBackend, case: Case, device: torch.device) -> Attend:
    return sdpa_kernel(backend)(_sdpa(F.scaled_dot_product_attention, case, device))


def _flex(mode: str | None, case: Case, device: torch.device) -> Attend:
    flex = importlib.import_module("torch.nn.attention.flex_attention")
    shift, block_mask = case.keys - case.queries, None
    if case.causal:
        block_mask = flex.create_block_mask(
            lambda b, h, i, j: j <= i + shift, None, None, case.queries, case.keys, device=device
        )
    torch.compiler.reset()  # Past its limit of shapes, compile would run the slow eager form.
    compiled = torch.compile(flex.flex_attention, mode=mode, dynamic=False)
    return _heads_first(compiled, block_mask=block_mask, enable_gqa=case.heads != case.kv_heads)


def _fa3(module: str, pack_gqa: bool | None, case: Case, device: torch.device) -> Attend:
    function = importlib.import_module(module).flash_attn_func
    return partial(function, causal=case.causal, pack_gqa=pack_gqa)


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
        Entrant("SDPA", partial(_sdpa, F.scaled_dot_product_attention)),
        Entrant("cuDNN", partial(_sdpa_backend, SDPBackend.CUDNN_ATTENTION), needs_gpu=True),
        Entrant("FA2", partial(_sdpa_backend, SDPBackend.FLASH_ATTENTION), needs_gpu=True),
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
    ]
    # FlashAttention-3 built from source, or else the fa3-fwd wheel, which has its forward only.
    for module, trains in (("flash_attn_interface", True), ("fa3_fwd_interface", False)):
        if importlib.util.find_spec(module):
            return entrants + [
                Entrant(name, partial(_fa3, module, pack_gqa), trains=trains, needs_gpu=True)
                for name, pack_gqa in (("FA3", False), ("FA3 packed", True))
            ]
    return entrants
