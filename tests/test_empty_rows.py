"""Hidden keys, rows that see nothing, and sizes of 0."""

import math

import pytest
import torch
from harness import assert_is_value, check, make_qkv, poison_padding

import fused_mha


def test_hidden_row_gives_zeros(device, dtype):
    q, k, v = make_qkv(device, dtype, queries=6, keys=10)
    mask = torch.ones(6, 10, dtype=torch.bool, device=device).tril()
    mask[5] = False
    got = check(q, k, v, mask=mask)
    assert not got["out"][:, 5].any()
    assert not got["grad_q"][:, 5].any()
    assert (got["lse"][..., 5] == -math.inf).all()


def test_queries_before_the_first_key_give_zeros(device, dtype):
    got = check(*make_qkv(device, dtype, queries=300, keys=20), causal=True)
    assert not got["out"][:, :280].any()
    assert not got["grad_q"][:, :280].any()


def test_bias_of_minus_infinity_hides_a_row(device, dtype):
    bias = torch.randn(33, 33, device=device)
    bias[4] = -math.inf
    got = check(*make_qkv(device, dtype), bias=bias)
    assert not got["out"][:, 4].any()


def test_a_sink_is_the_lse_of_an_empty_row_but_not_of_padding(device):
    q, k, v = make_qkv(device, torch.float32, (1,), queries=4, keys=1)
    sinks = torch.randn(4, device=device)
    lse = check(q, k, v, causal=True, q_lengths=torch.tensor([3]), sinks=sinks)["lse"]
    assert torch.equal(lse[0, :, 0], sinks)
    assert (lse[0, :, 3] == -math.inf).all()


@pytest.mark.parametrize("value", [-1e9, torch.finfo(torch.float32).min])
def test_a_finite_bias_never_hides(device, dtype, value):
    q, k, v = make_qkv(device, dtype)
    bias = torch.zeros(33, 33, device=device)
    bias[7] = value
    out = check(q, k, v, bias=bias)["out"]
    torch.testing.assert_close(out[:, 7], v.float().mean(1).to(dtype))


def test_no_finite_score_stands_in_for_hidden(device):
    q, k, v = (
        torch.tensor(values, device=device)[:, None, None]
        for values in ([300.0], [-300.0, -300, 1], [2.0, 4, 100])
    )
    mask = torch.tensor([1, 1, 0], device=device)
    out, lse = fused_mha.attention(q, k, v, scale=1, mask=mask, return_lse=True)
    assert out.item() == 3
    assert lse.item() == pytest.approx(-90000 + math.log(2), abs=0.01)


def test_key_mask_is_not_a_length(device):
    q, k, v = make_qkv(device, torch.float32, keys=6)
    out = fused_mha.attention(q, k, v, mask=torch.tensor([0, 0, 1, 1, 0, 1], device=device))
    torch.testing.assert_close(out, fused_mha.attention(q, k[:, [2, 3, 5]], v[:, [2, 3, 5]]))


def test_nothing_past_a_length_reaches_the_result(device, dtype):
    q, k, v = make_qkv(device, dtype, queries=1, keys=8, heads=1, size=64)
    lengths = torch.tensor([1, 8], device=device)
    got = check(q, poison_padding(k, lengths), poison_padding(v, lengths), kv_lengths=lengths)
    assert_is_value(got["out"][0, 0], v[0, 0])
    assert not got["grad_k"][0, 1:].any()
    assert not got["grad_v"][0, 1:].any()


@pytest.mark.parametrize(
    "sizes",
    [
        {"batch": (0,)},
        {"batch": (2, 0)},
        {"queries": 0, "keys": 5},
        {"queries": 5, "keys": 0},
        {"queries": 0, "keys": 0},
        {"heads": 0, "kv_heads": 0},
        {"heads": 0, "kv_heads": 2},
        {"size": 0, "value_size": 4},
        {"value_size": 0},
    ],
    ids=str,
)
@pytest.mark.parametrize("with_options", [False, True])
def test_any_size_may_be_zero(device, dtype, sizes, with_options):
    q, k, v = make_qkv(device, dtype, **sizes)
    options = {"scale": 0.3}
    if with_options:
        bias = torch.randn(q.shape[-3], k.shape[-3], device=device)
        options.update(causal=True, bias=bias, sinks=torch.randn(q.shape[-2], device=device))
    check(q, k, v, **options)
    assert fused_mha.attention(q, k, v, dropout_p=0.5, **options).isfinite().all()
