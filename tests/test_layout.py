"""Only values and shapes decide a result, never strides, offsets or alignment."""

import itertools

import pytest
import torch
from harness import check, evaluate, laid_out, make_qkv, ours, poison_padding

import fused_mha


@pytest.mark.parametrize("order", list(itertools.permutations(range(4)))[::3], ids=str)
def test_output_keeps_the_order_of_q(device, order):
    q, k, v = (laid_out(t, order) for t in make_qkv(device, torch.float16, value_size=24))
    out = check(q, k, v, causal=True)["out"]
    assert out.permute(order).is_contiguous()


@pytest.mark.parametrize("offset", [1, 2, 3, 8])
@pytest.mark.parametrize("padding", [0, 3, 8])
def test_offsets_and_gaps(device, dtype, offset, padding):
    tensors = make_qkv(device, dtype, queries=64, size=64)
    q, k, v, grad_out = (laid_out(t, None, offset, padding) for t in (*tensors, tensors[0].flip(1)))
    check(q, k, v, grad_out=grad_out)


def test_nothing_beyond_the_head_size_is_read(device, half):
    q, k, v = (laid_out(t, padding=4) for t in make_qkv(device, half, size=100, value_size=20))
    assert not set(fused_mha.explain(q, k, v).copies) & {"q", "k", "v"}
    check(q, k, v)


@pytest.mark.parametrize("masked", [False, True])
def test_keys_and_values_share_a_buffer(device, dtype, masked):
    q = torch.randn(1, 1, 16, 128, device=device).to(dtype)
    k, v = torch.randn(1, 16, 1, 256, device=device).to(dtype).chunk(2, -1)
    check(q, k, v, mask=torch.ones(1, 16, dtype=torch.bool, device=device) if masked else None)


@pytest.mark.parametrize("dim", range(4))
@pytest.mark.parametrize("with_lengths", [False, True])
def test_broadcast_inputs(device, half, dim, with_lengths):
    q, k, v = make_qkv(device, half, queries=150)
    lengths = {"kv_lengths": torch.tensor([140, 9])} if with_lengths else {}
    check(q.narrow(dim, 0, 1).expand_as(q), k, v, **lengths)
    check(q, k.narrow(dim, 0, 1).expand_as(k), v.narrow(dim, 0, 1).expand_as(v), **lengths)


@pytest.mark.parametrize("batch", [(), (2, 3), (2, 3, 2), (2, 1, 3, 2)], ids=str)
@pytest.mark.parametrize("with_lengths", [False, True])
def test_batch_dimensions_in_any_order(device, batch, with_lengths):
    rank = len(batch) + 3
    q, k, v = make_qkv(device, torch.bfloat16, batch, heads=2)
    options = {}
    if with_lengths:
        options["kv_lengths"] = torch.randint(34, (*batch, 2), device=device)[..., 0]
        poison_padding(k, options["kv_lengths"])
    check(q, k, v, **options)
    reverse = [*reversed(range(rank - 1)), rank - 1]
    check(laid_out(q, reverse), laid_out(k, padding=8), v, **options)


def test_upstream_gradient_in_any_layout(device, dtype):
    q, k, v = make_qkv(device, dtype)
    check(q, k, v, grad_out=laid_out(torch.randn_like(q), (0, 2, 1, 3)))
    check(q, k, v, grad_out=q.new_ones(()).expand_as(q), lse_gradient=False)


@pytest.mark.parametrize("shape", [(3, 4, 43, 43), (3, 1, 43, 43), (43, 1), (43,), ()], ids=str)
def test_bias_keeps_its_shape(device, shape):
    bias = laid_out(torch.randn(shape, device=device).half(), offset=1)
    got = check(*make_qkv(device, torch.float16, (3,), queries=43), bias=bias)
    assert got["grad_bias"].shape == shape


def test_more_items_than_a_grid_dimension(device):
    q, k, v = make_qkv(device, torch.float16, (65536,), queries=4, heads=1)
    check(q, k, v)


def test_inputs_are_left_alone(device, dtype):
    q, k, v = make_qkv(device, dtype, heads=1)
    arguments = {"q": q, "k": k, "v": v, "kv_lengths": torch.tensor([3, 20], device=device)}
    before = {name: t.clone() for name, t in arguments.items()}
    evaluate(ours, arguments, torch.randn_like(q), None)
    torch.testing.assert_close(arguments, before, atol=0, rtol=0)
