"""The forward and backward operators that compilers see, with their fake and vmap rules."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _backends
from .._problem import (
    DIFFERENTIABLE,
    Gradients,
    Operands,
    Options,
    Upstream,
    empty_like,
    empty_results,
    unpack,
)

LIBRARY = torch.library.Library("fused_mha", "DEF")

_UPSTREAM = "Tensor grad_out, Tensor? grad_lse, Tensor out, Tensor lse"
_OPERANDS = ", ".join(
    f"Tensor? {name}" if name in Operands._field_defaults else f"Tensor {name}"
    for name in Operands._fields
)
_OPTIONS = ", ".join(
    f"{'SymInt' if name.startswith('window') else kind.__name__} {name}"
    for name, kind in Options.__annotations__.items()
)
_GRADIENTS = ", ".join(["Tensor"] * DIFFERENTIABLE)
TAGS = (torch.Tag.pt2_compliant_tag,)
LIBRARY.define(f"_forward({_OPERANDS}, {_OPTIONS}) -> (Tensor, Tensor)", tags=TAGS)
LIBRARY.define(
    f"_backward({_UPSTREAM}, {_OPERANDS}, {_OPTIONS}, bool[] wanted) -> ({_GRADIENTS})", tags=TAGS
)
FORWARD = torch.ops.fused_mha._forward.default
BACKWARD = torch.ops.fused_mha._backward.default


def forward(operands: Operands, options: Options) -> tuple[Tensor, Tensor]:
    return FORWARD(*operands, *options)


def backward(
    upstream: Upstream, operands: Operands, options: Options, wanted: Sequence[bool]
) -> Gradients:
    return BACKWARD(*upstream, *operands, *options, wanted)


def forward_arguments(flat: Sequence[Any]) -> tuple[Operands, Options]:
    count = len(Operands._fields)
    return Operands(*flat[:count]), Options(*flat[count:])


def backward_arguments(flat: Sequence[Any]) -> tuple[Upstream, Operands, Options, Sequence[bool]]:
    count = len(Upstream._fields)
    return Upstream(*flat[:count]), *forward_arguments(flat[count:-1]), flat[-1]


def _fake_forward(*flat: Any) -> tuple[Tensor, Tensor]:
    operands = unpack(*forward_arguments(flat))
    return empty_results(operands.q, operands.v)


def _fake_backward(*flat: Any) -> Gradients:
    _, operands, _, wanted = backward_arguments(flat)
    inputs: Sequence[Any] = operands[:DIFFERENTIABLE]
    return tuple(empty_like(t) if want else None for t, want in zip(inputs, wanted, strict=True))


def _vmap_rule(op: Callable[..., Any], may_broadcast: Sequence[bool]) -> Callable[..., Any]:
    """Makes the mapped dimension the first batch dimension of every tensor."""

    def rule(info: Any, in_dims: Sequence[Any], *flat: Any) -> tuple[Any, Any]:
        arguments = list(flat)
        for index, broadcasts in enumerate(may_broadcast):
            tensor = flat[index]
            if in_dims[index] is not None:
                arguments[index] = tensor.movedim(in_dims[index], 0)
            elif tensor is not None:
                arguments[index] = tensor.expand(
                    1 if broadcasts else info.batch_size, *tensor.shape
                )
        results = op(*arguments)
        return results, tuple(None if result is None else 0 for result in results)

    return rule


# In backward, each slice of a shared bias has a gradient of its own.
_SHARED_IN_FORWARD = [name in ("bias", "mask") for name in Operands._fields]
_SHARED_IN_BACKWARD = [name == "mask" for name in Upstream._fields + Operands._fields]

LIBRARY.impl(
    FORWARD, lambda *flat: _backends.forward(*forward_arguments(flat)), "CompositeExplicitAutograd"
)
LIBRARY.impl(
    BACKWARD,
    lambda *flat: _backends.backward(*backward_arguments(flat)),
    "CompositeExplicitAutograd",
)
torch.library.register_fake(FORWARD, _fake_forward, lib=LIBRARY)
torch.library.register_fake(BACKWARD, _fake_backward, lib=LIBRARY)
torch.library.register_vmap(FORWARD, _vmap_rule(FORWARD, _SHARED_IN_FORWARD), lib=LIBRARY)
torch.library.register_vmap(BACKWARD, _vmap_rule(BACKWARD, _SHARED_IN_BACKWARD), lib=LIBRARY)
