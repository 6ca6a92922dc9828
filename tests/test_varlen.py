"""Packed sequences."""

import itertools

import oracle
import pytest
import torch
from harness import assert_close, deterministic, evaluate, make_qkv, poisoned_allocations
from hypothesis import given, settings
from hypothesis import strategies as st

import fused_mha
from fused_mha import varlen_attention


def offsets_of(lengths, device="cpu", dtype=torch.int32):
    return torch.tensor([0, *itertools.accumulate(lengths)], device=device, dtype=dtype)


def check(q, k, v, q_offsets, kv_offsets, **options):
    """Against the oracle on each sequence. Padding holds NaN."""
    spans = [
        [slice(*pair) for pair in itertools.pairwise(o.tolist())] for o in (q_offsets, kv_offsets)
    ]

    def one_by_one(q, k, v, alibi_slopes=None, **options):
        out = q.new_zeros(*q.shape[:2], v.shape[2])
        lse = torch.full_like(q[..., 0].mT, -torch.inf)
        for item, (rows, columns) in enumerate(zip(*spans, strict=True)):
            slopes = None if alibi_slopes is None else alibi_slopes.expand(len(spans[0]), -1)[item]
            out[rows], lse[:, rows] = oracle.attention(
                q[rows], k[columns], v[columns], alibi_slopes=slopes, **options
            )
        return out, lse

    def packed(q, k, v, **options):
        return varlen_attention(
            q, k, v, q_offsets, kv_offsets, return_lse=True, max_seqlen_q=1, **options
        )

    grad_out = torch.randn(*q.shape[:2], v.shape[2], device=q.device).to(q.dtype)
    grad_lse = torch.randn_like(q[..., 0].mT)
    for tensor, offsets in ((q, q_offsets), (k, kv_offsets), (v, kv_offsets)):
        tensor[offsets[-1] :] = torch.nan
    arguments = {"q": q, "k": k, "v": v, **options}
    widened = {name: t.double() if torch.is_tensor(t) else t for name, t in arguments.items()}
    exact, plain = (evaluate(one_by_one, each, grad_out, grad_lse) for each in (widened, arguments))
    grad_out[q_offsets[-1] :] = torch.nan
    with poisoned_allocations():
        got = evaluate(packed, arguments, grad_out, grad_lse)
    for name, value in got.items():
        assert_close(name, value, exact[name], plain[name], q.dtype)


LENGTHS = st.sampled_from([0, 1, 15, 16, 17, 128, 129]) | st.integers(0, 300)


@pytest.mark.parametrize("size", [24, 64, 128, 256])
@settings(max_examples=12)
@given(st.data())
def test_random_batches(device, size, data):
    def pick(*values):
        return data.draw(st.sampled_from(values))

    pairs = [(3, 5), *data.draw(st.lists(st.tuples(LENGTHS, LENGTHS), max_size=5))][::-1]
    offsets = [
        offsets_of(side, pick(device, "cpu"), pick(torch.int32, torch.int64))
        for side in zip(*pairs, strict=True)
    ]
    totals = [int(side[-1]) + pick(0, 150) for side in offsets]
    dtype = pick(torch.float16, torch.bfloat16, torch.float32)
    options = {
        "causal": pick(False, True, "top_left"),
        "window": pick(None, (40, 9)),
        "softcap": pick(None, 4.0),
        "sinks": pick(None, 1) and torch.randn(4, device=device),
        "alibi_slopes": (shape := pick(None, None, (4,), (len(pairs), 4)))
        and torch.rand(shape, device=device).div(8).requires_grad_(pick(False, True)),
    }
    with deterministic(pick(False, True)):
        check(*make_qkv(device, dtype, (), *totals, 4, pick(4, 1), size), *offsets, **options)


def test_keys_without_queries_get_zero_gradients(device, dtype):
    q, k, v = make_qkv(device, dtype, (), 5, 20, size=256)
    check(q, k, v, torch.tensor([0, 0, 5, 5]), torch.tensor([0, 7, 12, 20]))


