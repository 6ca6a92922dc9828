"""The stand-ins for FlashAttention and xFormers, against the oracle."""

import subprocess
import sys

import oracle
import pytest
import torch
from harness import make_qkv, needs_gpu

from fused_mha.compat import flash_attn
from fused_mha.compat.flash_attn.bert_padding import pad_input, unpad_input
from fused_mha.compat.xformers import ops as xops


def assert_same(got, expected):
    torch.testing.assert_close(got, expected, atol=2e-5, rtol=1e-4)


def step(function, tensors):
    leaves = [t.detach().requires_grad_() for t in tensors]
    out = function(*leaves)
    return out, *torch.autograd.grad(out.square().sum(), leaves)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("form", ["", "kvpacked_", "qkvpacked_"])
@pytest.mark.parametrize("is_varlen", [False, True])
def test_flash_attn_functions(device, causal, form, is_varlen):
    is_self = form == "qkvpacked_"
    tensors = make_qkv(
        device, torch.float32, keys=33 if is_self else 40, kv_heads=4 if is_self else 2
    )
    slopes = torch.rand(2, 4, device=device)
    function = getattr(flash_attn, f"flash_attn_{'varlen_' * is_varlen}{form}func")

    def ours(q, k, v):
        arguments = {"": [q, k, v], "kvpacked_": [q, torch.stack([k, v], 2)]}.get(form)
        arguments = arguments or [torch.stack([q, k, v], 2)]
        if is_varlen:
            lengths = [t.shape[1] for t in (q, k)][is_self:]
            offsets = [torch.arange(3, device=device).int() * n for n in lengths]
            arguments = [*(t.flatten(0, 1) for t in arguments), *offsets, *lengths]
        return function(*arguments, 0.0, 0.3, causal, (9, 2), 5.0, slopes).view(q.shape)

    options = {"scale": 0.3, "window": (9, 2), "softcap": 5.0, "alibi_slopes": slopes}
    expected = step(lambda *qkv: oracle.attention(*qkv, causal=causal, **options)[0], tensors)
    assert_same(step(ours, tensors), expected)


def test_flash_attn_returns_the_lse_but_no_probabilities(device):
    qkv = make_qkv(device, torch.float32)
    assert_same(
        flash_attn.flash_attn_func(*qkv, return_attn_probs=True)[:2], oracle.attention(*qkv)
    )
    with pytest.raises(NotImplementedError, match="return_attn_probs"):
        flash_attn.flash_attn_func(*qkv, dropout_p=0.1, return_attn_probs=True)


@needs_gpu
def test_flash_attn_can_be_deterministic():
    tensors = make_qkv("cuda", torch.float16, queries=2048, size=64)

    def run():
        return step(lambda *qkv: flash_attn.flash_attn_func(*qkv, deterministic=True), tensors)

    first = run()
    assert all(all(map(torch.equal, run(), first)) for _ in range(5))


def test_padding_helpers_lead_to_varlen_and_back(device):
    x, lengths = torch.randn(3, 9, 2, 8, device=device), torch.tensor([9, 2, 5], device=device)
    is_token = (torch.arange(9, device=device) < lengths[:, None]).int()
    rows, indices, offsets, longest, used = unpad_input(x, is_token)
    assert (offsets.tolist(), longest, used.tolist()) == ([0, 9, 11, 16], 9, [9, 2, 5])
    out = flash_attn.flash_attn_varlen_func(rows, rows, rows, offsets, offsets, longest, longest)
    expected = oracle.attention(x, x, x, q_lengths=lengths, kv_lengths=lengths)[0]
    assert_same(pad_input(out, indices, 3, 9), expected)


def turned(x, angles, interleaved):
    """With complex numbers. `angles` is `[B, S, pairs]`."""
    pairs, x = angles.shape[-1], x.clone()
    real = slice(0, 2 * pairs, 2) if interleaved else slice(pairs)
    imaginary = slice(1, 2 * pairs, 2) if interleaved else slice(pairs, 2 * pairs)
    z = torch.complex(x[..., real], x[..., imaginary]) * (1j * angles[:, :, None]).exp()
    x[..., real], x[..., imaginary] = z.real, z.imag
    return x


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("interleaved", [None, False, True])
@pytest.mark.parametrize("layout", ["flat", "indexed", "paged"])
def test_kvcache_writes_the_new_keys_and_attends(device, causal, interleaved, layout):
    q, k, v = make_qkv(device, torch.float32, queries=3, kv_heads=2)
    caches = torch.randn(2, 4, 24, 2, 16, device=device)
    lengths, rows = torch.tensor([0, 14], device=device).int(), [0, 1]
    keywords, given = {}, caches.clone()
    arguments = list(given)
    if layout != "flat":
        rows = [3, 1]
        keywords["cache_batch_idx"] = torch.tensor(rows, device=device).int()
    if layout == "paged":
        arguments = list(given.view(2, 12, 8, 2, 16))
        first_pages = 3 * keywords.pop("cache_batch_idx")[:, None]
        keywords["block_table"] = first_pages + torch.arange(3, device=device).int()
    seen_q, seen_k = q, k
    if interleaved is not None:
        angles = torch.randn(24, 4, device=device)
        keywords.update(
            rotary_cos=angles.cos(), rotary_sin=angles.sin(), rotary_interleaved=interleaved
        )
        own = angles[lengths[:, None] + torch.arange(3, device=device)]
        seen_q = turned(q, own if causal else own[:, :1], interleaved)
        seen_k = turned(k, own, interleaved)

    got = flash_attn.flash_attn_with_kvcache(
        q,
        *arguments,
        k,
        v,
        cache_seqlens=lengths,
        causal=causal,
        return_softmax_lse=True,
        **keywords,
    )
    assert lengths.tolist() == [0, 14]
    for item, (row, first) in enumerate(zip(rows, lengths.tolist(), strict=True)):
        caches[:, row, first : first + 3] = torch.stack([seen_k[item], v[item]])
    assert_same(given, caches)
    assert_same(
        got, oracle.attention(seen_q, *caches[:, rows], kv_lengths=lengths + 3, causal=causal)
    )


