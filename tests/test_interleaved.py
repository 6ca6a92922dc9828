"""Fused attention on interleaved projections."""

import pytest
import torch
from harness import check, make_qkv, poison_padding

import fused_mha

each_form = pytest.mark.parametrize("is_self", [True, False], ids=["self", "encdec"])


def interleave(*tensors):
    return torch.stack(tensors, 3).transpose(0, 1).flatten(2).contiguous()


def attend(tensors, heads, **options):
    is_self = len(tensors) == 1
    run = (
        fused_mha.interleaved_self_attention if is_self else fused_mha.interleaved_encdec_attention
    )
    return run(*tensors, heads, **options)


def projections(q, k, v, is_self):
    return [interleave(q, k, v)] if is_self else [interleave(q), interleave(k, v)]


@each_form
@pytest.mark.parametrize("size", [5, 64])
@pytest.mark.parametrize("kind", ["plain", "band", "scored"])
def test_options(device, dtype, is_self, size, kind):
    queries = 150 if is_self else 41
    q, k, v = make_qkv(device, dtype, (3,), queries, 150, 2, size=size)
    options = {}
    if kind == "band":
        options = {"causal": True, "window": (70, 0), "kv_lengths": torch.tensor([150, 3, 77])}
        poison_padding(v, options["kv_lengths"])
    if kind == "scored":
        options = {
            "bias": torch.randn(2, queries, 150, device=device),
            "mask": torch.rand(3, 1, 1, 150, device=device) < 0.7,
            "sinks": torch.randn(2, device=device),
        }

    def function(q, k, v, **options):
        out, lse = attend(projections(q, k, v, is_self), 2, return_lse=True, **options)
        assert out.is_contiguous()
        return out.unflatten(2, (2, size)).transpose(0, 1), lse

    check(q, k, v, function=function, **options)


@each_form
@pytest.mark.parametrize("compiled", [False, True])
def test_nothing_is_copied(gpu, half, is_self, compiled):
    q, k, v = make_qkv(gpu, half, (8,), 385, heads=16, size=64)
    tensors = [t.requires_grad_() for t in projections(q, k, v, is_self)]
    run = torch.compile(attend, fullgraph=True, backend="aot_eager") if compiled else attend
    torch.compiler.reset()
    grad = torch.randn_like(run(tensors, 16))
    plan = fused_mha.explain(q, k, v)

    def allocated():
        return torch.cuda.memory_stats()["requested_bytes.all.allocated"]

    before = allocated()
    gradients = torch.autograd.grad(run(tensors, 16), tensors, grad)
    results = grad.nbytes + sum(gradient.nbytes for gradient in gradients)
    extra = allocated() - before - results - plan.forward_workspace - plan.backward_workspace
    assert extra < q.nbytes / 8
    assert all(gradient.is_contiguous() for gradient in gradients)


@each_form
def test_every_derivative(is_self):
    qkv = make_qkv("cpu", torch.float64, (2,), 3, heads=2, size=2)
    tensors = [t.requires_grad_() for t in projections(*qkv, is_self)]

    def run(*tensors):
        return attend(tensors, 2, causal=True)

    assert torch.autograd.gradcheck(run, tensors, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(run, tensors, check_fwd_over_rev=True)


@each_form
def test_opcheck(device, is_self):
    tensors = [t.requires_grad_() for t in projections(*make_qkv(device, torch.float16), is_self)]
    operator = torch.ops.fused_mha.interleaved_attention.default
    outcomes = torch.library.opcheck(operator, (*[*tensors, None][:2], 4), {"causal": True})
    assert set(outcomes.values()) == {"SUCCESS"}


@each_form
def test_vmap_autocast_and_a_batch_major_projection(device, half, is_self):
    tensors = projections(*make_qkv(device, torch.float32), is_self)
    expected = attend([t.to(half) for t in tensors], 4)
    tensors = [t.transpose(0, 1).contiguous().transpose(0, 1)[None] for t in tensors]
    with torch.autocast(device, half):
        torch.testing.assert_close(torch.vmap(lambda *x: attend(x, 4))(*tensors)[0], expected)


def test_only_the_keys_and_values_need_a_gradient(device):
    q, kv = projections(*make_qkv(device, torch.float32), is_self=False)
    alone = torch.autograd.grad(attend([q, kv.requires_grad_()], 4).square().sum(), kv)
    both = torch.autograd.grad(attend([q.requires_grad_(), kv], 4).square().sum(), kv)
    torch.testing.assert_close(alone, both)


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match=r"qkv's width .* 40 is not a multiple of 12"):
        attend([torch.zeros(5, 2, 40)], 4)
    with pytest.raises(ValueError, match=r"q and kv must have the same batch .* got 2 and 3"):
        attend([torch.zeros(5, 2, 8), torch.zeros(5, 3, 16)], 4)
    with pytest.raises(TypeError, match="no option 'is_causal'"):
        attend([torch.zeros(5, 2, 48)], 4, is_causal=True)
