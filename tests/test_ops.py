"""The registered operators, and what builds on them: compile, export and autocast."""

import io

import pytest
import torch
from harness import check, make_qkv

import fused_mha
from fused_mha._checks import describe
from fused_mha._ops import opaque


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def trainable(tensors):
    return [t.requires_grad_() for t in tensors]


def keyword_sets(device):
    return {
        "plain": {},
        "band": {
            "causal": True,
            "window": [5, -1],
            "kv_lengths": torch.tensor([33, 7], device=device),
        },
        "scored": {
            "bias": torch.randn(4, 1, 33, device=device, requires_grad=True),
            "sinks": torch.randn(4, device=device, requires_grad=True),
            "mask": torch.rand(33, 33, device=device) < 0.5,
            "softcap": 3.0,
        },
    }


@pytest.mark.parametrize("kind", ["plain", "band", "scored"])
def test_opcheck(device, kind):
    q, k, v = make_qkv(device, torch.float16, kv_heads=2, value_size=8)
    q, k, v = trainable([q.transpose(1, 2).contiguous().transpose(1, 2), k, v])
    keywords = keyword_sets(device)[kind]
    results = [torch.library.opcheck(torch.ops.fused_mha.attention.default, (q, k, v), keywords)]

    operands, options = describe(q, k, v, **keywords)
    operands = [t if t is None else t.detach().requires_grad_(t.requires_grad) for t in operands]
    results.append(torch.library.opcheck(opaque.FORWARD, (*operands, *options)))

    operands = [t if t is None else t.detach() for t in operands]
    out, lse, residual = opaque.FORWARD(*operands, *options)
    upstream = (torch.randn_like(out), torch.randn_like(lse), out, lse, residual)
    wanted = [t is not None for t in operands[:6]]
    results.append(torch.library.opcheck(opaque.BACKWARD, (*upstream, *operands, *options, wanted)))
    assert {outcome for result in results for outcome in result.values()} == {"SUCCESS"}


def test_the_operator_is_differentiable(device, dtype):
    def operator(q, k, v, **options):
        return torch.ops.fused_mha.attention(q, k, v, **options)

    check(*make_qkv(device, dtype), function=operator, causal=True)


def assert_same_training_step(compiled, eager, *inputs):
    def step(function):
        out = function(*inputs)
        leaves = [t for t in inputs if t.requires_grad]
        return out, *torch.autograd.grad(out, leaves, torch.ones_like(out))

    for got, expected in zip(step(compiled), step(eager), strict=True):
        torch.testing.assert_close(got, expected)


def test_compile_with_symbolic_flags_and_sizes(device, half):
    def function(q, k, v):
        return fused_mha.attention(q, k, v, causal=q.shape[1] > 1, window=(k.shape[1] // 2, None))

    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    for queries in (7, 12, 1):
        inputs = trainable(make_qkv(device, half, queries=queries, keys=queries + 6))
        assert_same_training_step(compiled, function, *inputs)


def test_one_graph_serves_all_lengths(device):
    graphs = []

    def count(graph, _):
        graphs.append(graph)
        return graph

    compiled = torch.compile(fused_mha.attention, fullgraph=True, dynamic=True, backend=count)
    for queries in (7, 12, 90):
        compiled(*make_qkv(device, torch.float16, queries=queries, keys=queries + 2), causal=True)
    assert len(graphs) == 1


def test_compile_with_every_option(device):
    def function(q, k, v, bias, sinks, lengths, ids):
        options = {"q_lengths": lengths, "kv_lengths": lengths, "segment_ids": ids, "scale": 0.2}
        options.update(causal="top_left", window=(9, None), mask=bias > -1, softcap=4.0)
        both = fused_mha.attention(
            q, k, v, bias=bias, sinks=sinks, alibi_slopes=sinks, return_lse=True, **options
        )
        return fused_mha.merge_attention(*zip(both, both, strict=True))[0]

    extras = [torch.randn(shape, device=device) for shape in ((33, 33), (4,))]
    inputs = trainable([*make_qkv(device, torch.float32), *extras])
    indices = torch.tensor([33, 20]), torch.randint(2, (2, 33), device=device)
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_same_training_step(compiled, function, *inputs, *indices)


def test_inductor_gets_the_strides_that_it_was_promised(device):
    def function(q, k, v):
        return fused_mha.scaled_dot_product_attention(q, k, v)

    tensors = make_qkv(device, torch.float16, (65536,), queries=1, keys=10, heads=2, size=8)
    inputs = trainable([t.transpose(1, 2) for t in tensors])
    assert_same_training_step(torch.compile(function, fullgraph=True), function, *inputs)


def test_compiled_tangents_are_not_lost(device):
    q, k, v = make_qkv(device, torch.float32)

    def tangent(q):
        return torch.func.jvp(lambda q: fused_mha.attention(q, k, v), (q,), (q.flip(1),))[1]

    compiled = torch.compile(tangent, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(q), tangent(q))


@pytest.mark.parametrize("strict", [False, True])
def test_export_stores_the_public_operator(device, strict):
    class Model(torch.nn.Module):
        def forward(self, q, k, v):
            return fused_mha.attention(q, k, v, causal=True, window=(8, None))

    length = {1: torch.export.Dim("length", min=2)}
    example = tuple(make_qkv(device, torch.float16))
    program = torch.export.export(Model(), example, dynamic_shapes=[length] * 3, strict=strict)
    assert torch.ops.fused_mha.attention.default in [node.target for node in program.graph.nodes]
    stored = io.BytesIO()
    torch.export.save(program, stored)
    stored.seek(0)
    inputs = trainable(make_qkv(device, torch.float16, queries=50))
    assert_same_training_step(torch.export.load(stored).module(), Model(), *inputs)


def test_meta_tensors_give_shapes():
    q, k, v = trainable(make_qkv("meta", torch.bfloat16, value_size=5))
    out, lse = fused_mha.attention(q, k, v, kv_lengths=torch.tensor([1, 2]), return_lse=True)
    out.sum().backward()
    assert (out.shape, lse.shape, q.grad.shape) == ((2, 33, 4, 5), (2, 4, 33), q.shape)


@pytest.mark.parametrize("compiled", [False, True])
def test_autocast(device, half, compiled):
    q, k, v = trainable(make_qkv(device, torch.float32))
    bias = torch.randn(33, 33, device=device) + 70000

    def function(q, k, v):
        with torch.autocast(device, half):
            return fused_mha.attention(q, k.to(half), v, bias=bias)

    def by_hand(q, k, v):
        return fused_mha.attention(q.to(half), k.to(half), v.to(half), bias=bias)

    run = torch.compile(function, fullgraph=True, backend="aot_eager") if compiled else function
    assert_same_training_step(run, by_hand, q, k, v)


def test_autocast_leaves_float64_alone(device):
    q, k, v = make_qkv(device, torch.float64)
    with torch.autocast(device):
        out = fused_mha.attention(q, k, v)
    assert torch.equal(out, fused_mha.attention(q, k, v))


def test_inference_mode(device, half):
    q, k, v = make_qkv(device, half)
    with torch.inference_mode():
        results = fused_mha.attention(q, k, v), torch.ops.fused_mha.attention(q, k, v)[0]
    assert all(torch.equal(out, fused_mha.attention(q, k, v)) for out in results)


def test_the_profiler_sees_the_operator():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        fused_mha.attention(*make_qkv("cpu", torch.float32))
    assert "fused_mha::attention" in {event.name for event in profile.events()}
