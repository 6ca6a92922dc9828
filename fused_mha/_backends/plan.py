"""Whether the kernels take a problem, and their plan if so. Nothing here touches a GPU's memory."""

import importlib
import importlib.util
import math
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch

from .._problem import Operands, Options, key_count

_C: Any = None
"""The compiled module, which an install without kernels lacks."""
if importlib.util.find_spec("fused_mha._C"):
    _C = importlib.import_module("fused_mha._C")

NO_KERNELS = "this build has no kernels"
NO_FLOAT64 = "no kernel takes float64"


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


def c_problem(operands: Operands, options: Options, arch: int, split: int) -> Any:
    """`split` is where `layout` divides the batch dimensions."""
    q, offsets = operands.q, operands.q_offsets
    items = None if offsets is None else len(offsets) - 1
    deterministic = torch.are_deterministic_algorithms_enabled()
    v_shape = key_count(operands), *operands.v.shape[-2:]
    return _problem(q.shape, v_shape, items, q.dtype, options, arch, split, deterministic)


@lru_cache(maxsize=4096)
def _problem(
    q_shape: Sequence[int],
    v_shape: Sequence[int],
    packed_items: int | None,
    dtype: torch.dtype,
    options: Options,
    arch: int,
    split: int,
    deterministic: bool,
) -> Any:
    return _C.Problem(
        dtype=c_dtype(dtype),
        arch=arch,
        outer=math.prod(q_shape[:split]),
        batch=math.prod(q_shape[split:-3]) if packed_items is None else packed_items,
        queries=q_shape[-3],
        keys=v_shape[-3],
        heads=q_shape[-2],
        kv_heads=v_shape[-2],
        head_size=q_shape[-1],
        value_size=v_shape[-1],
        packed_queries=0 if packed_items is None else q_shape[-3],
        packed_keys=0 if packed_items is None else v_shape[-3],
        scale=options.scale,
        softcap=options.softcap,
        dropout_p=options.dropout_p,
        causal=_C.Causal.top_left if options.top_left else _C.Causal.none,
        window_left=options.window_left,
        window_right=options.window_right,
        query_position=options.query_position,
        key_position=options.key_position,
        is_key_shard=options.is_key_shard,
        is_inference=not options.is_training,
        deterministic=deterministic or options.deterministic,
    )


def direction(backward: bool) -> Any:
    return _C.Direction.backward if backward else _C.Direction.forward


def make_plan(params: Any, gpu: Gpu, backward: bool) -> Plan:
    obstacle, workspace_bytes, launches = params.plan(direction(backward), gpu.multiprocessors)
    return Plan(obstacle, workspace_bytes, tuple(Launch(**each) for each in launches))
