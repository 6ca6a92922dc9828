"""`patch_sdpa`: every way of reaching PyTorch's SDPA ends in our operator."""

import threading
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.functional import scaled_dot_product_attention as imported_earlier

import fused_mha
from fused_mha import _backends
from fused_mha._ops.attend import _memory_of


def runs_here(function):
    """Whether a backend of ours ran, and the result."""
    _memory_of.cache_clear()
    with mock.patch.object(_backends, "forward", wraps=_backends.forward) as forward:
        result = function()
    return forward.called, result


@pytest.fixture
def qkv(device):
    return [torch.randn(2, 4, n, 16, device=device, requires_grad=True) for n in (9, 13, 13)]


def training_step(function, qkv):
    out = function(*qkv)
    return out, *torch.autograd.grad(out.square().sum(), qkv)


CALLERS = {
    "functional": lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True, scale=0.3),
    "imported earlier": imported_earlier,
    "operator": lambda *qkv: torch.ops.aten.scaled_dot_product_attention(*qkv, None, 0.0, True),
    "mask": lambda q, k, v: imported_earlier(q, k, v, k[:, :, None, :, 0] < 1),
    "lower right": lambda *qkv: imported_earlier(*qkv, attn_mask=causal_lower_right(9, 13)),
    "upper left": lambda *qkv: imported_earlier(*qkv, causal_upper_left(9, 13)),
    "grouped": lambda q, k, v: imported_earlier(q, k[:, :2], v[:, :2], enable_gqa=True),
    "vmap": torch.vmap(imported_earlier),
}


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("caller", CALLERS)
def test_callers_are_served_only_while_it_lasts(qkv, caller):
    def step():
        return training_step(CALLERS[caller], qkv)

    with fused_mha.patch_sdpa(), sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        was_ours, got = runs_here(step)
    with sdpa_kernel(SDPBackend.MATH):
        is_still_ours, expected = runs_here(step)
    assert (was_ours, is_still_ours) == (True, False)
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("layout", [torch.jagged, torch.strided], ids=str)
def test_nested_tensors(device, layout):
    items = [torch.randn(n, 2, 8, device=device) for n in (3, 7)]
    x = torch.nested.nested_tensor(items, layout=layout).transpose(1, 2)
    with fused_mha.patch_sdpa():
        was_ours, out = runs_here(lambda: F.scaled_dot_product_attention(x, x, x))
    assert was_ours
    for got, item in zip(out.unbind(), items, strict=True):
        torch.testing.assert_close(got, fused_mha.attention(item, item, item).transpose(0, 1))


def test_patches_nest_and_hold_in_other_threads_and_modes(qkv):
    outcomes = []

    def note():
        outcomes.append(runs_here(lambda: imported_earlier(*qkv))[0])

    outer = fused_mha.patch_sdpa()
    try:
        with fused_mha.patch_sdpa() as inner:
            inner.undo()
        thread = threading.Thread(target=note)
        thread.start()
        thread.join()
        with torch.inference_mode():
            note()
    finally:
        outer.undo()
    note()
    assert outcomes == [True, True, False]


def test_autocast(qkv, device):
    with fused_mha.patch_sdpa(), torch.autocast(device, torch.bfloat16):
        out = imported_earlier(*qkv)
    assert torch.equal(out, fused_mha.scaled_dot_product_attention(*(t.bfloat16() for t in qkv)))


def test_code_that_was_compiled_and_cached_follows(qkv):
    compiled = torch.compile(CALLERS["functional"], fullgraph=True)
    before, expected = runs_here(lambda: training_step(compiled, qkv))
    with fused_mha.patch_sdpa():
        during, got = runs_here(lambda: training_step(compiled, qkv))
    after, _ = runs_here(lambda: training_step(compiled, qkv))
    assert (before, during, after) == (False, True, False)
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=1e-4)
