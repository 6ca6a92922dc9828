"""Attention on DTensors: each rank attends to its own items and heads."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from .._problem import HEAD_DIMS, Operands, Options, refuse_cut_patterns, unpack

_NOT_BY_ITEM = ("mask_details", "q_offsets", "kv_offsets")


def _cuts(operands: Operands, mesh: Any) -> list[int | None]:
    """For each dimension of the mesh, that of `q` to stay sharded. Uneven ones are gathered."""
    q, k = operands.q, operands.k
    for name, tensor in zip("qkv", operands, strict=False):
        if isinstance(tensor, DTensor) and any(
            getattr(each, "dim", None) == tensor.dim() - 3 for each in tensor.placements
        ):
            raise NotImplementedError(
                f"{name} is sharded by sequence, in an order that a DTensor does not tell: "
                "pass the local shards to fused_mha.distributed.ring_attention"
            )
    sizes = dict(enumerate(q.shape[:-3] if operands.page_table is None else ()))
    sizes[q.dim() - 2] = (k if k.shape[-2] > 1 else q).shape[-2]
    cuts: list[int | None] = [None] * mesh.ndim
    for index, each in enumerate(q.placements if isinstance(q, DTensor) else ()):
        if type(each) is Shard and each.dim in sizes and sizes[each.dim] % mesh.size(index) == 0:
            sizes[each.dim] //= mesh.size(index)
            cuts[index] = each.dim
    return cuts


def run_locally(
    run: Callable[..., tuple[Tensor, Tensor]], operands: Operands, options: Options
) -> tuple[Tensor, Tensor]:
    """A plain tensor among the operands counts as the same on all ranks."""
    mesh = next(t.device_mesh for t in operands if isinstance(t, DTensor))
    operands, options = unpack(operands, options), options._replace(packed=1)
    cuts, batch_dims = _cuts(operands, mesh), operands.q.dim() - 3

    def placement(cut: int | None, tensor: Tensor, name: str, otherwise: Any) -> Any:
        if cut is None:
            return Replicate()
        dim = cut if cut < batch_dims else HEAD_DIMS.get(name)
        if dim is None or name in _NOT_BY_ITEM or tensor.shape[dim] == 1:
            return otherwise
        if name == "mask_table":
            refuse_cut_patterns(operands, options, dim)
        return Shard(dim % tensor.dim())

    def local(name: str, tensor: Tensor) -> Tensor:
        if not isinstance(tensor, DTensor):
            tensor = DTensor.from_local(tensor, mesh, [Replicate()] * mesh.ndim)
        own, of_gradient = (
            [placement(cut, tensor, name, otherwise) for cut in cuts]
            for otherwise in (Replicate(), Partial())
        )
        return tensor.redistribute(mesh, own).to_local(grad_placements=of_gradient)

    shard = 0
    for index, cut in enumerate(cuts):
        shard = shard * mesh.size(index) + (0 if cut is None else mesh.get_local_rank(index))
    tensors = {name: local(name, t) for name, t in operands._asdict().items() if t is not None}
    out, lse = run(Operands(**tensors), options, shard=shard)
    of_out, of_lse = (
        [Replicate() if cut is None else Shard(min(cut, heads)) for cut in cuts]
        for heads in (batch_dims + 1, batch_dims)
    )
    return DTensor.from_local(out, mesh, of_out), DTensor.from_local(lse, mesh, of_lse)
