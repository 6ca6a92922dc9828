"""Every entry point under every transform, against itself in eager mode or its differences."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fused_mha
from fused_mha.compat import flash_attn
from fused_mha.compat.xformers import ops as xops

pytestmark = pytest.mark.filterwarnings("ignore:Sparse CSR tensor support is in beta")

CALLS = {
    "attention": lambda s, x: fused_mha.attention(*x, causal=True, sinks=x[0, 0, 0, :, 0]),
    "sdpa": lambda s, x: fused_mha.scaled_dot_product_attention(*x.transpose(2, 3), s.visible),
    "varlen": lambda s, x: fused_mha.varlen_attention(*x.flatten(1, 2), s.offsets, s.offsets),
    "paged": lambda s, x: fused_mha.paged_attention(*x, s.table, s.offsets[1:] // 2),
    "sparse": lambda s, x: fused_mha.sparse_attention(*x.transpose(2, 3), s.pattern),
    "merge": lambda s, x: fused_mha.merge_attention(x, x[..., 0].mT)[0],
    "interleaved": lambda s, x: fused_mha.interleaved_self_attention(x.movedim(0, 3).flatten(2), 2),
    "module": lambda s, x: s.module(
        *[x[0].flatten(2)] * 3, attn_mask=~s.visible, need_weights=False
    )[0],
    "module with weights": lambda s, x: s.module(*x.flatten(3), is_causal=True)[1],
    "flash_attn": lambda s, x: flash_attn.flash_attn_qkvpacked_func(x.movedim(0, 2), causal=True),
    "flash_attn varlen": lambda s, x: flash_attn.flash_attn_varlen_kvpacked_func(
        x[0].flatten(0, 1), x[1:].flatten(1, 2).movedim(0, 1), s.offsets, s.offsets, 7, 7
    ),
    "xformers": lambda s, x: xops.memory_efficient_attention(*x, xops.LowerTriangularMask()),
    "xformers blocks": lambda s, x: xops.memory_efficient_attention(*x[:, :1], s.blocks),
}


class Model(torch.nn.Module):
    def __init__(self, name, device):
        super().__init__()
        self.call = CALLS[name]
        self.visible = torch.ones(6, 6, dtype=torch.bool, device=device).tril(1)
        self.pattern = fused_mha.prepare_mask(self.visible.to_sparse_csr())
        self.offsets = torch.tensor([0, 5, 12], device=device)
        self.table = torch.tensor([[1], [0]], device=device)
        self.module = fused_mha.nn.MultiheadAttention(16, 2, batch_first=True, device=device)
        self.blocks = xops.BlockDiagonalMask.from_seqlens([2, 4], device=device)

    def forward(self, x):
        return self.call(self, x)


@pytest.fixture(params=CALLS)
def model(request, device):
    torch.compiler.reset()
    return Model(request.param, device)


@pytest.fixture
def x(device):
    """q, k and v."""
    return torch.randn(3, 2, 6, 2, 8, device=device, requires_grad=True)


def step(function, x, **settings):
    out = function(x)
    return out, torch.autograd.grad(out.sin().sum(), x, **settings)[0]


def assert_same(got, expected):
    torch.testing.assert_close(got, expected, atol=3e-5, rtol=1e-4)


def test_compile(model, x):
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_same(step(compiled, x), step(model, x))


def test_export(model, x):
    assert_same(step(torch.export.export(model, (x,)).module(), x), step(model, x))


def test_checkpointing(model, x):
    assert_same(step(lambda x: checkpoint(model, x, use_reentrant=False), x), step(model, x))


def test_vmap(model, x):
    both = torch.stack([x, x.flip(2)])
    expected = step(lambda both: torch.stack([model(each) for each in both]), both)
    assert_same(step(torch.vmap(model), both), expected)


def test_tangents_and_second_derivatives(model, x):
    direction = torch.randn_like(x)
    tangent = torch.func.jvp(model, (x,), (direction,))[1]
    second = torch.autograd.grad(step(model, x, create_graph=True)[1], x, direction)[0]
    ahead, behind = (
        step(model.double(), x.double() + h * direction.double()) for h in (1e-6, -1e-6)
    )
    assert_same(
        [tangent, second], [((a - b) / 2e-6).float() for a, b in zip(ahead, behind, strict=True)]
    )
