"""Tells what a call would run, and why, without running it."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ._arguments import require_tensor
from ._backends import cuda
from ._backends.plan import _C, NO_FLOAT64, NO_KERNELS, Gpu, Launch, c_dtype, gpu_of, make_plan
from ._checks import describe
from ._keywords import op_keywords
from ._ops.autograd import needs_graph
from ._problem import (
    DIFFERENTIABLE,
    ENTRY_LISTS,
    Operands,
    Options,
    Upstream,
    for_training,
    meta_like,
)

_H100_MULTIPROCESSORS = 132


@dataclass(frozen=True)
class Explanation:
    """`print` it for a summary.

    Attributes:
        backend: The kernel family, such as `"sm90"`, or `"pytorch"`.
        reason: Why that backend runs.
        forward: The attention kernels of the forward pass, with their tiles.
        backward: Those of the backward pass, under the current determinism setting. It makes
            the gradients of those options that require one.
        forward_workspace: Bytes that forward allocates besides its results and any copies.
        backward_workspace: The same for backward.
        copies: The tensors that are copied because the kernels cannot address them.
        mask: How a prepared or CSR mask is walked: `"tile map"`, or `"gather"`.
    """

    backend: str
    reason: str
    forward: tuple[Launch, ...] = ()
    backward: tuple[Launch, ...] = ()
    forward_workspace: int = 0
    backward_workspace: int = 0
    copies: tuple[str, ...] = ()
    mask: str | None = None

    def __str__(self) -> str:
        lines = [f"{self.backend}: {self.reason}"]
        if self.mask:
            lines.append(f"mask: {self.mask}")
        for direction, launches, workspace in (
            ("forward", self.forward, self.forward_workspace),
            ("backward", self.backward, self.backward_workspace),
        ):
            if launches:
                lines.append(f"{direction}, with {workspace:,} bytes of workspace:")
            for launch in launches:
                line = f"  {launch.kernel}: {launch.blocks} blocks"
                if self.mask != "gather":
                    line += f", tiles of {launch.query_tile} queries x {launch.key_tile} keys"
                lines.append(line + (launch.splits > 1) * f", each split {launch.splits} ways")
        if self.copies:
            lines.append(f"copied, for strides or alignment: {', '.join(self.copies)}")
        return "\n".join(lines)


def explain(
    q: Tensor, k: Tensor, v: Tensor, *, arch: int | None = None, **options: Any
) -> Explanation:
    """What `attention(q, k, v, **options)` would run, and why.

    Args:
        arch: Plan for this compute capability, such as 90, wherever the tensors are. They may then
            be on the meta device, and no GPU is needed.

    Example:
        >>> import torch
        >>> q = torch.randn(2, 128, 8, 64)
        >>> print(explain(q, q, q, causal=True))
        pytorch: the kernels need an NVIDIA GPU, and q is on cpu
    """
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        require_tensor(name, tensor)
    if arch is not None and (isinstance(arch, bool) or not isinstance(arch, int)):
        raise TypeError(f"arch must be an integer such as 90, got {type(arch).__name__}")
    options.pop("return_lse", None)
    operands, settings = describe(q, k, v, **op_keywords(**options))
    explanation = _explain(operands, settings, arch)
    if operands.mask_table is None:
        return explanation
    return replace(explanation, mask="gather" if settings.mask_kind == ENTRY_LISTS else "tile map")


def _explain(operands: Operands, settings: Options, arch: int | None) -> Explanation:
    q = operands.q
    if arch is None:
        if reason := cuda.device_obstacle(operands.q, settings.arch):
            return Explanation("pytorch", reason)
        gpu = gpu_of(q.get_device(), settings.arch)
    else:
        size = gpu_of(q.get_device(), 0).multiprocessors if q.is_cuda else _H100_MULTIPROCESSORS
        gpu = Gpu(arch, size)
        if _C is None or q.dtype == torch.float64:
            return Explanation("pytorch", NO_KERNELS if _C is None else NO_FLOAT64)

    wanted = [
        index < 3 or (t is not None and t.requires_grad)
        for index, t in enumerate(operands[:DIFFERENTIABLE])
    ]
    if needs_graph(operands[:DIFFERENTIABLE]):
        settings = for_training(operands, settings)
    if settings.dropout_p > 0:
        operands = operands._replace(seed=torch.empty(2, dtype=torch.int32, device="meta"))
    stand_ins: list[Any] = [t if t is None else _stand_in(t) for t in operands]
    operands = Operands(*stand_ins)
    first, results = cuda.forward_call(operands, settings, gpu)
    second, _ = cuda.backward_call(
        Upstream(results.out.contiguous(), None, *results), operands, settings, wanted, gpu
    )
    forward, backward = make_plan(first.params, gpu, False), make_plan(second.params, gpu, True)
    if forward.obstacle:
        return Explanation("pytorch", forward.obstacle)
    if arch is None and (missing := [each for each in forward.launches if not each.is_built]):
        return Explanation("pytorch", f"this build has no {missing[0].kernel}")

    reason = "its kernels take this dtype, these sizes and these options"
    if backward.obstacle:
        reason = f"backward takes the PyTorch path, since {backward.obstacle}"

    later = [
        name
        for name in second.copies
        if name in ("out in backward", "the gradient of bias") and "out" not in first.copies
    ]
    return Explanation(
        f"sm{_C.family_for(gpu.arch, c_dtype(q.dtype))}",
        reason,
        forward.launches,
        backward.launches,
        forward.workspace_bytes,
        backward.workspace_bytes,
        tuple(dict.fromkeys(first.copies + later)),
    )


def _stand_in(tensor: Tensor) -> Tensor:
    """A meta tensor with the same layout and alignment."""
    offset = tensor.data_ptr() % 16 // tensor.itemsize
    return meta_like(tensor).as_strided(tensor.shape, tensor.stride(), offset)
