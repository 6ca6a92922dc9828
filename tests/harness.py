"""Makes inputs, and holds results to the oracle."""

from contextlib import contextmanager
from functools import partial
from unittest import mock

import oracle
import pytest
import torch

import fused_mha
from fused_mha.arch import chosen_arch

DIFFERENTIABLE = ("q", "k", "v", "bias", "alibi_slopes", "sinks")
TYPICAL_SUM = 16  # Of the products in a score, for inputs of size 1.

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")


def own_arch():
    major, minor = torch.cuda.get_device_capability()
    return 10 * major + minor


def kernel_family():
    """Of the kernels that should serve the GPU."""
    arch = chosen_arch() or own_arch()
    return "sm90" if arch == 90 else f"sm{max(sm for sm in (50, 70, 75, 80) if sm <= arch)}"


def make_qkv(
    device,
    dtype,
    batch=(2,),
    queries=33,
    keys=None,
    heads=4,
    kv_heads=None,
    size=16,
    value_size=None,
):
    keys = queries if keys is None else keys
    kv_heads = heads if kv_heads is None else kv_heads
    value_size = size if value_size is None else value_size
    shapes = [(queries, heads, size), (keys, kv_heads, size), (keys, kv_heads, value_size)]
    return [torch.randn(*batch, *shape, device=device).to(dtype) for shape in shapes]


def laid_out(tensor, order=None, offset=0, padding=0):
    """The same values, in this dimension order, `offset` elements into a buffer of NaN."""
    order = list(range(tensor.dim())) if order is None else list(order)
    shape = [tensor.shape[d] + padding for d in order]
    buffer = tensor.new_full((torch.Size(shape).numel() + offset,), torch.nan)
    view = buffer[offset:].view(shape).permute([order.index(d) for d in range(tensor.dim())])
    return view[tuple(slice(size) for size in tensor.shape)].copy_(tensor)


def poison_padding(tensor, lengths):
    rows = torch.arange(tensor.shape[-3], device=tensor.device)
    is_padding = rows >= lengths.to(tensor.device)[..., None]
    return tensor.masked_fill_(is_padding[..., None, None], torch.nan)


@contextmanager
def poisoned_allocations():
    """Results, copies and workspaces start as NaN, so that an unwritten element shows."""

    def poisoning(allocate):
        def wrapper(*args, **kwargs):
            tensor = allocate(*args, **kwargs)
            return tensor.fill_(torch.nan if tensor.is_floating_point() else 255)

        return wrapper

    with (
        mock.patch.object(torch.Tensor, "new_empty", poisoning(torch.Tensor.new_empty)),
        mock.patch.object(
            torch.Tensor, "new_empty_strided", poisoning(torch.Tensor.new_empty_strided)
        ),
        mock.patch.object(torch, "empty_permuted", poisoning(torch.empty_permuted)),
    ):
        yield


