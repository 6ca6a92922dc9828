"""Keys that fit one tile, on both sides of every boundary between their kernels."""

import pytest
import torch
from harness import check, evaluate, kernel_family, make_qkv, ours, poison_padding
from hypothesis import given, settings
from hypothesis import strategies as st
from test_dropout import kept, reseeded

import fused_mha

pytestmark = pytest.mark.usefixtures("gpu")


@pytest.mark.parametrize("keys", [1, 32, 33, 48, 49, 64, 65, 80, 81, 128, 129])
@pytest.mark.parametrize("size", [32, 40, 64])
def test_blocks_take_many_heads(dtype, keys, size):
    check(*make_qkv("cuda", dtype, (700,), keys, heads=5, size=size))


@pytest.mark.parametrize("has_extras", [False, True])
@settings(max_examples=40)
@given(st.data())
def test_random_problems(has_extras, data):
    def pick(*values):
        return data.draw(st.sampled_from(values))

    torch.manual_seed(data.draw(st.integers(0, 1000)))
    keys = data.draw(st.integers(1, 82))
    queries = pick(keys, keys, 1, 17, 64, 700)
    batch, heads = pick((3,), (1,), (4, 50)), pick((2, 2), (3, 3), (6, 2))
    dtype = pick(torch.float16, torch.bfloat16, torch.float32)
    sizes = pick((8, 8), (32, 32), (24, 56), (64, 64), (128, 72))
    q, k, v = make_qkv("cuda", dtype, batch, queries, keys, *heads, *sizes)
    options = {"causal": pick(False, True), "scale": pick(None, None, -0.2)}
    for name, size, tensors in (("q_lengths", queries, [q]), ("kv_lengths", keys, [k, v])):
        if pick(False, True):
            options[name] = torch.randint(size + 1, batch, device="cuda")
            for tensor in tensors:
                poison_padding(tensor, options[name])

    def over_scores():
        shape = [*(pick(1, 1, n) for n in batch), *(pick(n, n, 1) for n in (heads[0], queries))]
        return torch.randn(*shape, keys, device="cuda")

    extras = {
        "mask": lambda: over_scores() < 1,
        "bias": lambda: over_scores().to(pick(dtype, torch.float32)),
        "segment_ids": lambda: tuple(
            torch.randint(2, (n,), device="cuda") for n in (queries, keys)
        ),
        "softcap": lambda: 2.0,
        "alibi_slopes": lambda: torch.rand(heads[0], device="cuda") / 16,
    }
    if has_extras:
        options.update({name: make() for name, make in extras.items() if pick(False, False, True)})
    check(q, k, v, **options)


@pytest.mark.parametrize("bias_shape", [(4, 49, 49), (49, 49), (4, 1, 49)])
def test_swin(dtype, bias_shape):
    q, k, v = make_qkv("cuda", dtype, (40, 16), 49, size=32)
    options = {
        "bias": torch.randn(bias_shape, device="cuda").to(dtype).requires_grad_(),
        "mask": torch.rand(16, 1, 49, 49, device="cuda") < 0.7,
    }
    plan = fused_mha.explain(q, k, v, **options)
    if kernel_family() in ("sm80", "sm90"):
        assert all("keys64" in launch.kernel for launch in plan.forward + plan.backward)
    check(q, k, v, **options)
    arguments, grad_out = {"q": q, "k": k, "v": v, **options}, torch.randn_like(q)
    first, second = (evaluate(ours, arguments, grad_out, None)["grad_bias"] for _ in range(2))
    assert torch.equal(first, second)


def test_dropout_with_a_trained_bias_and_frozen_sinks(dtype):
    q, k, v = make_qkv("cuda", dtype, (300,), 40, 50, size=32)
    bias, sinks = torch.randn(4, 40, 50, device="cuda"), torch.randn(4, device="cuda")
    draw = kept("cuda", (300,), 40, 50, 4, 0.3, torch.float64)
    torch.manual_seed(7)
    reference = {"bias": bias, "dropout_factors": draw() / 0.7}
    options = {"bias": bias, "dropout_p": 0.3}
    check(q, k, v, function=reseeded, reference=reference, frozen={"sinks": sinks}, **options)
