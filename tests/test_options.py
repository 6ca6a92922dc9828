"""Every option, alone and in combination."""

import pytest
import torch
from harness import assert_is_value, check, make_qkv, poison_padding
from hypothesis import given, settings
from hypothesis import strategies as st

import fused_mha

pytestmark = pytest.mark.usefixtures("small_chunks")

SIDES = st.sampled_from([None, -1, 0, 1, 7, 20, 2**70])


@st.composite
def problems(draw, device):
    torch.manual_seed(draw(st.integers(0, 1000)))
    dtype = draw(st.sampled_from([torch.float16, torch.bfloat16, torch.float32, torch.float64]))
    batch = draw(st.sampled_from([(2,), (), (3, 2), (1,), (2, 1, 2)]))
    queries, keys = draw(st.integers(1, 24)), draw(st.integers(1, 24))
    heads, kv_heads = draw(st.sampled_from([(1, 1), (2, 2), (4, 2), (3, 1)]))
    sizes = draw(st.sampled_from([(8, 8), (5, 12), (16, 3)]))
    q, k, v = make_qkv(device, dtype, batch, queries, keys, heads, kv_heads, *sizes)

    def broadcast_shape():
        shape = [size if draw(st.booleans()) else 1 for size in (*batch, heads, queries, keys)]
        return shape[draw(st.integers(0, len(shape))) :]

    def lengths(size, *tensors):
        value = torch.randint(
            size + 1, batch, dtype=draw(st.sampled_from([torch.int32, torch.int64]))
        )
        for tensor in tensors:
            poison_padding(tensor, value)
        return value.to(draw(st.sampled_from(["cpu", device])))

    def randn(*shape):
        return torch.randn(shape, device=device)

    makers = {
        "causal": lambda: draw(st.sampled_from([True, "top_left"])),
        "window": lambda: (draw(SIDES), draw(SIDES)),
        "mask": lambda: (randn(*broadcast_shape()) < 0.7).to(
            draw(st.sampled_from([torch.bool, torch.int64]))
        ),
        "bias": lambda: randn(*broadcast_shape()).to(draw(st.sampled_from([dtype, torch.float32]))),
        "q_lengths": lambda: lengths(queries, q),
        "kv_lengths": lambda: lengths(keys, k, v),
        "segment_ids": lambda: tuple(
            torch.randint(2, (*batch, size), device=device) for size in (queries, keys)
        ),
        "scale": lambda: draw(st.sampled_from([0.0, -0.5, 1.0])),
        "softcap": lambda: draw(st.sampled_from([0, 1.5, 30.0])),
        "alibi_slopes": lambda: (
            randn(*draw(st.sampled_from([(), batch])), heads)
            .abs()
            .div(4)
            .requires_grad_(draw(st.booleans()))
        ),
        "sinks": lambda: randn(heads),
    }
    options = {name: make() for name, make in makers.items() if draw(st.booleans())}
    return q, k, v, options


@settings(max_examples=200)
@given(st.data())
def test_options_combine(device, data):
    q, k, v, options = data.draw(problems(device))
    check(q, k, v, **options)


def test_one_tensor_of_segment_ids_serves_both_sides(device):
    ids = torch.tensor([[0] * 10 + [1] * 23, [5] * 30 + [0] * 3], device=device)
    check(*make_qkv(device, torch.float32), segment_ids=ids, causal=True)


def test_right_padded_causal_batch_needs_only_kv_lengths(device, dtype):
    q, k, v = make_qkv(device, dtype, queries=12)
    padded = fused_mha.attention(q, k, v, causal=True, kv_lengths=torch.tensor([7, 12]))
    alone = fused_mha.attention(q[0, :7], k[0, :7], v[0, :7], causal=True)
    torch.testing.assert_close(padded[0, :7], alone)


def test_one_query_sees_all_keys_or_the_first(device, dtype):
    q, k, v = make_qkv(device, dtype, queries=1, keys=6)
    assert torch.equal(fused_mha.attention(q, k, v, causal=True), fused_mha.attention(q, k, v))
    assert_is_value(fused_mha.attention(q, k, v, causal="top_left"), v[:, :1])


@pytest.mark.parametrize(
    ("queries", "keys", "window", "query", "seen"),
    [(8, 8, (3, 0), 5, [2, 3, 4, 5]), (8, 8, (0, 0), 3, [3]), (2, 6, (1, 0), 0, [3, 4])],
)
def test_window_edges(device, dtype, queries, keys, window, query, seen):
    q, k, _ = make_qkv(device, dtype, (), queries, keys, heads=1)
    v = torch.eye(keys, device=device, dtype=dtype)[:, None]
    out = fused_mha.attention(q, k, v, window=window)
    assert out[query, 0].nonzero().flatten().tolist() == seen


def test_float32_bias_is_read_as_float32(device):
    q, k, v = make_qkv(device, torch.float16, queries=32)
    future = torch.full((32, 32), -torch.inf, device=device).triu(1)
    torch.testing.assert_close(
        check(q, k, v, bias=future)["out"],
        fused_mha.attention(q, k, v, causal=True),
        atol=2e-3,
        rtol=0,
    )
    got = check(q, k, v, bias=torch.full((32, 32), 70000.0, device=device))
    assert got["grad_bias"].dtype == torch.float32
