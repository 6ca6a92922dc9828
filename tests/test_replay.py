"""A call that comes again skips its checks and its plan, and must not notice."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from harness import check, deterministic, evaluate, make_qkv, needs_gpu, ours

import fused_mha
from fused_mha._backends import cuda

pytestmark = needs_gpu


@pytest.mark.parametrize(("queries", "keys"), [(40, 40), (2, 500), (300, 300)])
def test_other_tensors_of_one_layout(gpu, dtype, queries, keys):
    def run():
        options = {
            "bias": torch.randn(1, 4, queries, keys + 12, device=gpu)[..., :keys],
            "mask": torch.rand(2, 1, 1, keys, device=gpu) < 0.8,
            "kv_lengths": torch.randint(keys, (2,), device=gpu),
        }
        check(*make_qkv(gpu, dtype, (2,), queries, keys), lse_gradient=False, **options)

    run()
    with mock.patch.object(cuda, "_run", side_effect=AssertionError("it was planned again")):
        run()
        run()


def test_the_drop_in_function_is_replayed_in_its_own_layout(gpu):
    def run(*qkv):
        out = fused_mha.scaled_dot_product_attention(*qkv, is_causal=True, enable_gqa=True)
        gradients = torch.autograd.grad(out.square().sum(), qkv, retain_graph=True)
        (grad_q,) = torch.autograd.grad(out.square().sum(), qkv[0], create_graph=True)
        second = torch.autograd.grad(grad_q.sum(), qkv)
        return out.mul_(2).detach(), *gradients, *second

    for index in range(3):
        tensors = make_qkv(gpu, torch.float32, (2,), 90, 150, 4, 2, 16, 24)
        qkv = [t.transpose(1, 2).contiguous().requires_grad_() for t in tensors]
        with mock.patch.object(cuda, "forward", wraps=cuda.forward) as forward:
            got = run(*qkv)
        assert index == 0 or not forward.called
        expected = run(*(t.detach().cpu().double().requires_grad_() for t in qkv))
        torch.testing.assert_close([t.cpu().double() for t in got], expected, atol=1e-3, rtol=0)


def test_options_that_are_changed_on_the_way_are_replayed_too():
    def run():
        check(*make_qkv("cuda", torch.float16), bias=torch.randn(33, 33, device="cuda"))

    run()
    with mock.patch.object(cuda, "forward", side_effect=AssertionError("it was planned again")):
        run()


def test_another_alignment_or_one_tensor_for_several():
    buffer = torch.randn(4, 2 * 200 * 4 * 16 + 8, device="cuda").half()
    for rows, offset in (((0, 0, 0), 0), ((1, 2, 3), 0), ((1, 2, 3), 3), ((3, 1, 1), 8)):
        check(*(buffer[row, offset:][: -8 + offset or None].view(2, 200, 4, 16) for row in rows))


def test_what_changes_between_calls_is_followed():
    q, k, v = make_qkv("cuda", torch.float32, (2,), 2000, size=64)
    assert fused_mha.attention(q, k, v).dtype == torch.float32
    with torch.autocast("cuda", torch.bfloat16):
        assert fused_mha.attention(q, k, v).dtype == torch.bfloat16
    first, second = (fused_mha.attention(q, k, v, dropout_p=0.5) for _ in range(2))
    assert not torch.equal(first, second)

    arguments, grad_out = {"q": q.half(), "k": k.half(), "v": v.half()}, torch.randn_like(q)
    expected = evaluate(ours, arguments, grad_out, None)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.mT.contiguous(), lambda t: t.mT):
        torch.testing.assert_close(
            evaluate(ours, arguments, grad_out, None), expected, atol=1e-3, rtol=0
        )
    with deterministic():
        first, second = (evaluate(ours, arguments, grad_out, None) for _ in range(2))
    torch.testing.assert_close(first, second, atol=0, rtol=0)


def test_threads_share_one_recording():
    problems = [make_qkv("cuda", torch.float16, (2,), 1, 3000) for _ in range(4)]
    expected = [fused_mha.attention(*tensors) for tensors in problems]
    torch.cuda.synchronize()

    def is_right(index):
        with torch.cuda.stream(torch.cuda.Stream()):
            outs = [fused_mha.attention(*problems[index]) for _ in range(200)]
            return bool((torch.stack(outs) == expected[index]).all())

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(is_right, range(4)))
