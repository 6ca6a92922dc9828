"""Scores of any size or sign, and the accuracy of float32."""

import oracle
import pytest
import torch
from harness import check, evaluate, make_qkv, ours

import fused_mha


@pytest.mark.parametrize("causal", [False, True])
def test_peaked_scores(device, dtype, causal):
    q, k, v = make_qkv(device, dtype, queries=400, size=64)
    check(q * 3, k * 3, v, causal=causal)


@pytest.mark.parametrize("direction", [1, -1])
@pytest.mark.parametrize("span", [8, 60, 600])
def test_scores_that_rise_or_fall_along_the_keys(device, half, direction, span):
    q, k, v = make_qkv(device, half, (1,), queries=130, keys=900, heads=2, size=64)
    q[..., 0] = 8
    k[..., 0] = direction * torch.linspace(0, span, 900, device=device)[:, None]
    check(q, k, v)


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("length", [192, 200])
def test_all_scores_far_below_zero(device, masked, length):
    q, k, v = (t / 8 for t in make_qkv(device, torch.bfloat16, queries=length, size=64))
    q[..., 0], k[..., 0] = 10, -100
    mask = torch.ones(length, length, dtype=torch.bool, device=device) if masked else None
    got = check(q, k, v, mask=mask)
    assert got["lse"].max() < -115


@pytest.mark.parametrize("size", [1e3, 1e9, 1e18])
def test_huge_scores_pick_the_best_key(device, size):
    q, k, v = make_qkv(device, torch.bfloat16, (1,), queries=150, keys=300, heads=1, size=64)
    k = torch.nn.functional.normalize(k, dim=-1) * size
    best = torch.randperm(300, device=device)[:150]
    q = k[:, best]
    got = evaluate(ours, {"q": q, "k": k, "v": v}, torch.ones_like(q), None)
    assert torch.equal(got["out"], v[:, best])
    assert torch.equal(got["grad_v"], torch.zeros_like(v).index_fill_(1, best, 1))
    assert all(value.isfinite().all() for value in got.values())


@pytest.mark.parametrize("scale", [0.0, -1.0, 1e-42])
@pytest.mark.parametrize("causal", [False, True])
def test_scale_may_be_zero_or_negative(device, dtype, scale, causal):
    check(*make_qkv(device, dtype, queries=300), causal=causal, scale=scale)


@pytest.mark.parametrize("precision", ["high", "medium"])
@pytest.mark.parametrize("softcap", [None, 30])
def test_float32_ignores_the_matmul_precision(device, precision, softcap):
    q, k, v = make_qkv(device, torch.float32, queries=200, size=64)
    arguments, grad_out = {"q": q, "k": k, "v": v, "softcap": softcap}, torch.randn_like(q)
    strict = evaluate(ours, arguments, grad_out, None)
    torch.set_float32_matmul_precision(precision)
    try:
        relaxed = evaluate(ours, arguments, grad_out, None)
    finally:
        torch.set_float32_matmul_precision("highest")
    torch.testing.assert_close(relaxed, strict, atol=5e-6, rtol=0)


def test_infinity_in_a_visible_key_shows(device, dtype):
    q, k, v = make_qkv(device, dtype, queries=300)
    k[0, 17, 1], v[1, 280, 2] = torch.nan, torch.inf
    out = fused_mha.attention(q, k, v)
    assert out[0, :, 1].isnan().all()
    assert not out[1, :, 2].isfinite().any()
    assert out[:, :, 0].isfinite().all()


@pytest.mark.parametrize("size", [1, 24, 72, 96, 100, 160, 256, 257, 512, 513])
@pytest.mark.parametrize("value_size", [None, 40])
def test_head_sizes(device, dtype, size, value_size):
    check(*make_qkv(device, dtype, (1,), queries=70, heads=2, size=size, value_size=value_size))


@pytest.mark.parametrize("size", [64, 256])
@pytest.mark.parametrize("softcap", [None, 1e4])
@pytest.mark.parametrize(("queries", "keys"), [(300, 200), (40, 3000)])
def test_gradients_that_sum_along_rows_do_not_see_the_rounded_output(
    gpu, half, size, softcap, queries, keys
):
    q, k, v = make_qkv(gpu, half, (2,), queries, keys, 4, 2, size)
    arguments = {
        "q": q * 0 if softcap else q,  # tanh is approximate elsewhere.
        "k": k,
        "v": v,
        "softcap": softcap,
        "causal": True,
        "bias": torch.randn(4, queries, 1, device=gpu),
        "sinks": torch.randn(4, device=gpu) + 4,
        "alibi_slopes": (torch.rand(4, device=gpu) / 64).requires_grad_(),
    }
    grad_out, grad_lse = torch.randn_like(q), torch.randn(2, 4, queries, device=gpu)
    wide = {n: t.double() if torch.is_tensor(t) else t for n, t in arguments.items()}
    exact = evaluate(oracle.attention, wide, grad_out, grad_lse)
    got = evaluate(ours, arguments, grad_out, grad_lse)
    for name in ("grad_bias", "grad_sinks", "grad_alibi_slopes"):
        assert (got[name] - exact[name]).abs().max() < 2e-5 * exact[name].abs().max(), name


def test_float32_sums_over_long_sequences(gpu):
    for queries, keys in ((30000, 40), (40, 30000)):
        q, k, v = make_qkv(gpu, torch.float32, (1,), queries, keys, 4, 1, 64)
        check(q, k, v + 1, grad_out=torch.rand_like(q))
