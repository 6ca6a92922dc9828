"""Whatever an entry point is given, it works or raises one of the two documented errors."""

import random

import pytest
import torch
from torch import ones, tensor

import fused_mha

OPTIONS = "causal window mask bias q_lengths kv_lengths segment_ids scale softcap alibi_slopes"
OPTIONS = [*OPTIONS.split(), "sinks", "dropout_p", "return_lse"]


def good_calls():
    """Positional arguments, and the keywords that may follow."""
    q, k, offsets = ones(2, 5, 4, 8), ones(2, 7, 2, 8), tensor([0, 2, 5])
    query, key, qkv, kv = ones(2, 4, 5, 8), ones(2, 4, 7, 8), ones(5, 2, 48), ones(7, 2, 32)
    csr = ones(5, 7).to_sparse_csr()
    return {
        "attention": ([q, k, k], OPTIONS),
        "explain": ([q, k, k], [*OPTIONS, "arch"]),
        "varlen_attention": (
            [q[0], k[0], k[0], offsets, offsets],
            [*OPTIONS, "max_seqlen_q", "max_seqlen_k"],
        ),
        "paged_attention": (
            [q, k, k, tensor([[0], [1]]), tensor([3, 7])],
            [*OPTIONS, "cu_seqlens_q"],
        ),
        "sparse_attention": ([query, key, key, csr, ones(2, 7), ones(5, 7)], OPTIONS),
        "scaled_dot_product_attention": (
            [query, key, key, None, 0.0, False],
            ["scale", "enable_gqa"],
        ),
        "prepare_mask": ([csr, (1, 1, 5, 7)], ["device"]),
        "merge_attention": ([[q, q], [ones(2, 4, 5)] * 2], []),
        "interleaved_matmul_selfatt_qk": ([qkv, 2], []),
        "interleaved_matmul_selfatt_valatt": ([qkv, ones(4, 5, 5), 2], []),
        "interleaved_matmul_encdec_qk": ([ones(5, 2, 16), kv, 2], []),
        "interleaved_matmul_encdec_valatt": ([kv, ones(4, 5, 7), 2], []),
        "interleaved_self_attention": ([qkv, 2], OPTIONS),
        "interleaved_encdec_attention": ([ones(5, 2, 16), kv, 2], OPTIONS),
    }


PLAIN = [None, True, 0, -1, 3, 2**70, 0.5, -1e39, 10**400, float("nan"), 1j, "top_left", [], object]
PLAIN += [(1, 2), (None, "a"), (1, 1, -5, 7), {}]
DTYPES = [torch.bool, torch.uint8, torch.int32, torch.int64, torch.complex64, torch.float8_e5m2]
DTYPES += [torch.float16, torch.float32, torch.float32, torch.float64]


def junk(draw, good):
    if draw.random() < 0.3:
        return draw.choice(PLAIN)
    shape = draw.choice([(), (2,), (4,), (2, 5), (5, 7), (2, 4), (2, 4, 5, 7)])
    shape, dtype = list(getattr(good, "shape", shape)), draw.choice(DTYPES)
    if torch.is_tensor(good) and draw.random() < 0.7:
        dtype = good.dtype
    if draw.random() < 0.6:
        place = draw.randint(0, len(shape))
        shape[place : place + draw.randint(0, 1)] = draw.choice([[], [0], [1], [3]])
    value = torch.full(shape, draw.choice([0, 1, 9, -1])).to(dtype)
    forms = [value] * 6 + [value.to("meta"), (value, value), [value]]
    if dtype != torch.float8_e5m2 and value.numel():
        forms += [value.to_sparse(), *([value.to_sparse_csr()] if value.dim() == 2 else [])]
    return draw.choice(forms)


@pytest.mark.parametrize("name", good_calls())
def test_random_arguments(name):
    function, draw, refused = getattr(fused_mha, name), random.Random(0), 0
    function(*good_calls()[name][0])
    for _ in range(1000):
        arguments, names = good_calls()[name]
        keywords = {}
        for place in draw.sample([*range(len(arguments)), *names], draw.randint(1, 2)):
            if place in names:
                keywords[place] = junk(draw, None)
            else:
                arguments[place] = junk(draw, arguments[place])
        try:
            function(*arguments, **keywords)
        except (TypeError, ValueError):
            refused += 1
    assert refused > 500
