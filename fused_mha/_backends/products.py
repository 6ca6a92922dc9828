"""The interleaved products and their gradients, on the GEMM kernels or in PyTorch operations."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _torch
from .._problem import Gradients, accumulator_dtype
from . import cuda
from .plan import _C, c_dtype, gpu_of
from .scores import exact_product


class Product(NamedTuple):
    """Its tensors are those of the public function, in their order."""

    name: str  # Such as "selfatt_qk".
    heads: int
    arch: int

    @property
    def makes_scores(self) -> bool:
        return self.name.endswith("qk")

    @property
    def slots(self) -> int:
        """Of the tensor that holds keys and values."""
        return 3 if self.name.startswith("selfatt") else 2

    def sizes(self, tensors: Sequence[Tensor]) -> tuple[int, int, int, int, int]:
        """Batch, queries, keys, heads and head size."""
        keys, batch, width = tensors[-1 if self.makes_scores else 0].shape
        queries = tensors[0].shape[0] if self.makes_scores else tensors[1].shape[1]
        return batch, queries, keys, self.heads, width // (self.heads * self.slots)

    def empty_result(self, tensors: Sequence[Tensor]) -> Tensor:
        batch, queries, keys, heads, size = self.sizes(tensors)
        return tensors[0].new_empty(
            (batch * heads, queries, keys) if self.makes_scores else (queries, batch, heads * size)
        )


def empty_gradients(tensors: Sequence[Tensor], wanted: Sequence[bool]) -> Gradients:
    pairs = zip(tensors, wanted, strict=True)
    return tuple(t.new_empty(t.shape) if is_wanted else None for t, is_wanted in pairs)


class _Heads:
    """A product's tensors as one matrix per item and head, for PyTorch operations.

    16-bit ones are widened, since some devices would sum in 16 bits.
    """

    def __init__(self, product: Product, tensors: Sequence[Tensor]) -> None:
        self._batch, _, _, self._heads, self.size = product.sizes(tensors)
        self._dtype, self._wide = tensors[0].dtype, accumulator_dtype(tensors[0])

    def slot(self, tensor: Tensor, index: int) -> Tensor:
        count = tensor.shape[2] // (self._heads * self.size) if self.size else 1
        by_slot = tensor.reshape(tensor.shape[0], self._batch * self._heads, count, self.size)
        return by_slot[:, :, index].transpose(0, 1)

    def multiply(self, a: Tensor, b: Tensor, scale: float = 1) -> Tensor:
        with _torch.without_autocast():
            product = exact_product(a.to(self._wide), b.to(self._wide))
            return (product if scale == 1 else product * scale).to(self._dtype)

    def interleave(self, *slots: Tensor | None) -> Tensor:
        """None stands for zeros."""
        given = next(slot for slot in slots if slot is not None)
        filled = [torch.zeros_like(given) if slot is None else slot for slot in slots]
        stacked = torch.stack([slot.transpose(0, 1) for slot in filled], 2)
        width = self._heads * len(slots) * self.size
        return stacked.reshape(given.shape[1], self._batch, width).contiguous()


def pytorch_forward(product: Product, tensors: Sequence[Tensor]) -> Tensor:
    """Autograd and functorch can pass through this, and through `pytorch_backward`."""
    heads = _Heads(product, tensors)
    if product.makes_scores:
        q, k = heads.slot(tensors[0], 0), heads.slot(tensors[-1], -2)
        return heads.multiply(q, k.mT, heads.size**-0.5)
    return heads.interleave(heads.multiply(tensors[1], heads.slot(tensors[0], -1)))


def pytorch_backward(
    product: Product, grad: Tensor, tensors: Sequence[Tensor], wanted: Sequence[bool]
) -> Gradients:
    heads = _Heads(product, tensors)
    if not product.makes_scores:
        upstream, blanks = heads.slot(grad, 0), [None] * (product.slots - 1)
        packed, attention = tensors
        return (
            heads.interleave(*blanks, heads.multiply(attention.mT, upstream))
            if wanted[0]
            else None,
            heads.multiply(upstream, heads.slot(packed, -1).mT) if wanted[1] else None,
        )
    scale = heads.size**-0.5
    grad_q = heads.multiply(grad, heads.slot(tensors[-1], -2), scale) if wanted[0] else None
    grad_k = heads.multiply(grad.mT, heads.slot(tensors[0], 0), scale) if wanted[-1] else None
    layouts = [(grad_q, grad_k, None)] if len(tensors) == 1 else [(grad_q,), (grad_k, None)]
    pairs = zip(layouts, wanted, strict=True)
    return tuple(heads.interleave(*slots) if is_wanted else None for slots, is_wanted in pairs)


def _launch(
    product: Product, name: str, inputs: Sequence[Tensor], outputs: Gradients, sizes: Sequence[int]
) -> None:
    device = inputs[0].get_device()
    arch = gpu_of(device, product.arch).arch
    params = _C.Interleaved(
        c_dtype(inputs[0].dtype), arch, *sizes, device, _torch.current_stream(device)
    )
    inputs = [t if t.stride(2) == 1 else t.contiguous() for t in inputs]
    getattr(params, name)(
        *((t.data_ptr(), t.stride()[:2]) for t in inputs),
        *(0 if t is None else t.data_ptr() for t in outputs),
    )


def forward(product: Product, tensors: Sequence[Tensor]) -> Tensor:
    if cuda.device_obstacle(tensors[0], product.arch):
        return pytorch_forward(product, tensors)
    out = product.empty_result(tensors)
    _launch(product, product.name, tensors, (out,), product.sizes(tensors))
    return out


def backward(
    product: Product, grad: Tensor, tensors: Sequence[Tensor], wanted: Sequence[bool]
) -> Gradients:
    if cuda.device_obstacle(grad, product.arch):
        return pytorch_backward(product, grad, tensors, wanted)
    gradients = empty_gradients(tensors, wanted)
    _launch(
        product, f"{product.name}_backward", (grad, *tensors), gradients, product.sizes(tensors)
    )
    return gradients
