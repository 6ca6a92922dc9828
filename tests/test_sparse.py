"""CSR masks give the result of their dense form, as a tile map and as lists of entries."""

import io

import pytest
import torch
from harness import check, evaluate, make_qkv, needs_gpu, ours, peak_bytes, poison_padding
from hypothesis import given, settings
from hypothesis import strategies as st
from test_dropout import kept, reseeded

import fused_mha
from fused_mha import attention, explain, prepare_mask, sparse_attention


def random_pattern(device, *shape, density=0.1):
    return torch.rand(shape, device=device) < density


def to_csr(dense, index_dtype=torch.int64, is_messy=False):
    """All patterns as rows of one. A messy one has unsorted columns, some of them twice."""
    rows, columns = dense.flatten(0, -2).nonzero().unbind(1)
    if is_messy:
        picks = torch.randperm(len(rows) * 4 // 3, device=dense.device) % max(len(rows), 1)
        picks = picks[rows[picks].argsort(stable=True)]
        rows, columns = rows[picks], columns[picks]
    size = dense.flatten(0, -2).shape
    offsets = torch.searchsorted(rows.contiguous(), torch.arange(size[0] + 1, device=dense.device))
    return raw_csr(offsets.to(index_dtype), columns.to(index_dtype), size)


def raw_csr(offsets, columns, size):
    values = torch.zeros(columns.shape, device=columns.device)  # They do not matter.
    return torch.sparse_csr_tensor(offsets, columns, values, size, check_invariants=False)


def check_sparse(q, k, v, dense, mask=None, **options):
    mask = to_csr(dense) if mask is None else mask
    return check(q, k, v, mask=mask, reference={**options, "mask": dense}, **options)


@settings(max_examples=20)
@given(data=st.data())
def test_any_pattern(device, regime, data):
    def draw(*choices):
        return data.draw(st.sampled_from(choices))

    torch.manual_seed(data.draw(st.integers(0, 99)))
    queries, keys = draw(2, 63, 100, 200), draw(2, 64, 75, 333)
    heads, kv_heads = draw((1, 1), (3, 3), (4, 2), (8, 1))
    dtype = draw(torch.float16, torch.bfloat16, torch.float32)
    size, value_size = draw((32, 48), (64, 64), (5, 3), (128, 100), (256, 256), (512, 300))
    q, k, v = make_qkv(device, dtype, (2,), queries, keys, heads, kv_heads, size, value_size)
    shape = (draw(1, 2), draw(1, heads), queries, keys)
    dense = random_pattern(device, *shape, density=draw(0, 0.003, 0.03, 0.5, 0.99, 1))
    mask = to_csr(dense, draw(torch.int32, torch.int64), draw(False, True))
    if shape[:2] not in ((1, 1), (2, heads)) or draw(False, True):
        mask = prepare_mask(mask, shape)
    assert explain(q, k, v, mask=mask).mask == regime
    check_sparse(q, k, v, dense, mask)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("bias_shape", [(4, 90, 140), (2, 1, 1, 140), (90, 1)])
def test_every_option(device, dtype, regime, bias_shape, monkeypatch):
    monkeypatch.setattr("fused_mha._backends.entries.chunk_elements", lambda _: 2**14)
    q, k, v = make_qkv(device, dtype, (2,), 90, 140, 4, 2)
    lengths = torch.tensor([[90, 61], [77, 140]], device=device)
    options = {
        "window": (70, 30),
        "q_lengths": lengths[0],
        "kv_lengths": lengths[1],
        "segment_ids": tuple(torch.randint(2, (2, n), device=device) for n in (90, 140)),
        "bias": torch.randn(bias_shape, device=device),
        "alibi_slopes": (torch.rand(2, 4, device=device) / 9).requires_grad_(),
        "sinks": torch.randn(4, device=device),
        "softcap": 4.0,
        "scale": -0.3,
    }
    for tensor, own in zip((q, k, v), lengths[[0, 1, 1]], strict=True):
        poison_padding(tensor, own)
    dense = random_pattern(device, 1, 4, 90, 140, density=0.3)
    draw = kept(device, (2,), 90, 140, 4, 0.2, torch.float64)
    torch.manual_seed(7)
    reference = {**options, "mask": dense, "dropout_factors": draw() / 0.8}
    mask = prepare_mask(to_csr(dense), dense.shape)
    check(q, k, v, function=reseeded, reference=reference, mask=mask, dropout_p=0.2, **options)


@pytest.mark.parametrize("patterns", [(1, 1), (2, 4)])
@pytest.mark.parametrize("has_sinks", [False, True])
def test_hub_rows_and_columns(device, dtype, patterns, has_sinks):
    q, k, v = make_qkv(device, dtype, (2,), 900, 1100, 4, 2, 32)
    dense = random_pattern(device, *patterns, 900, 1100, density=0.002)
    dense[..., [0, 400, 401], :] = dense[..., [7, -1]] = True
    mask = to_csr(dense)
    assert explain(q, k, v, mask=mask).mask == "gather"
    options = {"sinks": torch.randn(4, device=device)} if has_sinks else {}
    got = check_sparse(q, k, v, dense, mask, **options)
    assert torch.equal(attention(q, k, v, mask=mask, **options), got["out"])


@pytest.mark.parametrize("size", [64, 128])
def test_scattered_blocks(gpu, half, size):
    blocks = random_pattern(gpu, 12, 12, density=0.15)
    dense = blocks.repeat_interleave(64, 0).repeat_interleave(64, 1)[:750, :700]
    dense[100:200] &= random_pattern(gpu, 100, 700, density=0.5)
    q, k, v = make_qkv(gpu, half, (9,), 750, 700, 8, 4, size)
    mask = prepare_mask(dense.to_sparse_csr())
    plan = explain(q, k, v, mask=mask)
    assert plan.backend != "sm90" or all("small" in n.kernel for n in plan.forward + plan.backward)
    check_sparse(q, k, v, dense, mask)


@pytest.mark.parametrize("masks", ["key_padding_mask", "attn_mask", "key_padding_mask attn_mask"])
@pytest.mark.parametrize("patterns", [(1, 1), (3, 2)])
def test_paddles_masks_hide_where_they_are_zero(device, regime, masks, patterns):
    q, k, v = make_qkv(device, torch.float16, (3,), 150, 200, 2)
    dense = random_pattern(device, *patterns, 150, 200, density=0.4)
    dense[..., :64, :128], dense[..., 64:128, 64:] = True, False
    padding = (torch.arange(200) < torch.tensor([[200], [70], [0]])).to(device) * -2.5
    allowed = torch.ones(150, 200, dtype=torch.int16, device=device).tril(70)
    given = {"key_padding_mask": padding, "attn_mask": allowed}
    given = {name: given[name] for name in masks.split()}
    visible = dense & (given.get("attn_mask", 1) != 0)
    if "key_padding_mask" in given:
        visible = visible & (padding[:, None, None] != 0)

    for pattern in (to_csr(dense), prepare_mask(to_csr(dense), dense.shape)):

        def sparse(q, k, v, mask, pattern=pattern):
            heads_first = (t.transpose(1, 2) for t in (q, k, v))
            out, lse = sparse_attention(*heads_first, pattern, **given, return_lse=True)
            return out.transpose(1, 2), lse

        check(q, k, v, function=sparse, mask=visible)


def test_batched_csr_broadcasts_as_its_dense_form(device, regime):
    q, k, v = make_qkv(device, torch.float32, (2,), 70, 80, 3)
    for leading in ((3,), (2, 1), (2, 3), (6,)):
        dense = torch.rand(*leading, 70 * 80, device=device).argsort().view(*leading, 70, 80) < 99
        whole = dense.view(2, 3, 70, 80) if leading == (6,) else dense
        check_sparse(q, k, v, whole, dense.to_sparse_csr())


@pytest.mark.parametrize("shape", [(1, 130), (70, 1), (1, 1)])
def test_a_side_of_one_broadcasts(device, shape):
    dense = random_pattern(device, *shape, density=0.6)
    check_sparse(*make_qkv(device, torch.float16, (2,), 70, 130), dense)


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 5, 6), (2, 0, 6), (2, 5, 0)])
def test_empty_sizes(device, regime, batch, queries, keys):
    tensors = make_qkv(device, torch.float16, (batch,), queries, keys)
    check_sparse(*tensors, random_pattern(device, queries, keys, density=0.5))


