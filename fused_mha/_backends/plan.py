"""Whether the kernels take a problem, and their plan if so. Nothing here touches a GPU's memory."""

import importlib
import importlib.util
import math
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch

from .._problem import Operands, Options

_C: Any = None
"""The compiled module, which an install without kernels lacks."""
if importlib.util.find_spec("fused_mha._C"):
    _C = importlib.import_module("fused_mha._C")

NO_KERNELS = "this build has no kernels"
NO_FLOAT64 = "no kernel takes float64"
_WITHOUT_KERNELS = ("bias", "alibi_slopes", "sinks", "mask", "q_segment_ids")


class Gpu(NamedTuple):
    arch: int
    multiprocessors: int


class Launch(NamedTuple):
    """One attention kernel of a plan."""

    kernel: str
    query_tile: int
    key_tile: int
    splits: int  # Blocks that share the work of one tile, and whose results are summed.
    blocks: int
    shared_bytes: int
    is_built: bool


class Plan(NamedTuple):
    obstacle: str | None
    problem: Any = None
    workspace_bytes: int = 0
    launches: tuple[Launch, ...] = ()


@cache
def gpu_of(device: int, arch: int) -> Gpu:
    """The GPU to plan for: `device`, with `arch` in place of its own unless that is 0."""
    properties = torch.cuda.get_device_properties(device)
    own = 10 * properties.major + properties.minor
    if arch > own:
        raise ValueError(f"use_arch({arch}) needs a GPU of at least that SM, got SM {own}")
    return Gpu(arch or own, properties.multi_processor_count)


def c_dtype(dtype: torch.dtype) -> Any:
    return getattr(_C.DType, str(dtype).removeprefix("torch."))


def make_plan(
    operands: Operands, options: Options, gpu: Gpu, split: int = 0, backward: bool = False
) -> Plan:
    """`split` is where `layout` divides the batch dimensions."""
    for name in _WITHOUT_KERNELS:
        if getattr(operands, name) is not None:
            return Plan(f"no kernel takes {name.removeprefix('q_')}")
    q, v = operands.q, operands.v
    deterministic = backward and torch.are_deterministic_algorithms_enabled()
    return _plan(q.shape, v.shape, q.dtype, options, gpu, split, backward, deterministic)


@lru_cache(maxsize=4096)
def _plan(
    q_shape: Sequence[int],
    v_shape: Sequence[int],
    dtype: torch.dtype,
    options: Options,
    gpu: Gpu,
    split: int,
    backward: bool,
    deterministic: bool,
) -> Plan:
    if _C is None:
        return Plan(NO_KERNELS)
    if options.softcap or options.dropout_p:
        return Plan(f"no kernel takes {'softcap' if options.softcap else 'dropout'}")
    if dtype == torch.float64:
        return Plan(NO_FLOAT64)
    problem = _C.Problem(
        dtype=c_dtype(dtype),
        arch=gpu.arch,
        outer=math.prod(q_shape[:split]),
        batch=math.prod(q_shape[split:-3]),
        queries=q_shape[-3],
        keys=v_shape[-3],
        heads=q_shape[-2],
        kv_heads=v_shape[-2],
        head_size=q_shape[-1],
        value_size=v_shape[-1],
        scale=options.scale,
        causal=_C.Causal.top_left if options.top_left else _C.Causal.none,
        window_left=options.window_left,
        window_right=options.window_right,
        query_position=0,
        key_position=0,
        deterministic=deterministic,
    )
    direction = _C.Direction.backward if backward else _C.Direction.forward
    obstacle, workspace_bytes, launches = _C.plan(problem, direction, gpu.multiprocessors)
    return Plan(obstacle, problem, workspace_bytes, tuple(Launch(**each) for each in launches))
