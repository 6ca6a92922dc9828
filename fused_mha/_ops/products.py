"""The four `interleaved_matmul_*` operators, and the opaque pair below them.

First reverse-mode derivatives come from the backward operator. Tangents, and a backward that is
itself differentiated, take the PyTorch path.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from .._backends import products
from .._backends.products import Product
from .._checks import autocast
from .._interleaved_checks import check_tensors
from .._problem import Gradients
from ..arch import chosen_arch
from .autograd import has_tangent, needs_graph
from .opaque import LIBRARY, TAGS
from .public import define

_ARGUMENTS = {
    "selfatt_qk": ("queries_keys_values",),
    "selfatt_valatt": ("queries_keys_values", "attention"),
    "encdec_qk": ("queries", "keys_values"),
    "encdec_valatt": ("keys_values", "attention"),
}

_PROBLEM = "Tensor first, Tensor? second, str name, int heads, int arch"
LIBRARY.define(f"_product({_PROBLEM}) -> Tensor", tags=TAGS)
LIBRARY.define(
    f"_product_backward(Tensor grad, {_PROBLEM}, bool[] wanted) -> (Tensor, Tensor)", tags=TAGS
)
FORWARD = torch.ops.fused_mha._product.default
BACKWARD = torch.ops.fused_mha._product_backward.default


def _pair(values: Sequence[Any]) -> tuple[Any, ...]:
    return (*values, None)[:2]


def _problem(first: Tensor, second: Tensor | None, *rest: Any) -> tuple[Product, Sequence[Tensor]]:
    return Product(*rest), (first,) if second is None else (first, second)


def _forward(*flat: Any) -> Tensor:
    return products.forward(*_problem(*flat))


def _backward(grad: Tensor, *flat: Any) -> Gradients:
    product, tensors = _problem(*flat[:-1])
    return _pair(products.backward(product, grad, tensors, flat[-1]))


def _fake_forward(*flat: Any) -> Tensor:
    product, tensors = _problem(*flat)
    return product.empty_result(tensors)


def _fake_backward(grad: Tensor, *flat: Any) -> Gradients:
    return _pair(products.empty_gradients(_problem(*flat[:-1])[1], flat[-1]))


def _vmap_forward(info: Any, in_dims: Sequence[Any], *flat: Any) -> tuple[Tensor, int]:
    """Folds the mapped dimension into the batch, which a matrix has first and the others second."""
    product, tensors = _problem(*flat)
    folded = []
    for name, tensor, dim in zip(_ARGUMENTS[product.name], tensors, in_dims, strict=False):
        place = 0 if name == "attention" else 1
        if dim is None:
            tensor, dim = tensor.expand(info.batch_size, *tensor.shape), 0
        tensor = tensor.movedim(dim, place)
        folded.append(tensor.flatten(place, place + 1))
    place = 0 if product.makes_scores else 1
    return FORWARD(*_pair(folded), *product).unflatten(place, (info.batch_size, -1)), place


class InterleavedProduct(_torch.SingleLevelFunction):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, run: Callable[..., Tensor], product: Product, *tensors: Tensor) -> Tensor:
        ctx.save_for_backward(*tensors)
        ctx.product = product
        return run(*_pair(tensors), *product)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        product, tensors, wanted = ctx.product, ctx.saved_tensors, ctx.needs_input_grad[2:]
        if not torch.is_grad_enabled() and _torch.is_plain_eager((grad, *tensors)):
            gradients = products.backward(product, grad, tensors, wanted)
        elif torch.is_grad_enabled() or _torch.is_transformed():
            gradients = products.pytorch_backward(product, grad, tensors, wanted)
        else:
            gradients = BACKWARD(grad, *_pair(tensors), *product, wanted)[: len(tensors)]
        return None, None, *gradients


def _autograd_kernel(*flat: Any) -> Tensor:
    product, tensors = _problem(*flat)
    if has_tangent(tensors):
        return products.pytorch_forward(product, tensors)
    if needs_graph(tensors):
        redispatch = partial(_torch.call_from_function, FORWARD)
        return _torch.apply_at_this_level(InterleavedProduct, redispatch, product, *tensors)
    return _torch.call_below_autograd(FORWARD, *flat)


LIBRARY.impl(FORWARD, _forward, "CompositeExplicitAutograd")
LIBRARY.impl(BACKWARD, _backward, "CompositeExplicitAutograd")
LIBRARY.impl(FORWARD, _autograd_kernel, "Autograd")
torch.library.register_fake(FORWARD, _fake_forward, lib=LIBRARY)
torch.library.register_fake(BACKWARD, _fake_backward, lib=LIBRARY)
torch.library.register_vmap(FORWARD, _vmap_forward, lib=LIBRARY)


def _composite(name: str, is_plain: bool, *arguments: Any, arch: int = 0) -> Tensor:
    tensors = autocast(*arguments[:-1])
    product = Product(name, arguments[-1], arch or chosen_arch())
    check_tensors(dict(zip(_ARGUMENTS[name], tensors, strict=True)), product.heads)
    if product.makes_scores and tensors[0].shape[2] == 0:
        raise ValueError("scores have no scale when the head size is 0")
    if not is_plain:
        return FORWARD(*_pair(tensors), *product)
    if needs_graph(tensors):
        return InterleavedProduct.apply(_forward, product, *tensors)
    return products.forward(product, tensors)


# Exported programs store these schemas: they may only gain keywords with defaults.
OPERATORS = {
    name: define(
        f"interleaved_matmul_{name}",
        f"(Tensor {', Tensor '.join(arguments)}, int heads, *, int arch=0) -> Tensor",
        partial(_composite, name),
    )
    for name, arguments in _ARGUMENTS.items()
}
