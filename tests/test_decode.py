"""Few queries with a long cache, flat or in pages."""

import pytest
import torch
from harness import assert_close, check, make_qkv, needs_gpu, poison_padding, poisoned_allocations
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import attention as oracle
from test_dropout import kept, reseeded
from test_gpu import captured

import fused_mha
from fused_mha import paged_attention


def to_pages(k, v, lengths, size, dtype=torch.int32):
    """Shuffled, with NaN in every unused slot and -1 in every unused entry."""
    items, keys = k.shape[:2]
    columns = -(-keys // size)
    table = torch.randperm(items * columns + 3, device=k.device)[3:].view(items, columns)
    pools = []
    for tensor in (k, v):
        rows = torch.nn.functional.pad(tensor, (0, 0, 0, 0, 0, columns * size - keys))
        pool = tensor.new_full((items * columns + 3, size, *tensor.shape[2:]), torch.nan)
        pool[table] = poison_padding(rows, lengths).unflatten(1, (columns, size))
        pools.append(pool)
    is_unused = torch.arange(columns, device=k.device) * size >= lengths.to(k.device)[:, None]
    return *pools, table.masked_fill(is_unused, -1).to(dtype)


def assert_right(got, q, k, v, **options):
    exact = oracle(q.double(), k.double(), v.double(), **options)
    plain = oracle(q, k, v, **options)
    for values in zip(("out", "lse"), got, exact, plain, strict=True):
        assert_close(*values, q.dtype)


@pytest.mark.parametrize("has_extras", [False, True])
@settings(max_examples=30)
@given(data=st.data())
def test_random_problems(device, has_extras, data):
    def pick(*values):
        return data.draw(st.sampled_from(values))

    torch.manual_seed(data.draw(st.integers(0, 1000)))
    items, queries = pick(1, 3, 40 if device == "cuda" else 5), pick(1, 1, 2, 5, 16, 17, 70)
    keys, page_size = pick(48, 144, 720, 4800 if device == "cuda" else 96), pick(1, 3, 16, 48)
    heads, dtype = (
        pick((8, 2), (3, 3), (20, 1), (6, 2)),
        pick(torch.float16, torch.bfloat16, torch.float32),
    )
    sizes = pick((64, 64), (128, 128), (20, 7), (192, 128), (256, 256), (288, 256))
    q, k, v = make_qkv(device, dtype, (items,), queries, keys, *heads, *sizes)
    lengths = torch.randint(keys + 1, (items,), dtype=pick(torch.int32, torch.int64), device=device)
    lengths[0] = pick(int(lengths[0]), 0, keys)
    options = {"causal": pick(True, False), "window": pick(None, None, (0, 0), (100, 2))}

    def over_scores():
        return torch.randn(*(pick(1, n) for n in (items, heads[0], queries)), keys, device=device)

    extras = {
        "mask": lambda: pick(torch.clone, torch.Tensor.int, fused_mha.prepare_mask)(visible),
        "bias": lambda: over_scores().to(pick(dtype, torch.float32)),
        "segment_ids": lambda: tuple(
            torch.randint(2, (n,), device=device) for n in (queries, keys)
        ),
        "q_lengths": lambda: torch.randint(queries + 1, (items,), device=device),
        "softcap": lambda: 3.0,
        "scale": lambda: -0.1,
        "alibi_slopes": lambda: torch.rand(items, heads[0], device=device) / 64,
        "sinks": lambda: torch.randn(heads[0], device=device),
    }
    visible = over_scores() < 1
    if has_extras:
        options.update({name: make() for name, make in extras.items() if pick(False, False, True)})
    reference = {**options, "kv_lengths": lengths, "mask": visible if "mask" in options else None}
    pages = to_pages(k, v, lengths, page_size, lengths.dtype)
    k, v = (poison_padding(t, lengths) for t in (k, v))
    with poisoned_allocations():
        paged = paged_attention(q, *pages, lengths, return_lse=True, **options)
        flat = fused_mha.attention(q, k, v, kv_lengths=lengths, return_lse=True, **options)
    assert_right(paged, q, k, v, **reference)
    assert_right(flat, q, k, v, **reference)


@pytest.mark.parametrize(("items", "keys"), [(1, 30000), (700, 150)])
def test_keys_are_shared_out_and_backward_follows(gpu, dtype, items, keys):
    q, k, v = make_qkv(gpu, dtype, (items,), 2, keys, 8, 2, 128)
    assert "decode" in fused_mha.explain(q, k, v).forward[0].kernel
    first = fused_mha.attention(q, k, v, causal=True)
    trained = check(q, k, v, causal=True)["out"]
    assert torch.equal(first, fused_mha.attention(q, k, v, causal=True))
    assert dtype == torch.float32 or torch.equal(first, trained)  # That trains on other kernels.


@pytest.mark.parametrize(("items", "keys"), [(3, 20), (3, 64), (700, 150)])
@pytest.mark.parametrize("heads", [(8, 2), (70, 1)], ids=str)
@pytest.mark.parametrize(
    "names", ["", "causal kv_lengths", "bias", "mask bias", "top_left", "window", "sinks"]
)
def test_the_heads_of_one_query_share_a_tile(gpu, half, items, keys, heads, names):
    q, k, v = make_qkv(gpu, half, (items,), 1, keys, *heads, 64)
    extras = {
        "causal": {"causal": True},
        "top_left": {"causal": "top_left"},
        "window": {"window": (5, None)},
        "kv_lengths": {"kv_lengths": torch.randint(keys + 1, (items,), device=gpu)},
        "bias": {"bias": torch.randn(heads[0], 1, keys, device=gpu).to(half)},
        "mask": {"mask": torch.rand(items, 1, 1, keys, device=gpu) < 0.7},
        "sinks": {"sinks": torch.randn(heads[0], device=gpu)},
    }
    options = {key: value for name in names.split() for key, value in extras[name].items()}
    with poisoned_allocations():
        got = fused_mha.attention(q, k, v, return_lse=True, **options)
    assert_right(got, q, k, v, **options)


def test_dropout_keeps_the_set_of_every_other_kernel(gpu, dtype):
    q, k, v = make_qkv(gpu, dtype, (3,), 12, 500, 4, 2, 64)
    draw = kept(gpu, (3,), 12, 500, 4, 0.3, torch.float64)
    torch.manual_seed(7)
    check(q, k, v, function=reseeded, reference={"dropout_factors": draw() / 0.7}, dropout_p=0.3)


@pytest.mark.parametrize("page_size", [1, 16])
@pytest.mark.parametrize("window", [None, (70, 0)])
def test_prefill_and_decoding_in_one_call(device, dtype, page_size, window):
    counts = torch.tensor([1, 300, 0, 1, 45, 1], device=device)
    lengths = torch.tensor([500, 300, 77, 0, 640, 1], device=device)
    q, k, v = make_qkv(device, dtype, (6,), 300, 640, 6, 2, 64)
    is_real = torch.arange(300, device=device) < counts[:, None]
    packed = torch.cat([q[is_real], torch.full_like(q[0, :5], torch.nan)])
    offsets = torch.nn.functional.pad(counts.cumsum(0), (1, 0))
    options = {
        "causal": True,
        "window": window,
        "alibi_slopes": torch.rand(6, 6, device=device) / 99,
    }
    pages = to_pages(k, v, lengths, page_size)
    with poisoned_allocations():
        out, lse = paged_attention(
            packed, *pages, lengths, cu_seqlens_q=offsets, return_lse=True, **options
        )
    assert not out[-5:].any()
    assert (lse[:, -5:] == -torch.inf).all()
    padded = torch.zeros_like(q).index_put((is_real,), out[:-5])
    padded_lse = lse.new_full((6, 300, 6), -torch.inf).index_put((is_real,), lse.mT[:-5]).mT
    assert_right((padded, padded_lse), q, k, v, q_lengths=counts, kv_lengths=lengths, **options)


@needs_gpu
def test_one_graph_serves_changing_lengths():
    q, k, v = make_qkv("cuda", torch.bfloat16, (4,), 1, 4096, 8, 2, 128)
    lengths = torch.full((4,), 4096, device="cuda")
    pages = to_pages(k, v, lengths, 16)
    graph, results = captured(lambda: paged_attention(q, *pages, lengths, return_lse=True))
    for new in ([4096, 1, 0, 2000], [5, 5, 5, 5], [0, 0, 0, 0]):
        lengths.copy_(torch.tensor(new))
        graph.replay()
        assert_right(results, q, k, v, kv_lengths=lengths)


def test_pages_are_compiled_mapped_and_differentiated(device):
    q, k, v = make_qkv(device, torch.float32, (2,), 3, 24, 4, 2)
    lengths = torch.tensor([24, 9], device=device)
    k_pages, v_pages, table = to_pages(k, v, lengths, 8)

    def paged(q):
        return paged_attention(q, k_pages, v_pages, table, lengths, causal=True)

    def flat(q):
        return fused_mha.attention(q, k, v, kv_lengths=lengths, causal=True)

    def results(attend):
        torch.compiler.reset()
        leaf = q.clone().requires_grad_()
        compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager")
        return (
            compiled(q),
            torch.vmap(attend)(torch.stack([q, -q])),
            torch.func.jvp(attend, (q,), (q,)),
            *(torch.autograd.grad(run(leaf), leaf, q) for run in (attend, compiled)),
        )

    torch.testing.assert_close(results(paged), results(flat))


@pytest.mark.parametrize(("items", "columns", "pages"), [(0, 2, 3), (2, 0, 3), (2, 2, 0)])
def test_empty_sizes(device, items, columns, pages):
    q, pool = torch.ones(items, 1, 2, 8, device=device), torch.ones(pages, 4, 2, 8, device=device)
    table = torch.full((items, columns), -1, device=device)
    out = paged_attention(q, pool, pool, table, table.new_zeros(items))
    assert torch.equal(out, q * 0)


@pytest.mark.parametrize(
    ("error", "message", "changes"),
    [
        (ValueError, r"kv_lengths must be in \[0, 8\], got 9", {"kv_lengths": torch.tensor([9])}),
        (
            ValueError,
            r"page_table must be in \[0, 3\).* got 3",
            {"page_table": torch.tensor([[0, 3]])},
        ),
        (ValueError, r"page_table must be in .* got -1", {"page_table": torch.tensor([[0, -1]])}),
        (
            ValueError,
            r"page_table must be in \[0, 0\)",
            dict.fromkeys(("k_pages", "v_pages"), torch.ones(0, 4, 2, 8)),
        ),
        (ValueError, r"page_table must be \[1, n\]", {"page_table": torch.tensor([0, 1])}),
        (TypeError, "page_table must be torch.int32 or", {"page_table": torch.ones(1, 2)}),
        (ValueError, "k_pages and v_pages must both be", {"v_pages": torch.ones(3, 5, 2, 8)}),
        (ValueError, r"q must be \[B, Sq, H, D\]", {"q": torch.ones(1, 2, 8)}),
        (
            TypeError,
            "with cu_seqlens_q, paged_attention takes no bias",
            {"q": torch.ones(1, 2, 8), "cu_seqlens_q": torch.tensor([0, 1]), "bias": torch.ones(8)},
        ),
    ],
)
def test_bad_arguments_are_named(error, message, changes):
    arguments = {
        "q": torch.ones(1, 1, 2, 8),
        "k_pages": torch.ones(3, 4, 2, 8),
        "v_pages": torch.ones(3, 4, 2, 8),
        "page_table": torch.tensor([[0, 0]]),
        "kv_lengths": torch.tensor([5]),
    }
    with pytest.raises(error, match=message):
        paged_attention(**{**arguments, **changes})