def test_the_cost_model_follows_the_visited_cells():
    def regime(dense):
        q = torch.empty(len(dense), 1, 8)
        return explain(q, q, q, mask=dense.to_sparse_csr()).mask

    distance = (torch.arange(8192)[:, None] - torch.arange(8192)).abs()
    assert regime(distance < 16) == "tile map"
    assert regime(random_pattern("cpu", 2048, 2048, density=31 / 8192)) == "gather"
    assert regime(random_pattern("cpu", 2048, 2048, density=0.05)) == "tile map"


def test_a_tile_map_from_indices_is_that_of_the_dense_form(device):
    dense = random_pattern(device, 2, 3, 150, 200, density=0.3)
    dense[0, :, 128:, 128:], dense[1, :, :64] = True, False
    got, expected = prepare_mask(to_csr(dense, is_messy=True), dense.shape), prepare_mask(dense)
    assert torch.equal(got.table, expected.table)
    assert repr(got) == repr(expected)


def graph(device, nodes, degree):
    columns = (nodes ** torch.rand(nodes * degree, device=device)).long().clamp(max=nodes) - 1
    return raw_csr(torch.arange(nodes + 1, device=device) * degree, columns, (nodes, nodes))


def test_a_long_sparse_pattern_is_never_dense(device):
    """As bits it would take 125 GB, and its cells alone 1 GB."""
    nodes = 10**6
    mask = prepare_mask(graph(device, nodes, 2))
    assert mask.table.nbytes + mask.details.nbytes < 40 * nodes
    q, k, v = make_qkv(device, torch.float32, (), nodes, heads=1, size=4)
    got = evaluate(ours, {"q": q, "k": k, "v": v * 0 + 1, "mask": mask}, torch.ones_like(q), None)
    torch.testing.assert_close(got["out"], torch.ones_like(q))
    torch.testing.assert_close(got["grad_v"].sum().item(), 4.0 * nodes, rtol=1e-3, atol=0)


