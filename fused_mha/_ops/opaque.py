"""The forward and backward operators that compilers see, with their fake and vmap rules."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from .. import _backends
from .._problem import (
    DIFFERENTIABLE,
    Gradients,
    Operands,
    Options,
    Results,
    Upstream,
    empty_like,
    empty_results,
    unpack,
)

LIBRARY = torch.library.Library("fused_mha", "DEF")

_UPSTREAM = "Tensor grad_out, Tensor? grad_lse, Tensor out, Tensor lse, Tensor? lse_residual"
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
LIBRARY.define(f"_forward({_OPERANDS}, {_OPTIONS}) -> (Tensor, Tensor, Tensor)", tags=TAGS)
LIBRARY.define(
    f"_backward({_UPSTREAM}, {_OPERANDS}, {_OPTIONS}, bool[] wanted) -> ({_GRADIENTS})", tags=TAGS
)
FORWARD = torch.ops.fused_mha._forward.default
BACKWARD = torch.ops.fused_mha._backward.default


def forward(operands: Operands, options: Options) -> Results:
    return Results(*FORWARD(*operands, *options))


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


def _fake_forward(*flat: Any) -> Results:
    return empty_results(unpack(*forward_arguments(flat)))


def _fake_backward(*flat: Any) -> Gradients:
    _, operands, _, wanted = backward_arguments(flat)
    inputs: Sequence[Any] = operands[:DIFFERENTIABLE]
    return tuple(empty_like(t) if want else None for t, want in zip(inputs, wanted, strict=True))


def _vmap_rule(
    op: Callable[..., Any], names: Sequence[str], shared: Sequence[str]
) -> Callable[..., Any]:
    """Makes the mapped dimension the first batch dimension. `shared` tensors may broadcast it."""

    def one_by_one(size: int, in_dims: Sequence[Any], flat: Sequence[Any]) -> list[Any]:
        dims = list(enumerate(in_dims[: len(names)]))
        calls = [
            op(
                *(flat[i] if dim is None else flat[i].select(dim, n) for i, dim in dims),
                *flat[len(names) :],
            )
            for n in range(size)
        ]
        return [None if each[0] is None else torch.stack(each) for each in zip(*calls, strict=True)]

    def rule(info: Any, in_dims: Sequence[Any], *flat: Any) -> tuple[Any, Any]:
        # Packed items and pages have no batch dimension to add to, and nor have a mask's details.
        if (
            flat[names.index("q_offsets")] is not None
            or flat[names.index("page_table")] is not None
            or in_dims[names.index("mask_details")] is not None
        ):
            results = one_by_one(info.batch_size, in_dims, flat)
        else:
            arguments = list(flat)
            for index, (name, tensor) in enumerate(zip(names, flat, strict=False)):
                if in_dims[index] is not None:
                    arguments[index] = tensor.movedim(in_dims[index], 0)
                elif tensor is not None and name != "mask_details":
                    arguments[index] = tensor.expand(
                        1 if name in shared else info.batch_size, *tensor.shape
                    )
            results = op(*arguments)
        return tuple(results), tuple(None if result is None else 0 for result in results)

    return rule


# In backward, each slice of a shared bias has a gradient of its own.
_MASKS = ("mask", "mask_table")
_FORWARD_RULE = _vmap_rule(FORWARD, Operands._fields, (*_MASKS, "bias"))
_BACKWARD_RULE = _vmap_rule(BACKWARD, Upstream._fields + Operands._fields, _MASKS)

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
torch.library.register_vmap(FORWARD, _FORWARD_RULE, lib=LIBRARY)
torch.library.register_vmap(BACKWARD, _BACKWARD_RULE, lib=LIBRARY)
