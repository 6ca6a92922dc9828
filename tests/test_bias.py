"""A bias and its gradient, in every broadcast and layout."""

import itertools

import pytest
import torch
from harness import check, deterministic, evaluate, make_qkv, ours, peak_bytes

import fused_mha


@pytest.mark.parametrize(
    "kept", list(itertools.product([0, 1], repeat=5)), ids=lambda k: "".join(map(str, k))
)
def test_every_broadcast(device, kept):
    full = (2, 3, 2, 140, 200)
    q, k, v = make_qkv(device, torch.float16, full[:2], 140, 200, 2, 1, 40)
    shape = [size if keeps else 1 for size, keeps in zip(full, kept, strict=True)]
    check(q, k, v, bias=torch.randn(shape, device=device), causal=sum(kept) % 2 == 0)


@pytest.mark.parametrize("size", [32, 64, 128, 256])
@pytest.mark.parametrize("keys", [264, 263])
@pytest.mark.parametrize("is_float32", [False, True])
@pytest.mark.parametrize("items", [1, 40])
def test_each_way_into_the_kernels(gpu, size, keys, is_float32, items):
    dtype = torch.float16 if (items == 1) == is_float32 else torch.bfloat16
    q, k, v = make_qkv(gpu, dtype, (items,), 384, keys, 4, 2, size)
    bias = torch.randn(4, 384, keys, device=gpu)
    with deterministic(keys == 264 and items == 1):
        check(q, k, v, bias=bias if is_float32 else bias.to(dtype))


def test_a_bias_with_heads_innermost(device, dtype):
    bias = torch.randn(70, 70, 4, device=device).to(dtype).permute(2, 0, 1)
    check(*make_qkv(device, dtype, queries=70), bias=bias)


def test_three_batch_dimensions_that_do_not_merge(device):
    q, k, v = make_qkv(device, torch.float16, (2, 3, 2), 20)
    bias = torch.randn(2, 1, 2, 4, 20, 20, device=device)
    mask = torch.rand(3, 1, 1, 20, 20, device=device) < 0.8
    check(q, k, v, bias=bias, mask=mask, kv_lengths=torch.randint(21, (2, 3, 2)))


def test_two_batch_dimensions_need_no_copy(gpu):
    q, k, v = make_qkv(gpu, torch.bfloat16, (2, 6), 48, size=32)
    options = {
        "bias": torch.randn(2, 1, 4, 48, 48, device=gpu, requires_grad=True),
        "mask": torch.rand(6, 1, 48, 48, device=gpu) < 0.8,
        "kv_lengths": torch.randint(49, (2, 6), device=gpu),
    }
    assert fused_mha.explain(q, k, v, **options).copies == ()
    check(q, k, v, **options)


@pytest.mark.parametrize("repeatable", [False, True])
def test_a_shared_bias_trains_without_a_tensor_of_all_scores(gpu, repeatable):
    q, k, v = make_qkv(gpu, torch.float16, (32,), 1024, size=32)
    arguments = {"q": q, "k": k, "v": v, "bias": torch.randn(1, 4, 1024, 1024, device=gpu).half()}
    with deterministic(repeatable):
        peak, first = peak_bytes(lambda: evaluate(ours, arguments, q, None))
        second = evaluate(ours, arguments, q, None)
    assert peak < 32 * arguments["bias"].nbytes / 2
    assert torch.equal(first["grad_bias"], second["grad_bias"])