@contextmanager
def deterministic(enabled=True):
    torch.use_deterministic_algorithms(enabled, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def peak_bytes(function):
    """What a call allocates at its peak, and its result."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    result = function()
    return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before, result


def expected_backend(q, k, v):
    sizes = (*q.shape, *k.shape, *v.shape)
    fits = min(sizes) > 0 and max(q.shape[-1], v.shape[-1]) <= 512
    on_kernels = q.is_cuda and q.dtype != torch.float64 and fits
    return kernel_family() if on_kernels else "pytorch"


def assert_close(name, got, exact, plain, dtype, cancelling=0):
    """At most twice the error of plain PyTorch in the same dtype, plus a few ulps.

    `cancelling` is the size of terms that cancel on the way, whose ulps count too.
    """
    assert got.shape == exact.shape, name
    finite = exact.isfinite()
    assert torch.equal(got[~finite].double(), exact[~finite]), f"{name}: infinities differ"
    if not finite.any():
        return
    got, exact, plain = (t[finite].double() for t in (got, exact, plain))
    error, plain_error = (got - exact).abs().max(), (plain - exact).abs().max()
    accumulator = torch.promote_types(dtype, torch.float32)
    ulps = 2 * torch.finfo(dtype).eps * exact.abs().max()
    ulps += 4 * torch.finfo(accumulator).eps * max(cancelling, TYPICAL_SUM)
    # Where plain PyTorch overflows, it sets no standard.
    bound = 2 * plain_error.nan_to_num(0, 0) + ulps
    assert error <= bound, f"{name}: error {error:.3g}, plain PyTorch {plain_error:.3g}"


def assert_is_value(out, value):
    """For a row that sees one key. Split float32 holds 22 bits of it, and all else holds all."""
    is_split = out.is_cuda and out.dtype == torch.float32 and kernel_family() != "sm50"
    torch.testing.assert_close(out, value, rtol=is_split * 2**-21, atol=is_split * 2**-36)


def evaluate(function, arguments, grad_out, grad_lse):
    """The results and all gradients, by name. Slopes get one only if they require it."""
    leaves = {
        name: arguments[name].detach().requires_grad_()
        for name in DIFFERENTIABLE
        if arguments.get(name) is not None
        and (name != "alibi_slopes" or arguments[name].requires_grad)
    }
    out, lse = function(**{**arguments, **leaves})
    pairs = [(out, grad_out)] if grad_lse is None else [(out, grad_out), (lse, grad_lse)]
    upstream = [gradient.to(result.dtype) for result, gradient in pairs]
    gradients = torch.autograd.grad(
        [result for result, _ in pairs], list(leaves.values()), upstream
    )
    named = {f"grad_{name}": gradient for name, gradient in zip(leaves, gradients, strict=True)}
    return {"out": out.detach(), "lse": lse.detach(), **named}


def ours(**arguments):
    return fused_mha.attention(**arguments, return_lse=True)


def check(
    q,
    k,
    v,
    *,
    function=ours,
    grad_out=None,
    lse_gradient=True,
    reference=None,
    frozen=None,
    **options,
):
    """Holds the output, the LSE and every gradient to the oracle, and returns them.

    `reference` replaces `options` for the oracle. `frozen` are options that get no gradient.
    """
    function, definition = (partial(f, **frozen or {}) for f in (function, oracle.attention))
    assert fused_mha.explain(q, k, v, **options).backend == expected_backend(q, k, v)
    if grad_out is None:
        grad_out = torch.randn(*q.shape[:-1], v.shape[-1], device=q.device).to(q.dtype)
    grad_lse = None
    if lse_gradient:
        grad_lse = torch.randn(q.shape[:-1], device=q.device).to(q.dtype).mT
    tensors = {"q": q, "k": k, "v": v}
    plain_arguments = {**tensors, **(options if reference is None else reference)}
    exact_arguments = {
        name: value.double() if torch.is_tensor(value) and value.is_floating_point() else value
        for name, value in plain_arguments.items()
    }
    exact_arguments["float32_sums"] = q.dtype != torch.float64
    exact = evaluate(definition, exact_arguments, grad_out, grad_lse)
    plain = evaluate(definition, plain_arguments, grad_out, grad_lse)
    # A score's gradient is P * (dO . v - dO . O): exactly 0 for a lone key, but not once rounded.
    dot_size = (grad_out * exact["out"]).abs().sum(-1).mT
    terms = evaluate(definition, exact_arguments, torch.zeros_like(grad_out), dot_size)
    of_scores = {"grad_q", "grad_k", "grad_bias", "grad_sinks"} & set(terms)
    cancelling = {n: terms[n].abs().max() for n in of_scores if terms[n].numel()}

    if options.get("q_lengths") is not None:
        grad_out = poison_padding(grad_out.clone(), options["q_lengths"])
    with poisoned_allocations():
        got = evaluate(function, {**tensors, **options}, grad_out, grad_lse)

    assert got["out"].dtype == q.dtype
    assert got["lse"].dtype == torch.promote_types(q.dtype, torch.float32)
    for name, value in got.items():
        assert_close(name, value, exact[name], plain[name], q.dtype, cancelling.get(name, 0))
    if q.is_cuda and q.dtype == torch.float32:  # It may take other kernels without gradients.
        with poisoned_allocations(), torch.no_grad():
            results = function(**tensors, **options)
        for name, value in zip(("out", "lse"), results, strict=True):
            assert_close(f"{name} alone", value, exact[name], plain[name], q.dtype)
    return got
