"""Every derivative of the opaque operators.

First reverse-mode derivatives come from the backward operator. Tangents, and the backward
operator's own derivative, come from differentiating the PyTorch path. `torch.library`'s
`register_autograd` is not used: it gives zero tangents in silence, and fails under `func.grad`.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from .. import _backends, _torch
from .._backends import heads_first, pages
from .._problem import DIFFERENTIABLE, Gradients, Operands, Options, Upstream, for_training
from . import differentiable, opaque


def needs_graph(tensors: Iterable[Tensor | None]) -> bool:
    return torch.is_grad_enabled() and True in [t.requires_grad for t in tensors if t is not None]


def has_tangent(tensors: Iterable[Tensor | None]) -> bool:
    return any(t is not None and _torch.has_tangent(t) for t in tensors)


class FusedAttention(_torch.SingleLevelFunction):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, backend: Any, options: Options, *operands: Any) -> Sequence[Any]:
        """Without a `backend`, this is the operator's autograd kernel."""
        options = for_training(operands, options)
        if backend is None:
            out, lse, residual = _torch.call_from_function(opaque.FORWARD, *operands, *options)
        else:
            out, lse, residual = backend.forward(Operands._make(operands), options)
        ctx.save_for_backward(out, lse, residual, *operands)
        if residual is not None:
            ctx.mark_non_differentiable(residual)
        ctx.set_materialize_grads(False)
        ctx.options, ctx.backend = options, backend or _backends
        return out, lse, residual

    @staticmethod
    def backward(
        ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None, _: None
    ) -> tuple[Any, ...]:
        out, lse, residual, *operands = ctx.saved_tensors
        if grad_out is None:
            grad_out = out.new_zeros(out.shape[-1]).expand_as(out)
        upstream = Upstream(grad_out, grad_lse, out, lse, residual)
        is_plain = not torch.is_grad_enabled() and _torch.is_plain_eager((*upstream, *operands))
        run = ctx.backend.backward if is_plain else opaque.backward
        if not is_plain and getattr(ctx.backend, "is_heads_first", False):
            run = partial(heads_first.backward, run)
        wanted = list(ctx.needs_input_grad[2 : 2 + DIFFERENTIABLE])
        repeats = ctx.options.packed - 1  # Of one tensor, whose first place gets the gradient.
        wanted[3 - repeats : 3] = [False] * repeats
        gradients = run(upstream, Operands(*operands), ctx.options, wanted)
        return None, None, *gradients, *[None] * (len(operands) - DIFFERENTIABLE)


class FusedAttentionGradient(_torch.SingleLevelFunction):  # type: ignore[misc]
    """The PyTorch path ignores `out` and `lse`, so its derivative covers their share too."""

    @staticmethod
    def forward(ctx: Any, *flat: Any) -> Gradients:
        upstream, operands, *ctx.settings = opaque.backward_arguments(flat)
        ctx.save_for_backward(*upstream, *operands)
        return _torch.call_from_function(opaque.BACKWARD, *flat)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Any, ...]:
        saved, (options, wanted), needed = ctx.saved_tensors, ctx.settings, ctx.needs_input_grad

        def gradients(*tensors: Tensor) -> list[Tensor | None]:
            results = differentiable.backward(
                *opaque.backward_arguments((*tensors, *options, wanted))
            )
            return list(compress(results, wanted))

        upstream = list(compress(cotangents, wanted))
        return differentiable.pull_back(gradients, saved, needed, upstream)


def eager_forward(backend: Any, operands: Operands, options: Options) -> Sequence[Any]:
    if needs_graph(operands[:DIFFERENTIABLE]):
        if operands.page_table is not None:
            return opaque.forward(operands, options)
        return FusedAttention.apply(backend, options, *operands)
    return backend.forward(operands, options)


def _forward_kernel(*flat: Any) -> Sequence[Any]:
    operands, options = opaque.forward_arguments(flat)
    is_dual = has_tangent(operands[:DIFFERENTIABLE])
    if not is_dual and not needs_graph(operands[:DIFFERENTIABLE]):
        return _torch.call_below_autograd(opaque.FORWARD, *flat)
    indices = operands.q_lengths, operands.kv_lengths, operands.q_offsets
    if operands.page_table is not None or (is_dual and any(t is not None for t in indices)):
        # Indices can be checked only below all transforms.
        opaque.FORWARD(*(t.detach() if isinstance(t, Tensor) else t for t in flat))
    operands = pages.flatten(operands)
    if is_dual:
        return differentiable.forward(operands, options)
    return _torch.apply_at_this_level(FusedAttention, None, options, *operands)


def _backward_kernel(*flat: Any) -> Gradients:
    upstream, operands, options, wanted = opaque.backward_arguments(flat)
    inputs = (*upstream, *operands[:DIFFERENTIABLE])
    if has_tangent(inputs):
        return differentiable.backward(upstream, operands, options, wanted)
    if needs_graph(inputs):
        return _torch.apply_at_this_level(FusedAttentionGradient, *flat)
    return _torch.call_below_autograd(opaque.BACKWARD, *flat)


opaque.LIBRARY.impl(opaque.FORWARD, _forward_kernel, "Autograd")
opaque.LIBRARY.impl(opaque.BACKWARD, _backward_kernel, "Autograd")
