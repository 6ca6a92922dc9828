"""What the PyTorch path promises beyond its results."""

import pytest
import torch
from harness import check, make_qkv
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import fused_mha
from fused_mha._backends import pytorch, scores
from fused_mha._checks import describe
from fused_mha._keywords import op_keywords
from fused_mha._problem import Upstream

LENGTH = 2048
DOCUMENTS = torch.arange(LENGTH) // 512


@pytest.mark.parametrize(
    ("options", "share"),
    [
        ({"causal": True}, 0.6),
        ({"window": (64, 64)}, 0.2),
        ({"kv_lengths": torch.tensor([LENGTH, 0])}, 0.5),
        ({"segment_ids": DOCUMENTS.expand(2, -1)}, 0.25),
        ({"mask": DOCUMENTS[:, None] == DOCUMENTS}, 0.25),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_hidden_scores_are_not_computed(options, share, monkeypatch):
    counts = []

    def counted(a, b):
        counts.append(a.numel() * b.shape[-1])
        return a @ b

    monkeypatch.setattr(scores, "exact_product", counted)
    q, k, v = make_qkv("cpu", torch.float32, queries=LENGTH, heads=2, size=8)
    fused_mha.attention(q, k, v, **options)
    assert 0 < sum(counts) <= share * 2 * q.numel() * LENGTH


def test_softcap_keeps_its_gradient_beside_hidden_scores():
    check(*make_qkv("cpu", torch.float32), softcap=2.0, causal=True)


def test_other_devices_get_no_float64_and_stay_where_they_are():
    seen = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            results = function(*arguments, **keywords or {})
            seen.update(
                (t.dtype, t.device.type) for t in tree_leaves(results) if torch.is_tensor(t)
            )
            return results

    def ones(*shape, dtype=torch.float32):
        return torch.ones(shape, dtype=dtype, device="meta")

    keywords = op_keywords(
        causal=True,
        window=(9, 0),
        mask=ones(33, 33, dtype=torch.bool),
        bias=ones(4, 33, 33),
        q_lengths=ones(2, dtype=torch.int32),
        kv_lengths=ones(2, dtype=torch.int32),
        segment_ids=ones(2, 33, dtype=torch.int32),
        scale=None,
        softcap=5.0,
        alibi_slopes=ones(4),
        sinks=ones(4),
        dropout_p=0.1,
    )
    operands, options = describe(*make_qkv("meta", torch.float32, kv_heads=2), **keywords)
    operands = operands._replace(seed=ones(2, dtype=torch.int32))
    with Watch():
        results = pytorch.forward(operands, options)
        pytorch.backward(Upstream(*results[:2], *results), operands, options, [True] * 6)
    assert {device for _, device in seen} == {"meta"}
    assert (torch.float64, "meta") not in seen


@pytest.mark.parametrize("has_sinks", [False, True])
def test_keys_in_several_chunks(has_sinks):
    q, k, v = make_qkv("cpu", torch.float32, queries=5, keys=3100, kv_heads=2)
    mask = torch.rand(4, 5, 3100) < 0.5
    mask[:, 0], mask[:, 1, :2500], mask[:, 2, 900:], mask[..., 1024:2048] = [False] * 4
    bias = torch.randn(5, 3100) + torch.tensor([0, 0, 0, -1e9, 0])[:, None]
    check(q, k, v, mask=mask, bias=bias, sinks=torch.randn(4) if has_sinks else None)
