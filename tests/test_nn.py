"""`nn.MultiheadAttention` and `nn.convert`, against PyTorch's module."""

import copy
import pickle
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fused_mha
from fused_mha import _backends

WIDTH, HEADS, BATCH = 32, 4, 3


def assert_same(got, expected):
    torch.testing.assert_close(got, expected, atol=2e-5, rtol=1e-4)


def step(module, *inputs, **keywords):
    out, weights = module(*inputs, **keywords)
    loss = out.square().sum() + (0 if weights is None else weights.square().sum())
    return out, weights, torch.autograd.grad(loss, [*dict.fromkeys(inputs), *module.parameters()])


@pytest.mark.filterwarnings("ignore:Support for mismatched key_padding_mask")
@settings(max_examples=80)
@given(data=st.data())
def test_agrees_with_pytorch(device, data):
    def choose(*values):
        return data.draw(st.sampled_from(values))

    torch.manual_seed(0)
    kind, batch_first = choose("self", "cross", "apart", "widths"), choose(False, True)
    settings = {"bias": choose(True, False), "batch_first": batch_first, "device": device}
    settings |= {
        "add_bias_kv": choose(False, False, True),
        "add_zero_attn": choose(False, False, True),
    }
    settings |= {"kdim": 5, "vdim": 7} if kind == "widths" else {}
    theirs = torch.nn.MultiheadAttention(WIDTH, HEADS, **settings)
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    ours = fused_mha.nn.MultiheadAttention(WIDTH, HEADS, **settings)
    ours.load_state_dict(theirs.state_dict())

    batch, queries, keys = choose((BATCH,), ()), 6, 6 if kind == "self" else 9

    def tensor(length, width):
        shape = (*batch, length) if batch_first else (length, *batch)
        return torch.randn(*shape, width, device=device, requires_grad=True)

    query = tensor(queries, WIDTH)
    key = query if kind == "self" else tensor(keys, theirs.kdim)
    value = key if kind in ("self", "cross") else tensor(keys, theirs.vdim)

    def mask(*shape):
        noise = torch.randn(shape, device=device).index_fill(-1, torch.tensor(0, device=device), 0)
        return choose(None, noise > 0.5, noise)

    keywords = {"need_weights": choose(False, True), "average_attn_weights": choose(True, False)}
    keywords["key_padding_mask"] = mask(*batch, keys)
    keywords["attn_mask"] = mask(*choose((), (HEADS * max(batch, default=1),)), queries, keys)
    is_causal = choose(False, True)
    if is_causal:
        keywords["attn_mask"] = torch.ones(queries, keys, dtype=torch.bool, device=device).triu(1)
    got = step(ours, query, key, value, is_causal=is_causal, **keywords)
    assert_same(got, step(theirs, query, key, value, **keywords))


@pytest.mark.parametrize("need_weights", [False, True])
def test_a_float32_mask_with_float16_and_a_row_that_sees_nothing(device, need_weights):
    module = fused_mha.nn.MultiheadAttention(WIDTH, HEADS, device=device, dtype=torch.float16)
    x = torch.randn(8, 2, WIDTH, device=device, dtype=torch.float16)
    mask = torch.full((8, 8), -torch.inf, device=device).triu(1)
    expected = module(x, x, x, is_causal=True, need_weights=False)[0]
    mask[3], expected[3] = -torch.inf, 0
    out = module(x, x, x, attn_mask=mask, need_weights=need_weights)[0]
    torch.testing.assert_close(out, expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize("batch_first", [False, True])
def test_the_projection_and_its_gradient_are_not_copied(device, batch_first):
    module = fused_mha.nn.MultiheadAttention(WIDTH, HEADS, batch_first=batch_first, device=device)
    x = torch.randn(5, 7, WIDTH, device=device)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        out = module(x, x, x, need_weights=False)[0]
        out.backward(torch.ones_like(out))

    def is_outside_attention(event):
        return event is None or (
            "fused_mha::_" not in event.name and is_outside_attention(event.cpu_parent)
        )

    names = {event.name for event in profile.events() if is_outside_attention(event)}
    assert "fused_mha::stacked_attention" in names
    assert not names & {"aten::clone", "aten::cat", "aten::stack", "aten::zeros"}


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("mask", ["none", "padding", "causal"])
def test_a_converted_transformer_runs_here_and_agrees(device, training, mask):
    theirs = torch.nn.Transformer(
        WIDTH, HEADS, 2, 1, 64, dropout=0, batch_first=True, device=device
    )
    ours = pickle.loads(pickle.dumps(fused_mha.nn.convert(copy.deepcopy(theirs))))
    source, target = (torch.randn(BATCH, n, WIDTH, device=device) for n in (10, 6))
    keywords = {}
    if mask == "padding":
        padding = (torch.arange(10) >= torch.tensor([[10], [4], [7]])).to(device)
        keywords = {"src_key_padding_mask": padding, "memory_key_padding_mask": padding}
    elif mask == "causal":
        keywords = {"tgt_mask": theirs.generate_square_subsequent_mask(6, device)}
    with torch.set_grad_enabled(training):
        expected = theirs.train(training)(source, target, **keywords)
        with mock.patch.object(_backends, "forward", wraps=_backends.forward) as forward:
            got = ours.train(training)(source, target, **keywords)
    assert forward.call_count == 4
    assert_same(got, expected)


def test_convert_keeps_parameters_and_subclasses():
    class Other(torch.nn.MultiheadAttention):
        pass

    model = torch.nn.ModuleList([torch.nn.MultiheadAttention(8, 2), Other(8, 2)])
    before = [id(parameter) for parameter in model.parameters()]
    assert fused_mha.nn.convert(model) is model
    assert [type(module) for module in model] == [fused_mha.nn.MultiheadAttention, Other]
    assert [id(parameter) for parameter in model.parameters()] == before


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        (
            {"attn_mask": torch.zeros(5, 4)},
            ValueError,
            r"attn_mask must be \[5, 5\] or \[4, 5, 5\]",
        ),
        ({"key_padding_mask": torch.zeros(5, 2)}, ValueError, r"key_padding_mask must be \[2, 5\]"),
        ({"attn_mask": torch.zeros(5, 5).int()}, TypeError, "bool or float"),
        ({"value": torch.zeros(5, 3, 8)}, ValueError, "as many keys as values"),
    ],
)
def test_bad_arguments(keywords, error, message):
    x = torch.zeros(5, 2, 8)
    with pytest.raises(error, match=message):
        fused_mha.nn.MultiheadAttention(8, 2)(**{"query": x, "key": x, "value": x, **keywords})
