"""Dropout: exact, given the kept set that an identity `v` reveals, and random in every index."""

import pytest
import torch
from harness import check, deterministic, make_qkv, ours
from torch.utils.checkpoint import checkpoint

import fused_mha
from fused_mha._backends.dropout import Dropout, draw_seed


def kept(device, batch, queries, keys, heads, dropout_p, dtype=torch.float32):
    """`[*batch, heads, queries, keys]`"""
    q, k, _ = make_qkv(device, dtype, batch, queries, keys, heads)
    identity = torch.eye(keys, device=device, dtype=dtype)[:, None].expand(
        *batch, keys, heads, keys
    )
    return lambda: (
        fused_mha.attention(q * 0, k, identity, dropout_p=dropout_p).transpose(-2, -3) != 0
    )


def reseeded(**arguments):
    torch.manual_seed(7)
    return ours(**arguments)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("dropout_p", [0.1, 0.7])
def test_results_follow_the_kept_set(device, dtype, dropout_p):
    draw = kept(device, (3, 2), 20, 27, 4, dropout_p)
    q, k, v = make_qkv(device, dtype, (3, 2), 20, 27, 4, 2)
    options = {"causal": True, "sinks": torch.randn(4, device=device), "softcap": 5.0}
    torch.manual_seed(7)
    factors = draw() / (1 - dropout_p)
    reference = {**options, "dropout_factors": factors}
    check(q, k, v, function=reseeded, reference=reference, dropout_p=dropout_p, **options)


@pytest.mark.parametrize("size", [32, 64, 128, 256])
@pytest.mark.parametrize("repeatable", [False, True])
@pytest.mark.parametrize("is_alone", [False, True])
def test_every_kernel_keeps_the_set_of_the_pytorch_path(gpu, half, size, repeatable, is_alone):
    draw = kept(gpu, (3,), 210, 250, 4, 0.3, torch.float64)
    q, k, v = make_qkv(gpu, half, (3,), 210, 250, 4, 2, size)
    options = {"bias": torch.randn(4, 210, 250, device=gpu), "softcap": 5.0 * repeatable}
    options = {} if is_alone else options
    torch.manual_seed(7)
    reference = {**options, "dropout_factors": draw() / 0.7}
    with deterministic(repeatable):
        check(q, k, v, function=reseeded, reference=reference, dropout_p=0.3, **options)


def test_everything_may_be_dropped(device):
    reference = {"dropout_factors": torch.zeros((), device=device)}
    assert not check(*make_qkv(device, torch.float32), reference=reference, dropout_p=1)[
        "out"
    ].any()


@pytest.mark.parametrize("dropout_p", [0.01, 0.5, 0.9])
def test_rate(device, dropout_p):
    sample = kept(device, (4,), 256, 256, 4, dropout_p)()
    deviation = (dropout_p * (1 - dropout_p) / sample.numel()) ** 0.5
    assert sample.float().mean().item() == pytest.approx(1 - dropout_p, abs=5 * deviation)


def test_draws_are_independent(device):
    draw = kept(device, (4,), 256, 256, 4, 0.5)
    sample = draw()
    others = [draw(), sample.mT, *(sample.roll(1, dim) for dim in range(2))]
    pairs = [(sample, other) for other in others]
    for step in (1, 8, 16):  # Entries 8 apart share a hash.
        beside, below, across = (
            sample.roll(by, (-1, -2)) for by in ((step, 0), (0, step), (step, step))
        )
        pairs += [
            (sample, beside),
            (sample, below),
            (sample, across),
            (sample ^ beside, below ^ across),
        ]
    for first, second in pairs:
        assert (first == second).float().mean().item() == pytest.approx(0.5, abs=0.005)


def test_heads_differ_where_a_32_bit_counter_would_wrap(device):
    dropout, index = (
        Dropout(draw_seed(torch.device(device)), 0.5, 2),
        torch.arange(65536).to(device),
    )
    first, second = dropout.dropped(torch.clone, index[0], index[:16, None], index)
    assert (first == second).float().mean().item() == pytest.approx(0.5, abs=0.005)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_the_draw(device, reentrant):
    q, k, v = (t.requires_grad_() for t in make_qkv(device, torch.float32))

    def gradient(run):
        torch.manual_seed(3)
        q.grad = None
        out = run(lambda *qkv: fused_mha.attention(*qkv, dropout_p=0.5))
        torch.rand(5, device=device)
        with torch.autograd.set_multithreading_enabled(False):  # `use_arch` stays in its thread.
            out.square().sum().backward()
        return q.grad

    direct = gradient(lambda f: f(q, k, v))
    assert torch.equal(gradient(lambda f: checkpoint(f, q, k, v, use_reentrant=reentrant)), direct)


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_vmap_randomness(device, randomness):
    q, k, v = make_qkv(device, torch.float32)

    def loss(v):
        return fused_mha.attention(q, k, v, dropout_p=0.5).sum()

    both = torch.vmap(torch.func.grad_and_value(loss), randomness=randomness)
    gradients, losses = both(torch.stack([v, v]))
    assert torch.equal(gradients[0], gradients[1]) == (randomness == "same")
    torch.testing.assert_close((gradients * v).flatten(1).sum(1), losses, atol=1e-3, rtol=0)


def test_compile_keeps_equal_calls_apart(device):
    q, k, v = (t.requires_grad_() for t in make_qkv(device, torch.float32))

    @torch.compile(fullgraph=True, backend="aot_eager")
    def twice():
        return [fused_mha.attention(q, k, v, dropout_p=0.5) for _ in range(2)]

    assert not torch.equal(*twice())
