"""float32, and bfloat16 where it is scaled into float16, over their whole range."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from harness import evaluate, expected_backend, make_qkv, needs_gpu, ours
from oracle import attention as oracle

import fused_mha

ROWS, CHANNELS, WHOLE = (-1,), (-3,), (-3, -2, -1)


def sizes_between(low, high, tensor, dimension):
    shape = [size if d == dimension % 4 else 1 for d, size in enumerate(tensor.shape)]
    return 10 ** torch.empty(shape, device=tensor.device).uniform_(low, high)


def uneven_rows(t):
    """In documents of 50 keys, so that the largest row is not in every sum."""
    for name, low, high in (("q", -8, 0.3), ("k", -8, 0.3), ("v", -10, 10), ("grad_out", -12, 0)):
        t[name] *= sizes_between(low, high, t[name], 1)
    ids = torch.arange(t["q"].shape[1], device=t["q"].device) // 50
    t["mask"] = ids[:, None] == ids


def uneven_channels(t):
    sizes = sizes_between(-6, 6, t["q"], -1)
    t["q"] *= sizes
    t["k"] /= sizes
    for name in ("v", "grad_out"):
        t[name] *= sizes_between(-8, 8, t[name], -1)


def outliers(t):
    for name, size in (("q", 20), ("k", 20), ("v", 1e5), ("grad_out", 1e5)):
        t[name] *= torch.where(torch.rand_like(t[name]) < 1e-3, size, 1)


def huge_hidden_keys(t):
    is_hidden = torch.rand(t["k"].shape[1], device=t["k"].device) < 0.2
    t["k"][:, is_hidden] *= 1e25
    t["v"][:, is_hidden] *= 1e25
    t["mask"] = ~is_hidden.repeat(t["q"].shape[1], 1)


def scaled(scale=None, **factors):
    def change(t):
        t.update({name: t[name] * factor for name, factor in factors.items()}, scale=scale)

    return change


# How inputs are changed, and the dimensions over which a result's size is taken.
INPUTS = {
    "normal": (scaled(), WHOLE),
    "peaked": (scaled(q=2, k=2), WHOLE),
    "all tiny": (scaled(q=1e-15, k=1e-15, v=1e-15), WHOLE),
    "all huge": (scaled(q=1e15, k=1e15, v=1e15, scale=1e-31), WHOLE),
    "opposite": (scaled(q=1e15, k=1e-15, v=1e-15, grad_out=1e15), WHOLE),
    "tiny loss": (scaled(grad_out=1e-30), WHOLE),
    "rows": (uneven_rows, ROWS),
    "channels": (uneven_channels, CHANNELS),
    "outliers": (outliers, WHOLE),
    "hidden": (huge_hidden_keys, WHOLE),
}


def pytorch(q, k, v, mask=None, scale=None, dropout_p=0):
    heads_first = (t.transpose(1, 2) for t in (q, k, v))
    out = F.scaled_dot_product_attention(*heads_first, mask, dropout_p, scale=scale).transpose(1, 2)
    return out, out


def errors(functions, tensors, over, definition=oracle):
    """For each function, the mean square errors of the output and the gradients."""
    grad_out = tensors.pop("grad_out")
    wide = {name: t.double() if name in ("q", "k", "v") else t for name, t in tensors.items()}
    exact = evaluate(definition, wide, grad_out, None)
    del exact["lse"]
    sizes = {name: t.square().mean(over, keepdim=True) for name, t in exact.items()}
    for function in functions:
        got = evaluate(function, tensors, grad_out, None)
        yield {n: ((got[n] - t).square() / sizes[n]).mean().sqrt().item() for n, t in exact.items()}


def make_tensors(device, dtype, change, queries, keys, size, heads=2):
    q, k, v = make_qkv(device, torch.float32, (2,), queries, keys, heads, size=size)
    tensors = {"q": q, "k": k, "v": v, "grad_out": torch.randn_like(q)}
    change(tensors)
    for name in ("q", "k", "v", "grad_out"):
        tensors[name] = tensors[name].to(dtype)
    q, k, v = (tensors[name] for name in "qkv")
    assert fused_mha.explain(q, k, v).backend == expected_backend(q, k, v)
    return tensors


def assert_within(factor, got, standard):
    assert all(got[name] <= factor * standard[name] for name in got), f"{got} against {standard}"


@pytest.mark.parametrize("kind", INPUTS)
@pytest.mark.parametrize("size", [32, 64, 128, 256])
def test_errors_are_at_most_twice_pytorchs(device, kind, size):
    change, over = INPUTS[kind]
    tensors = make_tensors(device, torch.float32, change, 400, 400, size)
    assert_within(2, *errors((ours, pytorch), tensors, over))


@pytest.mark.parametrize("kind", INPUTS)
def test_bfloat16_keeps_its_range(gpu, kind):
    change, over = INPUTS[kind]
    tensors = make_tensors(gpu, torch.bfloat16, change, 400, 400, 64)
    assert_within(2, *errors((ours, oracle), tensors, over))


@pytest.mark.parametrize(("queries", "keys"), [(130, 65536), (65536, 130)])
def test_long_sums_do_not_drift(gpu, queries, keys):
    def positive(t):
        t["v"] += 1
        t["grad_out"] += 1

    tensors = make_tensors(gpu, torch.float32, positive, queries, keys, 64, heads=1)
    assert_within(2, *errors((ours, pytorch), tensors, WHOLE))


@pytest.mark.parametrize(
    ("queries", "keys", "size"), [(16, 118, 192), (4, 300, 128), (60, 60, 64)], ids=str
)
def test_peaked_rows_get_the_same_probabilities_in_backward(gpu, queries, keys, size):
    """With few queries or keys, forward has kernels that round a score otherwise."""
    q, k, v = make_qkv(gpu, torch.float32, (8,), queries, keys, 6, 2, size)
    tensors = {"q": q, "k": k, "v": v, "grad_out": torch.randn_like(q), "scale": 1.0}
    got, standard = errors((ours, oracle), tensors, WHOLE)
    assert got["grad_v"] <= 2 * standard["grad_v"]


def test_uneven_channels_with_grouped_heads_and_packed_items(gpu):
    q, k, v = make_qkv(gpu, torch.float32, (1,), 300, heads=4, kv_heads=2, size=36)
    grad_out, offsets = torch.randn_like(q), torch.tensor([0, 70, 70, 201, 300], device=gpu)
    sizes = torch.ones(1, 300, 2, 36, device=gpu)
    sizes[:, 70:201, 1, ::3] = 2.0**-40
    of_queries = sizes.repeat_interleave(2, 2)

    def packed(q, k, v):
        return fused_mha.varlen_attention(q[0], k[0], v[0], offsets, offsets, return_lse=True)

    even = evaluate(packed, {"q": q, "k": k, "v": v}, grad_out[0], None)
    uneven = {"q": q * of_queries, "k": k / sizes, "v": v * sizes}
    got = evaluate(packed, uneven, (grad_out / of_queries)[0], None)
    factors = {"out": of_queries[0], "grad_q": 1 / of_queries, "grad_k": sizes, "grad_v": 1 / sizes}
    for name, factor in factors.items():
        torch.testing.assert_close(got[name] / factor, even[name], atol=2e-6, rtol=0)


@pytest.mark.parametrize("value", [torch.inf, torch.nan])
@pytest.mark.parametrize("name", ["q", "k", "v", "grad_out"])
def test_one_element_that_is_not_finite_shows(device, name, value):
    tensors = make_tensors(device, torch.float32, scaled(), 200, 200, 64)
    tensors[name][0, 77, 1, 5] = value
    grad_out = tensors.pop("grad_out")
    got = evaluate(ours, tensors, grad_out, None)
    assert not got["grad_k"][0, :, 1].isfinite().all()
    assert got["out"][0, :, 1].isfinite().all() == (name == "grad_out")
    assert all(t[1].isfinite().all() for t in got.values())
    if name == "v":
        assert got["out"][0, :, 1].isfinite().all(0).tolist() == [c != 5 for c in range(64)]


@pytest.mark.parametrize("kind", ["plain", "causal", "padded", "bias", "dropout"])
@pytest.mark.parametrize(("length", "size"), [(62, 64), (256, 32), (801, 64), (2048, 128)])
@needs_gpu
def test_errors_on_random_inputs_are_no_larger_than_pytorchs(kind, length, size):
    q, k, v = make_qkv("cuda", torch.float32, (4,), length, heads=2, size=size)
    grad_out, index = torch.randn_like(q), torch.arange(length, device="cuda")
    lengths = torch.randint(length // 8, length + 1, (4,), device="cuda")
    bias = torch.randn(2, length, length, device="cuda")
    options, mask = {
        "causal": ({"causal": True}, index[:, None] >= index),
        "padded": ({"kv_lengths": lengths}, index < lengths[:, None, None, None]),
        "bias": ({"bias": bias}, bias),
    }.get(kind, ({}, None))
    dropout_p = 0.1 * (kind == "dropout")

    def error(function):
        def seeded(q, k, v):
            torch.manual_seed(1)
            return function(q, k, v)

        # Each has its own draw, which values of one key each reveal.
        keys = torch.eye(-(-length // size) * size, device="cuda")[:length, None].expand(
            4, -1, 2, -1
        )
        weights = torch.cat([seeded(q * 0, k, t.contiguous())[0] for t in keys.split(size, -1)], -1)
        factors = (weights[..., :length].transpose(1, 2) != 0).double() / (1 - dropout_p)
        exact = partial(oracle, **options, dropout_factors=factors)
        return next(errors([seeded], {"q": q, "k": k, "v": v, "grad_out": grad_out}, WHOLE, exact))

    got = error(lambda q, k, v: ours(q=q, k=k, v=v, dropout_p=dropout_p, **options))
    assert_within(1, got, error(partial(pytorch, mask=mask, dropout_p=dropout_p)))
