"""Entrants for the `interleaved` family, whose cases start from one `[S, B, H * 3 * D]` tensor."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import (
    interleaved_matmul_selfatt_qk,
    interleaved_matmul_selfatt_valatt,
    interleaved_self_attention,
)
from .cases import Case

Step = Callable[..., Tensor]


def ours(case: Case, device: torch.device) -> Step:
    functions: dict[str, Step] = {
        "qk": interleaved_matmul_selfatt_qk,
        "valatt": interleaved_matmul_selfatt_valatt,
        "fused": interleaved_self_attention,
    }
    return partial(functions[case.operation], heads=case.heads)


def through_views(attend: Step, case: Case) -> Step:
    """Gives an attention peer q, k and v as views."""

    def step(qkv: Tensor) -> Tensor:
        slots = qkv.unflatten(2, (case.heads, 3, -1)).unbind(3)
        return attend(*(slot.transpose(0, 1) for slot in slots)).transpose(0, 1)

    return step


def _slots(tensor: Tensor, size: int, count: int = 3) -> Sequence[Tensor]:
    """Views of `[B * H, S, D]`."""
    return tensor.view(len(tensor), -1, count, size).transpose(0, 1).unbind(2)


class _Scores(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, size: int, qkv: Tensor) -> Tensor:
        ctx.save_for_backward(qkv)
        ctx.size = size
        q, k, _ = _slots(qkv, size)
        scores = qkv.new_empty(len(q), len(qkv), len(qkv))
        return scores.baddbmm_(q, k.mT, beta=0, alpha=size**-0.5)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        (qkv,), size = ctx.saved_tensors, ctx.size
        gradient = torch.zeros_like(qkv)
        (q, k, _), (grad_q, grad_k, _) = _slots(qkv, size), _slots(gradient, size)
        grad_q.baddbmm_(grad, k, beta=0, alpha=size**-0.5)
        grad_k.baddbmm_(grad.mT, q, beta=0, alpha=size**-0.5)
        return None, gradient


class _Values(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, size: int, qkv: Tensor, attention: Tensor) -> Tensor:
        ctx.save_for_backward(qkv, attention)
        ctx.size = size
        out = qkv.new_empty(*qkv.shape[:2], qkv.shape[2] // 3)
        torch.bmm(attention, _slots(qkv, size)[2], out=_slots(out, size, 1)[0])
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, Tensor]:
        (qkv, attention), size = ctx.saved_tensors, ctx.size
        gradient, (upstream,) = torch.zeros_like(qkv), _slots(grad, size, 1)
        torch.bmm(attention.mT, upstream, out=_slots(gradient, size)[2])
        return None, gradient, torch.bmm(upstream, _slots(qkv, size)[2].mT)


def batched_gemms(case: Case, device: torch.device) -> Step:
    """Strided-batched GEMMs on views, after one zero fill in backward, as MXNet calls them."""
    return partial((_Scores if case.operation == "qk" else _Values).apply, case.head_size)
