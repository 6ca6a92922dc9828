"""The four interleaved products."""

import io

import oracle
import pytest
import torch
from harness import assert_close, poisoned_allocations
from hypothesis import given, settings
from hypothesis import strategies as st

import fused_mha
from fused_mha._ops import products

NAMES = ["selfatt_qk", "selfatt_valatt", "encdec_qk", "encdec_valatt"]
each_product = pytest.mark.parametrize("name", NAMES)


def function(name):
    return getattr(fused_mha, f"interleaved_matmul_{name}")


def make(name, device, dtype, queries=5, keys=7, batch=2, heads=3, size=4):
    is_self = name.startswith("self")
    queries = keys if is_self else queries
    shapes = [(keys, batch, heads * (3 if is_self else 2) * size)]
    if name.endswith("valatt"):
        shapes.append((batch * heads, queries, keys))
    elif not is_self:
        shapes.insert(0, (queries, batch, heads * size))
    return [torch.randn(shape, device=device).to(dtype).requires_grad_() for shape in shapes]


def step(run, tensors, grad):
    leaves = [t.detach().requires_grad_() for t in tensors]
    out = run(leaves)
    return out.detach(), *torch.autograd.grad(out, leaves, grad.to(out.dtype))


def check(name, tensors, heads, relay=lambda tensor: tensor):
    def definition(leaves):
        return oracle.interleaved_product(name, leaves, heads)

    grad = torch.randn_like(definition(tensors))
    exact = step(definition, [t.double() for t in tensors], grad)
    plain = step(definition, tensors, grad)
    tensors, grad = [relay(t.detach()) for t in tensors], relay(grad)
    with poisoned_allocations():
        got = step(lambda leaves: function(name)(*leaves, heads), tensors, grad)
    for index, results in enumerate(zip(got, exact, plain, strict=True)):
        assert results[0].dtype == grad.dtype
        size = results[1].abs().max() if results[1].numel() else 0
        assert_close(f"result {index}", *results, grad.dtype, cancelling=2 * size)
        assert not results[0][(results[1] == 0)].any()
    return got


def within_nans(tensor, offset, padding, order):
    """The same values at another address, with gaps between rows, and in another order."""
    ordered = tensor.permute(order)
    *outer, width = ordered.shape
    buffer = tensor.new_full((offset + outer[0] * outer[1] * (width + padding),), torch.nan)
    view = buffer[offset:].view(*outer, width + padding)[..., :width].copy_(ordered)
    return view.permute([order.index(dim) for dim in range(3)])


LENGTHS = st.integers(1, 70) | st.sampled_from([63, 64, 65, 127, 128, 129, 200, 264])


@each_product
@settings(max_examples=15)
@given(st.data())
def test_any_size_and_layout(device, dtype, name, data):
    draw = data.draw
    heads, size = draw(st.integers(1, 3)), draw(st.sampled_from([1, 7, 8, 20, 64, 65, 136]))
    tensors = make(name, device, dtype, draw(LENGTHS), draw(LENGTHS), 2, heads, size)
    orders = st.sampled_from([(0, 1, 2), (1, 0, 2), (0, 2, 1)])
    gaps = st.integers(0, 8)
    check(name, tensors, heads, lambda t: within_nans(t, draw(gaps), draw(gaps), draw(orders)))


@each_product
@pytest.mark.parametrize(("length", "size"), [(256, 64), (241, 40), (383, 129)])
def test_enough_work_for_large_tiles(gpu, dtype, name, length, size):
    check(name, make(name, gpu, dtype, length - 8, length, 16, 9, size), 9)


@each_product
@pytest.mark.parametrize("empty", ["queries", "keys", "batch"])
def test_empty_sizes(device, name, empty):
    check(name, make(name, device, torch.float16, **{empty: 0}), 3)


def test_broadcast_inputs(device, dtype):
    qkv, attention = make("selfatt_valatt", device, dtype)
    qkv, attention = qkv[:, :1].expand_as(qkv), attention[:1, :1].expand_as(attention)
    check("selfatt_valatt", [qkv, attention], 3)
    (gradient,) = torch.autograd.grad(function("selfatt_qk")(qkv, 3).sum(), qkv)
    exact = oracle.interleaved_product("selfatt_qk", [qkv.double()], 3).sum()
    torch.testing.assert_close(gradient, torch.autograd.grad(exact, qkv)[0])


def test_sums_are_float32(device):
    """In float16, 2048 + 1 is 2048."""
    terms = torch.tensor([2048.0] + [1.0] * 1024, dtype=torch.float16, device=device)
    keys_values = terms[:, None, None].expand(-1, 1, 2)
    out = function("encdec_valatt")(keys_values, torch.ones_like(terms)[None, None], 1)
    assert out.item() == 3072
    keys = torch.cat([terms[:1024], terms[:1024]])[None, None]
    scores = function("encdec_qk")(torch.ones_like(terms[:1024])[None, None], keys, 1)
    assert scores.item() == torch.tensor(3071 / 32).half().item()


@each_product
def test_unread_slots_may_hold_nan(device, half, name):
    tensors = make(name, device, half, size=5)
    expected = function(name)(*tensors, 3)
    packed = tensors[-1 if name.endswith("qk") else 0].detach()
    slots = oracle.slots(packed, 3, 3 if name.startswith("self") else 2)
    for slot in slots[-1:] if name.endswith("qk") else slots[:-1]:
        slot.fill_(torch.nan)
    assert torch.equal(check(name, tensors, 3)[0], expected)


@pytest.mark.parametrize("name", NAMES[1:])
@pytest.mark.parametrize("index", [0, 1])
def test_one_gradient_alone(device, name, index):
    tensors = make(name, device, torch.float32)
    both = torch.autograd.grad(function(name)(*tensors, 3).square().sum(), tensors)
    tensors[1 - index].requires_grad_(False)
    (alone,) = torch.autograd.grad(function(name)(*tensors, 3).square().sum(), tensors[index])
    torch.testing.assert_close(alone, both[index])


