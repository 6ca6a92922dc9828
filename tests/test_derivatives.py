"""Every kind of derivative, for any subset of the inputs."""

import weakref

import oracle
import pytest
import torch
from harness import DIFFERENTIABLE, assert_close, evaluate, make_qkv, ours
from torch import func
from torch.autograd import forward_ad

import fused_mha
from fused_mha._backends import cuda
from fused_mha._problem import empty_like


def full_problem(device):
    q, k, v = make_qkv(device, torch.float64, (2,), 4, 5, 2, 1, 3, 2)
    extras = [torch.randn(s, dtype=torch.float64, device=device) for s in ((2, 4, 5), (2,), (2,))]
    options = {"causal": True, "softcap": 2.0, "kv_lengths": torch.tensor([5, 3])}
    return dict(zip(DIFFERENTIABLE, (q, k, v, *extras), strict=True)), options


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_one_input_alone_may_want_a_gradient(device, name):
    tensors, options = full_problem(device)
    trained = {key: tensor.detach().requires_grad_() for key, tensor in tensors.items()}
    everything = evaluate(ours, {**trained, **options}, torch.ones(2, 4, 2, 2, device=device), None)
    tensors[name].requires_grad_()
    fused_mha.attention(**tensors, **options).sum().backward()
    torch.testing.assert_close(tensors[name].grad, everything[f"grad_{name}"])


@pytest.mark.parametrize("index", range(3))
def test_unwanted_gradients_keep_their_memory_until_the_launch(gpu, index, monkeypatch):
    """Freed early, they would share it with the workspace."""
    results, alive = [], []

    def recording(tensor):
        result = empty_like(tensor)
        results.append(weakref.ref(result))
        return result

    def checking(*arguments, run=cuda._run, **keywords):
        alive.extend(result() is not None for result in results)
        return run(*arguments, **keywords)

    monkeypatch.setattr(cuda, "empty_like", recording)
    monkeypatch.setattr(cuda, "_run", checking)
    qkv = make_qkv(gpu, torch.float16)
    qkv[index].requires_grad_()
    fused_mha.attention(*qkv).sum().backward()
    assert alive == [True] * 3


@pytest.mark.parametrize("dropout_p", [0, 0.3])
def test_against_finite_differences(dropout_p):
    tensors, options = full_problem("cpu")

    def function(*values):
        torch.default_generator.manual_seed(1)
        return ours(**dict(zip(tensors, values, strict=True)), **options, dropout_p=dropout_p)

    inputs = [t.requires_grad_() for t in tensors.values()]
    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, inputs, check_fwd_over_rev=True, fast_mode=True)


def dual(loss, q):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(loss(forward_ad.make_dual(q, q.flip(-1)))).tangent


def double_backward(loss, q):
    q = q.detach().requires_grad_()
    (gradient,) = torch.autograd.grad(loss(q).sum(), q, create_graph=True)
    return torch.autograd.grad(gradient.square().sum(), q)[0]


def total(loss):
    return lambda q: loss(q).sum()


TRANSFORMS = {
    "grad": lambda loss, q: func.grad(total(loss))(q),
    "jvp": lambda loss, q: func.jvp(loss, (q,), (q.flip(-1),))[1],
    "dual": dual,
    "double_backward": double_backward,
    "grad_of_grad": lambda loss, q: func.grad(lambda q: func.grad(total(loss))(q).sin().sum())(q),
    "grad_of_jvp": lambda loss, q: func.grad(lambda q: func.jvp(total(loss), (q,), (q,))[1])(q),
    "jacrev": lambda loss, q: func.jacrev(loss)(q),
    "jacfwd": lambda loss, q: func.jacfwd(loss)(q),
    "hessian": lambda loss, q: func.hessian(total(loss))(q),
    "vectorised_jacobian": lambda loss, q: torch.autograd.functional.jacobian(
        loss, q, vectorize=True
    ),
    "vmap_of_grad": lambda loss, q: torch.vmap(func.grad(total(loss)))(torch.stack([q, -q])),
    "grad_of_vmap": lambda loss, q: func.grad(total(torch.vmap(loss)))(torch.stack([q, -q])),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float64], ids=str)
def test_transforms(device, dtype, transform):
    x, k, v = make_qkv(device, dtype, (2,), queries=4, heads=2, size=8)
    lengths = torch.tensor([4, 3], device=device)

    def result(attention, dtype):
        def loss(x):
            out, lse = attention(
                q=x, k=k.to(dtype) + x / 2, v=v.to(dtype) - x, causal=True, kv_lengths=lengths
            )
            return out.sin().sum((0, 2, 3)) + lse.sum((0, 1)).to(dtype)

        return TRANSFORMS[transform](loss, x.to(dtype))

    exact, plain = result(oracle.attention, torch.float64), result(oracle.attention, dtype)
    assert_close(transform, result(ours, dtype), exact, plain, dtype)


@pytest.mark.parametrize("name", [*DIFFERENTIABLE, "mask", "kv_lengths", "segment_ids"])
def test_vmap_over_any_one_tensor(device, name):
    tensors, options = full_problem(device)
    ids = torch.tensor([0, 0, 1, 1, 1], device=device)
    options.update(mask=torch.rand(4, 5, device=device) < 0.8, segment_ids=ids)
    arguments = {**tensors, **options}

    def function(value):
        given = {**arguments, name: value}
        given["segment_ids"] = (given["segment_ids"][1:], given["segment_ids"])
        return func.grad_and_value(lambda bias: ours(**{**given, "bias": bias})[0].sum())(
            given["bias"]
        )

    values = torch.stack([arguments[name], arguments[name].roll(1, -1)], -1)
    looped = [torch.stack(r) for r in zip(*map(function, values.unbind(-1)), strict=True)]
    torch.testing.assert_close(torch.vmap(function, in_dims=-1)(values), looped)


def test_only_the_lse_feeds_the_loss(device, dtype):
    q, k, v = make_qkv(device, dtype)

    def gradient(attention, dtype):
        x = q.to(dtype).detach().requires_grad_()
        return torch.autograd.grad(attention(q=x, k=k.to(dtype), v=v.to(dtype))[1].sum(), x)[0]

    exact, plain = gradient(oracle.attention, torch.float64), gradient(oracle.attention, dtype)
    assert_close("grad_q", gradient(ours, dtype), exact, plain, dtype)


def test_saved_tensor_hooks_see_all_that_is_kept(device, half):
    q, k, v = (t.requires_grad_() for t in make_qkv(device, half))
    expected = torch.autograd.grad(fused_mha.attention(q, k, v).sum(), v)
    packed = []

    def pack(tensor):
        packed.append(tensor.detach().cpu().clone())
        return len(packed) - 1

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda i: packed[i].to(device)):
        out = fused_mha.attention(q, k, v)
    assert len(packed) == 5
    torch.testing.assert_close(torch.autograd.grad(out.sum(), v), expected)