def test_enough_sequences_to_be_ordered(gpu):
    offsets = offsets_of(torch.randint(500, (60,)).tolist(), gpu)
    check(
        *make_qkv(gpu, torch.float16, (), int(offsets[-1]), heads=16, size=64),
        offsets,
        offsets,
        causal=True,
    )


def test_a_hundred_thousand_sequences(device):
    q, k, v = make_qkv(device, torch.float16, (100_000,), 2, heads=1, size=8)
    offsets = torch.arange(100_001, device=device) * 2

    def packed(q, k, v):
        out = varlen_attention(*(t.flatten(0, 1) for t in (q, k, v)), offsets, offsets)
        return out.view_as(q), out

    got, expected = (
        evaluate(f, {"q": q, "k": k, "v": v}, q, None) for f in (packed, oracle.attention)
    )
    for name in ("out", "grad_q", "grad_k", "grad_v"):
        torch.testing.assert_close(got[name], expected[name], atol=0.03, rtol=0.01)


@pytest.mark.parametrize(("queries", "keys", "lengths"), [(0, 4, [0]), (4, 0, [0]), (4, 4, [])])
def test_nothing_to_attend_to(device, queries, keys, lengths):
    q, k, v = make_qkv(device, torch.float16, (), queries, keys)
    out, lse = varlen_attention(q, k, v, *[offsets_of(lengths)] * 2, return_lse=True)
    assert out.shape == q.shape
    assert not out.any()
    assert lse.isneginf().all()


def test_dropout_draws_as_in_a_batch(device):
    q, k, v = (t.requires_grad_() for t in make_qkv(device, torch.float32, (3,), 37))

    def step(run):
        torch.manual_seed(5)
        out = run().view_as(q)
        return out, torch.autograd.grad(out.square().sum(), (q, k, v))

    flat, offsets = [t.flatten(0, 1) for t in (q, k, v)], [offsets_of([37] * 3)] * 2
    torch.testing.assert_close(
        step(lambda: varlen_attention(*flat, *offsets, dropout_p=0.4)),
        step(lambda: fused_mha.attention(q, k, v, dropout_p=0.4)),
    )


def test_every_derivative():
    tensors = [t.requires_grad_() for t in make_qkv("cpu", torch.float64, (), 6, heads=1, size=2)]

    def run(*qkv):
        return varlen_attention(*qkv, offsets_of([2, 3]), offsets_of([4, 2]), causal=True)

    assert torch.autograd.gradcheck(run, tensors, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(run, tensors, check_fwd_over_rev=True)


def test_opcheck_and_vmap(device):
    q, k, v = (t.requires_grad_() for t in make_qkv(device, torch.float16, (), 30))
    offsets = [offsets_of([7, 20], device)] * 2
    outcomes = torch.library.opcheck(
        torch.ops.fused_mha.varlen_attention.default, (q, k, v, *offsets)
    )
    assert set(outcomes.values()) == {"SUCCESS"}

    gradient = torch.func.grad(lambda q: varlen_attention(q, k, v, *offsets).square().sum())
    torch.testing.assert_close(torch.vmap(gradient)(torch.stack([k, q]))[1], gradient(q))


@pytest.mark.parametrize(
    ("offsets", "message"),
    [
        ([1, 4, 9], "cu_seqlens_k must rise from 0 to at most 9, got 1"),
        ([0, 5, 4], "got 4"),
        ([0, 5, 10], "got 10"),
        ([0, 9], r"both be \[sequences \+ 1\], got \[3\] and \[2\]"),
    ],
)
def test_bad_offsets_are_named(device, offsets, message):
    with pytest.raises(ValueError, match=message):
        varlen_attention(
            *make_qkv(device, torch.float16, (), 9), offsets_of([4, 5]), torch.tensor(offsets)
        )


def test_options_without_a_packed_meaning_are_refused():
    q, k, v = make_qkv("cpu", torch.float32, (), 9)
    with pytest.raises(TypeError, match="takes no bias"):
        varlen_attention(q, k, v, *[offsets_of([9])] * 2, bias=torch.zeros(9, 9))