@needs_gpu
def test_a_large_graph_trains_within_a_gigabyte():
    q, k, v = make_qkv("cuda", torch.bfloat16, (), 10**6, heads=4, size=32)
    arguments, grad_out = {"q": q, "k": k, "v": v, "mask": graph("cuda", 10**6, 20)}, q.clone()
    peak, results = peak_bytes(lambda: evaluate(ours, arguments, grad_out, None))
    assert peak - sum(t.nbytes for t in results.values()) < 10**9


def test_transforms_and_higher_derivatives(device, regime):
    tensors = [t.requires_grad_() for t in make_qkv(device, torch.float32, (2,), 9, 11, 2, size=4)]
    dense = random_pattern(device, 9, 11, density=0.4)

    def results(mask):
        def attend(q, k, v):
            return attention(q, k, v, mask=mask)

        def loss(*qkv):
            return attend(*qkv).square().sum()

        first = torch.autograd.grad(loss(*tensors), tensors, create_graph=True)
        return (
            torch.autograd.grad(sum(g.square().sum() for g in first), tensors),
            torch.func.jvp(attend, tuple(tensors), tuple(tensors)),
            torch.vmap(torch.func.grad(loss, (0, 1, 2)))(*tensors),
            torch.func.hessian(loss)(*(t[0] for t in tensors)),
        )

    for mask in (to_csr(dense), prepare_mask(to_csr(dense))):
        torch.testing.assert_close(results(mask), results(dense), atol=1e-4, rtol=1e-4)


