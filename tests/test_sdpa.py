"""`scaled_dot_product_attention` against PyTorch's own, on its math backend."""

import pytest
import torch
import torch.nn.functional as F
from harness import assert_close
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

from fused_mha import scaled_dot_product_attention


def compare(tensors, reference_mask=None, **options):
    dtype = tensors[0].dtype

    def run(function, dtype, **options):
        leaves = [t.detach().to(dtype).requires_grad_() for t in tensors]
        out = function(*leaves, **options)
        return out, *torch.autograd.grad(out.sin().sum(), leaves)

    got = run(scaled_dot_product_attention, dtype, **options)
    if reference_mask is not None:
        options.update(attn_mask=reference_mask, is_causal=False)
    with sdpa_kernel(SDPBackend.MATH):
        plain = run(F.scaled_dot_product_attention, dtype, **options)
        if options.get("attn_mask") is not None and options["attn_mask"].is_floating_point():
            options["attn_mask"] = options["attn_mask"].double()
        exact = run(F.scaled_dot_product_attention, torch.float64, **options)
    for name, *results in zip(("out", "dq", "dk", "dv"), got, exact, plain, strict=True):
        assert_close(name, *results, dtype)


def inputs(device, dtype, leading=((2, 4),) * 3):
    shapes = zip(leading, ((9, 16), (13, 16), (13, 8)), strict=True)
    return [torch.randn(*front, *back, device=device).to(dtype) for front, back in shapes]


@pytest.mark.parametrize(
    "leading",
    [
        ((), (), ()),
        ((3,), (3,), (3,)),
        ((2, 4), (2, 4), (2, 4)),
        ((2, 3, 4), (2, 3, 4), (2, 3, 4)),
        ((2, 4), (1, 4), (2, 4)),
        ((2, 4), (2, 1), (2, 1)),
        ((2, 1), (2, 4), (2, 4)),
        ((2, 4), (2, 1), (4,)),
        ((), (2, 4), (1, 1)),
        ((0, 4), (0, 4), (0, 4)),
    ],
    ids=str,
)
@pytest.mark.parametrize("is_causal", [False, True])
def test_ranks_and_broadcasting(device, dtype, leading, is_causal):
    compare(inputs(device, dtype, leading), is_causal=is_causal, scale=0.3)


@pytest.mark.parametrize(("key_heads", "value_heads"), [(3, 3), (2, 3), (1, 6), (12, 4)])
def test_grouped_heads(device, dtype, key_heads, value_heads):
    compare(inputs(device, dtype, ((2, 12), (2, key_heads), (2, value_heads))), enable_gqa=True)


@pytest.mark.parametrize("shape", [(9, 13), (2, 1, 1, 13), (4, 9, 13)], ids=str)
def test_masks(device, dtype, shape):
    tensors, noise = inputs(device, dtype), torch.randn(shape, device=device)
    compare(tensors, attn_mask=noise < 1)
    compare(tensors, attn_mask=noise.to(dtype))
    compare(tensors, attn_mask=noise)
    triangle = torch.ones(9, 13, dtype=torch.bool, device=device).tril()
    compare(tensors, (noise < 1) & triangle, attn_mask=noise < 1, is_causal=True)


@pytest.mark.parametrize(("make", "diagonal"), [(causal_upper_left, 0), (causal_lower_right, 4)])
def test_causal_bias(device, dtype, make, diagonal):
    triangle = torch.ones(9, 13, dtype=torch.bool, device=device).tril(diagonal)
    compare(inputs(device, dtype), triangle, attn_mask=make(9, 13))


def test_output_keeps_the_order_of_the_query(device, dtype):
    x = torch.randn(2, 32, 8, 64, device=device).to(dtype).transpose(1, 2)
    assert scaled_dot_product_attention(x, x, x).transpose(1, 2).is_contiguous()


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("heads", [(), (2,)], ids=str)
def test_jagged_nested_tensors(device, dtype, is_causal, heads):
    q_offsets, kv_offsets = (torch.tensor(o, device=device) for o in ([0, 3, 3, 12], [0, 5, 7, 11]))
    offsets = (q_offsets, kv_offsets, kv_offsets)
    packed = [torch.randn(int(o[-1]), *heads, 8, device=device).to(dtype) for o in offsets]
    packed = [t.requires_grad_() for t in packed]
    nested = [
        torch.nested.nested_tensor_from_jagged(*pair) for pair in zip(packed, offsets, strict=True)
    ]

    def swap(tensor, *dims):
        return tensor.transpose(*dims) if heads else tensor

    out = swap(
        scaled_dot_product_attention(*(swap(t, 1, 2) for t in nested), is_causal=is_causal), 1, 2
    )
    assert out.shape == nested[0].shape

    def item_by_item(dtype):
        leaves = [t.detach().to(dtype).requires_grad_() for t in packed]
        parts = (t.split(o.diff().tolist()) for t, o in zip(leaves, offsets, strict=True))
        with sdpa_kernel(SDPBackend.MATH):
            outs = [
                F.scaled_dot_product_attention(*(swap(t, 0, 1) for t in qkv), is_causal=is_causal)
                for qkv in zip(*parts, strict=True)
            ]
        whole = torch.cat([swap(t, 0, 1) for t in outs])
        return whole, *torch.autograd.grad(whole.sum(), leaves)

    got = out.values(), *torch.autograd.grad(out.values().sum(), packed)
    for name, *results in zip("oqkv", got, *map(item_by_item, (torch.float64, dtype)), strict=True):
        assert_close(name, *results, dtype)


def test_compiles_with_dynamic_shapes(device):
    compiled = torch.compile(
        scaled_dot_product_attention, fullgraph=True, dynamic=True, backend="aot_eager"
    )
    for leading in (((2, 4), (2, 2), (2, 2)), ((3, 6), (1, 2), (1, 3))):
        arguments = (
            *inputs(device, torch.float32, leading),
            torch.rand(9, 13, device=device) < 0.7,
        )
        expected = scaled_dot_product_attention(*arguments, enable_gqa=True)
        assert torch.equal(compiled(*arguments, enable_gqa=True), expected)
