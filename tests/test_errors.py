"""Bad arguments raise at once, and the message names the cause."""

import pytest
import torch
from harness import make_qkv
from torch import ones, tensor
from torch.nn.attention.bias import causal_lower_right

import fused_mha

BAD_ATTENTION = [
    (TypeError, "q must be a tensor, got list", {"q": [1.0]}),
    (TypeError, "q must be .*got torch.int64", {"q": ones(2, 5, 4, 8).long()}),
    (TypeError, "one dtype.*float16", {"k": ones(2, 7, 2, 8).half()}),
    (ValueError, "v must be on q's device", {"v": ones(2, 7, 2, 8, device="meta")}),
    (ValueError, r"\[..., length, heads, head size\], got q \[4, 8\]", {"q": ones(4, 8)}),
    (ValueError, "same batch", {"q": ones(3, 5, 4, 8)}),
    (ValueError, "k and v must", {"v": ones(2, 6, 2, 8)}),
    (ValueError, "same head size", {"q": ones(2, 5, 4, 9)}),
    (ValueError, "multiple", {"q": ones(2, 5, 3, 8)}),
    (ValueError, "multiple", {"k": ones(2, 7, 0, 8), "v": ones(2, 7, 0, 8)}),
    (ValueError, "scale must be given", {"q": ones(2, 5, 4, 0), "k": ones(2, 7, 2, 0)}),
    (ValueError, "causal .*'bottom'", {"causal": "bottom"}),
    (TypeError, "causal .*Tensor", {"causal": tensor(True)}),
    (TypeError, "return_lse", {"return_lse": "yes"}),
    (TypeError, r"window must be \(left, right\), got int", {"window": 3}),
    (ValueError, "window .*3 entries", {"window": (1, 2, 3)}),
    (TypeError, "window sides .*float", {"window": (1.5, 0)}),
    (ValueError, "window sides .*-2", {"window": (-2, 0)}),
    (ValueError, "window sides", {"window": (0, -(2**70))}),
    (TypeError, "mask=m != 0.*bias=m", {"mask": ones(5, 7)}),
    (TypeError, "mask must be CSR, got torch.sparse_coo", {"mask": ones(5, 7).bool().to_sparse()}),
    (
        ValueError,
        r"mask must broadcast to \[2, 4, 5, 7\], got \[2, 7\]",
        {"mask": ones(2, 7).int()},
    ),
    (ValueError, "bias must broadcast", {"bias": ones(1, 2, 4, 5, 7)}),
    (TypeError, "bias must be torch.float32, got torch.bool", {"bias": ones(5, 7).bool()}),
    (ValueError, "bias must be on q's device", {"bias": ones(5, 7, device="meta")}),
    (TypeError, "q_lengths must be a tensor", {"q_lengths": [1, 2]}),
    (TypeError, "kv_lengths must be torch.int32", {"kv_lengths": ones(2)}),
    (ValueError, r"kv_lengths .*\[2\], got \[1\]", {"kv_lengths": tensor([3])}),
    (ValueError, r"kv_lengths must be in \[0, 7\], got 8", {"kv_lengths": tensor([7, 8])}),
    (ValueError, r"q_lengths must be in \[0, 5\], got -1", {"q_lengths": tensor([-1, 5])}),
    (ValueError, "segment_ids of keys", {"segment_ids": ones(2, 5).int()}),
    (TypeError, "segment_ids must be a tensor", {"segment_ids": (ones(2, 5).int(), None)}),
    (TypeError, "segment_ids of queries", {"segment_ids": (ones(2, 5), ones(2, 7))}),
    (ValueError, "scale must be finite", {"scale": float("nan")}),
    (ValueError, "scale must be finite", {"scale": 1e39}),
    (TypeError, "scale must be a number", {"scale": tensor(1.0)}),
    (ValueError, "softcap", {"softcap": -1}),
    (ValueError, "alibi_slopes .*last dimension of 4", {"alibi_slopes": ones(2)}),
    (ValueError, "sinks .*per head", {"sinks": ones(2, 4)}),
    (ValueError, r"dropout_p must be in \[0, 1\]", {"dropout_p": 1.5}),
]


@pytest.mark.parametrize(("error", "message", "arguments"), BAD_ATTENTION)
def test_attention(error, message, arguments):
    good = {"q": ones(2, 5, 4, 8), "k": ones(2, 7, 2, 8), "v": ones(2, 7, 2, 8)}
    with pytest.raises(error, match=message):
        fused_mha.attention(**{**good, **arguments})


def test_lengths_on_the_cpu_are_checked_on_every_route(device):
    q, k, v = make_qkv(device, torch.float16, (1,), queries=8)

    def attend(q):
        return fused_mha.attention(q, k, v, kv_lengths=tensor([9]))

    for route in (
        lambda: attend(q),
        lambda: torch.vmap(attend)(q[None]),
        lambda: torch.func.jvp(attend, (q,), (q,)),
    ):
        with pytest.raises(ValueError, match="kv_lengths"):
            route()


@pytest.mark.parametrize(
    ("error", "message", "arguments"),
    [
        (ValueError, "query must be", {"query": ones(8)}),
        (ValueError, "enable_gqa=True", {"query": ones(2, 4, 5, 8)}),
        (ValueError, "must divide", {"query": ones(2, 3, 5, 8), "enable_gqa": True}),
        (TypeError, "attn_mask must be bool or float", {"attn_mask": ones(5, 7).int()}),
        (ValueError, "attn_mask must be for lengths", {"attn_mask": causal_lower_right(5, 6)}),
        (ValueError, "is_causal", {"attn_mask": causal_lower_right(5, 7), "is_causal": True}),
        (TypeError, "is_causal must be a bool", {"is_causal": "top_left"}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_scaled_dot_product_attention(error, message, arguments):
    good = {"query": ones(2, 2, 5, 8), "key": ones(2, 2, 7, 8), "value": ones(2, 2, 7, 8)}
    with pytest.raises(error, match=message):
        fused_mha.scaled_dot_product_attention(**{**good, **arguments})


@pytest.mark.parametrize(
    ("error", "message", "outputs", "lses"),
    [
        (ValueError, "at least one", [], []),
        (ValueError, "as many", [ones(5, 2, 3)] * 2, [ones(2, 5)]),
        (ValueError, r"lses \[..., H, Sq\]", [ones(5, 2, 3)], [ones(5, 2)]),
        (ValueError, "one shape", [ones(5, 2, 3), ones(1, 2, 3)], [ones(2, 5)] * 2),
        (TypeError, "each of lses", [ones(5, 2, 3)], [None]),
    ],
)
def test_merge_attention(error, message, outputs, lses):
    with pytest.raises(error, match=message):
        fused_mha.merge_attention(outputs, lses)


def test_explain():
    q = ones(5, 2, 8)
    with pytest.raises(TypeError, match="no option 'casual'"):
        fused_mha.explain(q, q, q, casual=True)
    with pytest.raises(TypeError, match="arch"):
        fused_mha.explain(q, q, q, arch="sm90")