def test_the_gpu_runs_only_our_kernels(gpu, dtype):
    qkv = make("selfatt_qk", gpu, dtype, keys=33, size=5)[0]
    grad = torch.randn(33, 2, 15, device=gpu, dtype=dtype)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        scores = function("selfatt_qk")(qkv, 3)
        torch.autograd.grad(function("selfatt_valatt")(qkv.detach(), scores, 3), qkv, grad)
        torch.cuda.synchronize()
    names = [e.name for e in profile.events() if e.device_type == torch.profiler.DeviceType.CUDA]
    assert ["gemm_kernel" in name for name in names if "Buffer" not in name] == [True] * 4


@each_product
def test_every_derivative(name):
    tensors = make(name, "cpu", torch.float64, 2, 3, 2, 2, 2)

    def run(*tensors):
        return function(name)(*tensors, 2)

    assert torch.autograd.gradcheck(run, tensors, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(run, tensors, check_fwd_over_rev=True)


@each_product
def test_transforms(device, name):
    first, *rest = (t.detach() for t in make(name, device, torch.float32))
    stacked = torch.stack([first, first.flip(0)], 2)

    def results(run):
        def loss(first):
            return run([first, *rest]).square().sum()

        tangent = torch.func.jvp(torch.func.grad(loss), (first,), (first.flip(1),))[1]
        mapped = torch.vmap(lambda first: run([first, *rest]), 2)(stacked)
        return tangent, mapped, torch.vmap(torch.func.grad(loss), 2)(stacked)

    torch.testing.assert_close(
        results(lambda tensors: function(name)(*tensors, 3)),
        results(lambda tensors: oracle.interleaved_product(name, tensors, 3)),
        atol=1e-3,
        rtol=1e-4,
    )


@each_product
def test_opcheck(device, name):
    tensors = make(name, device, torch.float16)
    operator = getattr(torch.ops.fused_mha, f"interleaved_matmul_{name}").default
    problem = (*[*tensors, None][:2], name, 3, 0)
    detached = [t.detach() if torch.is_tensor(t) else t for t in problem]
    backward = (operator(*tensors, 3).detach(), *detached, [True] * len(tensors))
    calls = [(operator, (*tensors, 3)), (products.FORWARD, problem), (products.BACKWARD, backward)]
    outcomes = {each for call in calls for each in torch.library.opcheck(*call).values()}
    assert outcomes == {"SUCCESS"}


class Chain(torch.nn.Module):
    def forward(self, qkv):
        weights = fused_mha.interleaved_matmul_selfatt_qk(qkv, 3).softmax(-1)
        return fused_mha.interleaved_matmul_selfatt_valatt(qkv, weights, 3)


def test_compile_and_export(device):
    torch.compiler.reset()
    example = make("selfatt_qk", device, torch.float32)
    shapes = [{0: torch.export.Dim("length", min=2)}]
    stored = io.BytesIO()
    torch.export.save(torch.export.export(Chain(), tuple(example), dynamic_shapes=shapes), stored)
    stored.seek(0)
    compiled = torch.compile(Chain(), fullgraph=True, dynamic=True, backend="aot_eager")
    for model in (compiled, torch.export.load(stored).module()):
        for length in (7, 12):
            tensors = make("selfatt_qk", device, torch.float32, keys=length)
            grad = torch.randn(length, 2, 12, device=device)
            expected = step(lambda leaves: Chain()(*leaves), tensors, grad)
            torch.testing.assert_close(step(lambda x, m=model: m(*x), tensors, grad), expected)


def test_autocast(device, half):
    qkv, attention = make("selfatt_valatt", device, torch.float32)
    with torch.autocast(device, half):
        out = function("selfatt_valatt")(qkv.to(half), attention, 3)
    assert torch.equal(out, function("selfatt_valatt")(qkv.to(half), attention.to(half), 3))


@pytest.mark.parametrize(
    ("name", "shapes", "heads", "message"),
    [
        ("selfatt_qk", [(5, 2, 40)], 4, "40 is not a multiple of 12"),
        ("selfatt_qk", [(5, 36)], 3, r"\[length, batch, heads \* 3 \* D\], got \[5, 36\]"),
        ("selfatt_qk", [(5, 2, 36)], 0, "heads must be at least 1, got 0"),
        ("selfatt_qk", [(5, 2, 0)], 3, "head size is 0"),
        ("selfatt_valatt", [(5, 2, 36), (6, 4, 5)], 3, r"\[6, 5, 5\], got \[6, 4, 5\]"),
        ("encdec_valatt", [(5, 2, 24), (2, 3, 4, 5)], 3, r"\[6, queries, 5\], got \[2, 3, 4, 5\]"),
        ("encdec_qk", [(4, 3, 12), (5, 2, 24)], 3, "same batch .* got 3 and 2"),
        ("encdec_qk", [(4, 2, 12), (5, 2, 12)], 3, "widths 12 and 12 give 4 and 2"),
    ],
)
def test_bad_shapes_are_named(name, shapes, heads, message):
    with pytest.raises(ValueError, match=message):
        function(name)(*map(torch.zeros, shapes), heads)


def test_bad_types_are_named():
    qkv, attention = make("selfatt_valatt", "cpu", torch.float32)
    with pytest.raises(TypeError, match=r"attention must be torch\.float32, got torch\.float16"):
        function("selfatt_valatt")(qkv, attention.half(), 3)
    with pytest.raises(TypeError, match="heads must be an integer, got float"):
        function("selfatt_qk")(qkv, 3.0)
