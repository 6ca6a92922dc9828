"""Attention over a sequence that is sharded among the ranks of a `torch.distributed` group."""

from typing import Any, Literal

import torch
from torch import Tensor

from . import _ops
from ._arguments import require_bool, require_tensor
from ._keywords import op_keywords


def _arguments(q: Tensor, k: Tensor, v: Tensor, group: Any) -> tuple[Tensor, Tensor, Tensor, str]:
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        require_tensor(name, tensor)
    if not torch.distributed.is_initialized():
        raise ValueError("there is no process group: call torch.distributed.init_process_group")
    group = torch.distributed.group.WORLD if group is None else group
    if not isinstance(group, torch.distributed.ProcessGroup):
        raise TypeError(f"group must be a process group of this rank, got {type(group).__name__}")
    return q, k, v, group.group_name


def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: Any = None,
    layout: Literal["contiguous", "zigzag"] = "contiguous",
    **options: Any,
) -> Any:
    """This rank's rows of `attention`. Keys and values pass round the ranks while they compute.

    Args:
        q: This rank's rows, `[..., Sq / ranks, H, D]`. All ranks have as many.
        k: `[..., Sk / ranks, Hkv, D]`.
        v: `[..., Sk / ranks, Hkv, Dv]`.
        group: By default, all processes.
        layout: `"contiguous"`: rank `r` has part `r` of the sequence. `"zigzag"`: of twice as many
            parts, it has `r` and then `2 * ranks - 1 - r`, which balances causal work.
        **options: Those of `attention` for the whole sequence, the same on all ranks, except
            `q_lengths` and a sparse or prepared mask. Their gradients are this rank's share.

    Returns:
        The output for `q`, or that and its log-sum-exp.
    """
    if layout not in ("contiguous", "zigzag"):
        raise ValueError(f"layout must be 'contiguous' or 'zigzag', got {layout!r}")
    return_lse = require_bool("return_lse", options.pop("return_lse", False))
    arguments = _arguments(q, k, v, group)
    out, lse = _ops.ring_attention(*arguments, layout == "zigzag", **op_keywords(**options))
    return (out, lse) if return_lse else out


def ulysses_attention(q: Tensor, k: Tensor, v: Tensor, *, group: Any = None, **options: Any) -> Any:
    """The same for contiguous shards, which the ranks trade for some heads of the whole sequence.

    It takes every option of `attention`. The number of ranks must divide `H`, but not `Hkv`.
    """
    return_lse = require_bool("return_lse", options.pop("return_lse", False))
    arguments = _arguments(q, k, v, group)
    results = _ops.ulysses_attention(*arguments, return_lse, **op_keywords(**options))
    return tuple(results) if return_lse else results[0]
