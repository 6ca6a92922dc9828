"""Everything that relies on PyTorch's private names, or differs between its releases."""

import functools
import importlib
import sys
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction
from torch.utils import _pytree as pytree

SingleLevelFunction: Any = _SingleLevelFunction
"""An autograd function that sees only the current functorch level, as a built-in operator does."""

without_autocast = torch._C._DisableAutocast
assert_on_device = torch._assert_async
map_leaves: Callable[..., Any] = pytree.tree_map_only

COMPOSITE_KEYS = ("CompositeImplicitAutograd", "FuncTorchBatched", "FuncTorchVmapMode")
"""Where a composite operator needs its kernel, for vmap to see through it."""

_SDPA = torch._C._nn.scaled_dot_product_attention
# Included while a backward with `is_grads_batched=True` runs.
_BATCHED_GRADIENTS: Any = torch._C._parse_dispatch_key("VmapMode")
_PLAIN_TYPES = {Tensor, torch.nn.Parameter, type(None)}


def is_transformed() -> bool:
    """Whether tensors may be batched or carry tangents."""
    return (
        torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch._C._dispatch_tls_is_dispatch_key_included(_BATCHED_GRADIENTS)
    )


def is_plain_eager(tensors: Iterable[object]) -> bool:
    """Whether nothing could observe or transform an operator, so that a call may bypass it."""
    return not (
        torch.compiler.is_compiling()
        or is_transformed()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._get_tracing_state()
        or torch._C._autograd._profiler_enabled()
        or not _PLAIN_TYPES.issuperset(map(type, tensors))
    )


def has_values(tensor: Tensor) -> bool:
    """Whether a tensor can be read on the host: it is not traced, mapped or without data."""
    if torch.compiler.is_compiling():
        return False
    while torch._C._functorch.is_gradtrackingtensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    is_traced = torch._C._len_torch_dispatch_stack() or torch._C._get_tracing_state()
    return type(tensor) in _PLAIN_TYPES and not (is_wrapped or is_traced or tensor.is_meta)


def register_container(
    kind: Any,
    flatten: Callable[[Any], tuple[dict[str, Tensor], Any]],
    unflatten: Callable[..., Any],
) -> None:
    """Lets export and `torch.load` pass through a class. Its context must suit JSON."""

    def with_keys(value: Any) -> tuple[list[Any], Any]:
        tensors, context = flatten(value)
        return [(pytree.GetAttrKey(name), t) for name, t in tensors.items()], context

    def without_keys(value: Any) -> tuple[list[Any], Any]:
        tensors, context = flatten(value)
        return list(tensors.values()), context

    torch.serialization.add_safe_globals([kind])
    pytree.register_pytree_node(
        kind,
        without_keys,
        unflatten,
        serialized_type_name=f"fused_mha.{kind.__name__}",
        flatten_with_keys_fn=with_keys,
    )


def has_tangent(tensor: Tensor) -> bool:
    # The level is given, since compiled code enters it without telling `forward_ad`.
    return forward_ad.unpack_dual(tensor, level=0).tangent is not None


def apply_at_this_level(function: Any, *arguments: object) -> Any:
    with enable_single_level_autograd_function():
        return function.apply(*arguments)


def call_below_autograd(op: Callable[..., Any], *arguments: object) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return op(*arguments)


def call_from_function(op: Callable[..., Any], *arguments: object) -> Any:
    """Calls `op` in a function's forward, which turns off the modes that outer transforms need."""
    with torch.enable_grad(), forward_ad._set_fwd_grad_enabled(True):
        return call_below_autograd(op, *arguments)


_disabled: Any = functools.cache(torch.compiler.disable)


def outside_compiler[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    # Importing the compiler takes seconds, and it can follow nothing until that was done.
    if "torch._dynamo" not in sys.modules:
        return function
    return (torch.compiler.disable if torch.compiler.is_compiling() else _disabled)(function)


def outside_transforms[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Runs `function` on plain tensors, where neither functorch nor a compiler follows it."""

    @functools.wraps(function)
    def plain(*arguments: P.args, **keywords: P.kwargs) -> R:
        with torch._C._DisableFuncTorch():
            return function(*arguments, **keywords)

    def call(*arguments: P.args, **keywords: P.kwargs) -> R:
        return outside_compiler(plain)(*arguments, **keywords)

    return call


def group(name: str) -> Any:
    """Operators take a process group by its name."""
    return torch.distributed.distributed_c10d._resolve_process_group(name)  # type: ignore[attr-defined, arg-type]


def is_dtensor(tensor: object) -> bool:
    return type(tensor).__name__ == "DTensor"  # Importing the class takes a second.


def is_context_parallel() -> bool:
    """Whether PyTorch's `context_parallel` has put its own function in the place of SDPA."""
    function = torch.nn.functional.scaled_dot_product_attention
    return function is not _SDPA and "torch.distributed" in getattr(function, "__module__", "")


def sdpa_detours() -> list[tuple[Any, str]]:
    """The functions to which SDPA hands a `CausalBias` or jagged tensors, past the dispatcher."""
    bias = importlib.import_module("torch.nn.attention.bias").CausalBias
    jagged = importlib.import_module("torch.nested._internal.ops")
    return [(bias, "_dispatch"), (jagged, "jagged_scaled_dot_product_attention")]


def override_kernel(library: Any, name: str, function: Callable[..., Any]) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for key in COMPOSITE_KEYS:
            library.impl(name, function, key)


def remove_kernels(library: Any) -> None:
    library._destroy()


def may_wait_for(tensor: Tensor) -> bool:
    """Whether the host may read it: it has values, and no CUDA graph is being captured."""
    return has_values(tensor) and not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def current_stream(device: int) -> int:
    return torch._C._cuda_getCurrentRawStream(device)


def rounds_float32_products(device: torch.device) -> bool:
    """Whether the program lets float32 matrix products use TF32 or bfloat16 on `device`."""
    backend: Any = {"cuda": torch.backends.cuda, "cpu": torch.backends.mkldnn}.get(device.type)
    return backend is not None and backend.matmul.fp32_precision not in ("ieee", "none")


def ragged_dimension(nested: Any) -> int:
    return nested._ragged_idx


def known_lengths(nested: Any) -> dict[str, Any]:
    """The extreme lengths that a jagged tensor has cached, as keywords for making another."""
    return {"min_seqlen": nested._maybe_min_seqlen, "max_seqlen": nested._maybe_max_seqlen}
