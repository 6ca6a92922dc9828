"""Tells what a call would run, and why, without running it."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ._backends import cuda, layout
from ._backends.plan import Gpu, Launch, gpu_of, make_plan
from ._checks import describe, op_keywords, require_tensor
from ._problem import empty_results, meta_like

_H100_MULTIPROCESSORS = 132


@dataclass(frozen=True)
class Explanation:
    """`print` it for a summary.

    Attributes:
        backend: The kernel family, such as `"sm90"`, or `"pytorch"`.
        reason: Why that backend runs.
        forward: The attention kernels of the forward pass, with their tiles.
        backward: Those of the backward pass, under the current determinism setting.
        forward_workspace: Bytes that forward allocates besides its results and any copies.
        backward_workspace: The same for backward.
        copies: The tensors that are copied because the kernels cannot address them.
    """

    backend: str
    reason: str
    forward: tuple[Launch, ...] = ()
    backward: tuple[Launch, ...] = ()
    forward_workspace: int = 0
    backward_workspace: int = 0
    copies: tuple[str, ...] = ()

    def __str__(self) -> str:
        lines = [f"{self.backend}: {self.reason}"]
        for direction, launches, workspace in (
            ("forward", self.forward, self.forward_workspace),
            ("backward", self.backward, self.backward_workspace),
        ):
            if launches:
                lines.append(f"{direction}, with {workspace:,} bytes of workspace:")
            for launch in launches:
                splits = f", each split {launch.splits} ways" if launch.splits > 1 else ""
                tiles = f"tiles of {launch.query_tile} queries x {launch.key_tile} keys{splits}"
                lines.append(f"  {launch.kernel}: {launch.blocks} blocks, {tiles}")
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
    if arch is None:
        if reason := cuda.obstacle(operands, settings):
            return Explanation("pytorch", reason)
        gpu = gpu_of(q.get_device(), settings.arch)
    else:
        size = gpu_of(q.get_device(), 0).multiprocessors if q.is_cuda else _H100_MULTIPROCESSORS
        gpu = Gpu(arch, size)

    split = cuda.batch_split(operands)
    forward, backward = (make_plan(operands, settings, gpu, split, b) for b in (False, True))
    if forward.obstacle:
        return Explanation("pytorch", forward.obstacle)

    inputs = {"q": operands.q, "k": operands.k, "v": operands.v}
    copies = [name for name, t in inputs.items() if not layout.input_address(t, split)]
    out, _ = empty_results(meta_like(operands.q), operands.v)
    if not layout.output_address(out, split):
        copies.append("out")
    elif not layout.input_address(out, split):
        copies.append("out in backward")
    return Explanation(
        forward.launches[0].kernel.partition("_")[0],
        "its kernels take this dtype, these sizes and these options",
        forward.launches,
        backward.launches,
        forward.workspace_bytes,
        backward.workspace_bytes,
        tuple(copies),
    )
