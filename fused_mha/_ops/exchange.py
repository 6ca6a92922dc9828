"""An all-to-all along the first dimension, as an operator that every transform passes through.

It is linear and its own transpose, so it is also its own derivative in both modes.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from .._backends.ring import require_equal_shards
from .opaque import LIBRARY, TAGS

LIBRARY.define("_exchange(Tensor parts, str group, bool checks) -> Tensor", tags=TAGS)
exchange = torch.ops.fused_mha._exchange.default


def _empty(parts: Tensor, *_: object) -> Tensor:
    return parts.new_empty(parts.shape)


def _all_to_all(parts: Tensor, name: str, checks: bool) -> Tensor:
    group, received = _torch.group(name), _empty(parts)
    if checks:
        require_equal_shards(group, parts)
    torch.distributed.all_to_all_single(received, parts.contiguous(), group=group)
    return received


def _vmap_rule(_: Any, in_dims: Sequence[int], parts: Tensor, *rest: Any) -> tuple[Tensor, int]:
    return exchange(parts.movedim(in_dims[0], 1), *rest), 1


class Exchange(_torch.SingleLevelFunction):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, parts: Tensor, group: str, checks: bool) -> Tensor:
        ctx.group = group
        return _torch.call_from_function(exchange, parts, group, checks)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return exchange(gradient, ctx.group, False), None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Tensor:
        return exchange(tangent, ctx.group, False)


LIBRARY.impl(exchange, _all_to_all, "CompositeExplicitAutograd")
LIBRARY.impl(exchange, lambda *flat: _torch.apply_at_this_level(Exchange, *flat), "Autograd")
torch.library.register_fake(exchange, _empty, lib=LIBRARY)
torch.library.register_vmap(exchange, _vmap_rule, lib=LIBRARY)