def test_the_operator_takes_raw_csr(device, regime):
    leaves = [t.requires_grad_() for t in torch.randn(3, 2, 4, 20, 8, device=device)]
    csr = to_csr(random_pattern(device, 20, 20))
    outs = torch.ops.fused_mha.sparse_attention(*leaves, csr)[0], sparse_attention(*leaves, csr)
    got, expected = ((out, *torch.autograd.grad(out.square().sum(), leaves)) for out in outs)
    torch.testing.assert_close(got, expected)
    with torch.inference_mode():
        torch.testing.assert_close(torch.ops.fused_mha.sparse_attention(*leaves, csr)[0], outs[1])


def test_a_prepared_mask_is_compiled_exported_and_saved(device, regime):
    class Layer(torch.nn.Module):
        def forward(self, x, mask, padding):
            return sparse_attention(x, x, x, mask, padding, causal=True)

    csr, file = to_csr(random_pattern(device, 70, 70)), io.BytesIO()
    torch.save(prepare_mask(csr), file)
    file.seek(0)
    x, padding = torch.randn(2, 4, 70, 8, device=device), random_pattern(device, 2, 70, density=0.8)
    arguments, expected = (x, torch.load(file), padding), Layer()(x, csr, padding)
    torch.compiler.reset()
    compiled = torch.compile(Layer(), fullgraph=True, dynamic=True, backend="aot_eager")
    torch.testing.assert_close(compiled(*arguments), expected)
    torch.testing.assert_close(
        torch.export.export(Layer(), arguments).module()(*arguments), expected
    )
    torch.testing.assert_close(
        torch.compile(Layer(), backend="aot_eager")(x, csr, padding), expected
    )


@pytest.mark.parametrize(
    ("message", "offsets", "columns"),
    [
        (r"col_indices must be in \[0, 3\), got 3", [0, 1, 2, 2], [0, 3]),
        (r"col_indices must be in \[0, 3\), got -1", [0, 1, 2, 2], [-1, 0]),
        ("crow_indices must rise from 0 to 2, got 1", [0, 2, 1, 2], [0, 1]),
        ("crow_indices must rise from 0 to 2, got 1", [1, 1, 2, 2], [0, 1]),
        ("crow_indices must rise from 0 to 2, got 5", [0, 1, 2, 5], [0, 1]),
    ],
)
def test_bad_indices_are_named(regime, message, offsets, columns):
    x, csr = torch.ones(1, 1, 3, 4), raw_csr(torch.tensor(offsets), torch.tensor(columns), (3, 3))
    with pytest.raises(ValueError, match=message):
        sparse_attention(x, x, x, csr)


@pytest.mark.parametrize(
    ("error", "message", "changes"),
    [
        (TypeError, "sparse_mask must be CSR, got torch.strided", {"sparse_mask": torch.eye(5)}),
        (TypeError, "sparse_mask must be a CSR tensor or", {"sparse_mask": None}),
        (
            ValueError,
            r"sparse_mask must be \[5, 5\], \[6, 5, 5\] or \[30, 5\], got \[3, 5, 5\]",
            {"sparse_mask": torch.ones(3, 5, 5).to_sparse_csr()},
        ),
        (ValueError, r"key_padding_mask must be \[2, 5\]", {"key_padding_mask": torch.ones(5)}),
        (ValueError, r"attn_mask must be \[5, 5\]", {"attn_mask": torch.ones(2, 5)}),
        (ValueError, r"\[batch, heads, length, head size\]", {"query": torch.ones(3, 5, 4)}),
        (TypeError, "takes no mask", {"mask": torch.ones(5, 5)}),
    ],
)
def test_bad_arguments_are_named(error, message, changes):
    x = torch.ones(2, 3, 5, 4)
    arguments = {"query": x, "key": x, "value": x, "sparse_mask": torch.eye(5).to_sparse_csr()}
    with pytest.raises(error, match=message):
        fused_mha.sparse_attention(**{**arguments, **changes})