def test_kvcache_aligns_more_queries_than_keys_at_the_end(device):
    q, k, v = make_qkv(device, torch.float32, queries=5, keys=8)
    out = flash_attn.flash_attn_with_kvcache(q, k, v, cache_seqlens=2, causal=True)
    assert_same(out, oracle.attention(q, k[:, :2], v[:, :2], causal=True)[0])
    assert_same(flash_attn.flash_attn_with_kvcache(q, k, v), oracle.attention(q, k, v)[0])


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"cache_seqlens": 31}, ValueError, r"cache_seqlens must be in \[0, 30\]"),
        ({"cache_seqlens": -1}, ValueError, "cache_seqlens must be in"),
        ({}, ValueError, "with cache_seqlens"),
        ({"cache_leftpad": torch.zeros(2)}, NotImplementedError, "cache_leftpad"),
    ],
)
def test_kvcache_refuses_before_it_writes(keywords, error, message):
    cache, new = torch.zeros(2, 33, 1, 8), torch.ones(2, 3, 1, 8)
    with pytest.raises(error, match=message):
        flash_attn.flash_attn_with_kvcache(new, cache, cache, new, new, **keywords)
    assert not cache.any()


@pytest.mark.parametrize("heads", [(), (4,), (2, 3)], ids=str)
@pytest.mark.parametrize("causal", [False, True])
def test_xformers_ranks_and_bias(device, heads, causal):
    tensors = [torch.randn(2, n, *heads, 8, device=device) for n in (5, 7, 7)]
    tensors.append(torch.randn(2, *heads, 5, 7, device=device))

    def ours(q, k, v, bias):
        bias = xops.LowerTriangularMask().add_bias(bias) if causal else bias
        return xops.memory_efficient_attention(q, k, v, bias, 0.0, 0.2)

    def definition(*qkv_bias):
        qkv = (t.reshape(2, t.shape[1], -1, 8) for t in qkv_bias[:3])
        options = {"bias": qkv_bias[3].view(2, -1, 5, 7), "causal": causal and "top_left"}
        return oracle.attention(*qkv, scale=0.2, **options)[0].reshape(tensors[0].shape)

    assert_same(step(ours, tensors), step(definition, tensors))


def test_xformers_takes_grouped_heads_as_expanded_views(device):
    q, k, v = make_qkv(device, torch.float32, kv_heads=2)
    grouped = (t[:, :, :, None].expand(-1, -1, 2, 2, -1) for t in (k, v))
    out = xops.memory_efficient_attention(q.unflatten(2, (2, 2)), *grouped)
    assert_same(out.flatten(2, 3), oracle.attention(q, k, v)[0])


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (lambda mask: mask, {}),
        (lambda mask: mask.make_causal(), {"causal": "top_left"}),
        (lambda mask: mask.make_causal_from_bottomright(), {"causal": True}),
        (lambda mask: mask.make_local_attention(2), {"causal": "top_left", "window": (1, 0)}),
        (lambda m: m.make_local_attention_from_bottomright(3), {"causal": True, "window": (2, 0)}),
    ],
)
def test_block_diagonal_masks(device, make, options):
    items = [make_qkv(device, torch.float32, (b,), n, n + 2) for b, n in ((2, 3), (1, 6))]
    mask, *qkv = xops.BlockDiagonalMask.from_tensor_lists_qkv(*zip(*items, strict=True))
    mask = make(mask)
    out = xops.memory_efficient_attention(*qkv, mask)
    assert_same(mask.split(out), [oracle.attention(*item, **options)[0] for item in items])
    dense = mask.materialize((1, 4, 12, 18), device=device)
    assert_same(xops.memory_efficient_attention(*qkv, dense), out)
    with pytest.raises(ValueError, match="attn_bias is for"):
        xops.memory_efficient_attention(qkv[1], *qkv[1:], mask)


@pytest.mark.parametrize("keywords", [{"op": ("flash", None)}, {"output_dtype": torch.float64}])
def test_xformers_refuses_what_is_not_implemented(keywords):
    with pytest.raises(NotImplementedError, match=next(iter(keywords))):
        xops.memory_efficient_attention(*make_qkv("cpu", torch.float32), **keywords)


def test_install_serves_imports_and_leaves_probing_libraries_alone():
    program = """
import importlib.util, torch, fused_mha
fused_mha.compat.install()
fused_mha.compat.install()
import flash_attn, xformers.ops
from flash_attn.bert_padding import pad_input
from flash_attn.flash_attn_interface import flash_attn_func
from xformers.ops.fmha.attn_bias import BlockDiagonalCausalMask
assert flash_attn_func is flash_attn.flash_attn_func is fused_mha.compat.flash_attn.flash_attn_func
assert importlib.util.find_spec("flash_attn") and importlib.util.find_spec("xformers.ops")
assert importlib.util.find_spec("flash_attn.layers") is None
x = torch.randn(1, 5, 2, 8)
out = xformers.ops.memory_efficient_attention(x, x, x, BlockDiagonalCausalMask.from_seqlens([5]))
assert torch.allclose(out, flash_attn_func(x, x, x, causal=True), atol=1e-6)
from transformers.utils import import_utils
import_utils.is_torch_cuda_available = lambda: True
assert not import_utils.is_flash_attn_2_available()
"""
    subprocess.run([sys.executable, "-c", program], check=True)
