"""Raw and prepared masks, and float masks whose tiles are skipped."""

import io

import pytest
import torch
from harness import check, make_qkv, needs_gpu, peak_bytes
from hypothesis import given, settings
from hypothesis import strategies as st

import fused_mha
from fused_mha import _tile_map, prepare_mask
from fused_mha._problem import PARTIAL_TILES, TILES


def dense(prepared):
    rows, columns = (torch.arange(n, device=prepared.device) for n in prepared.shape[-2:])
    return _tile_map.visible(prepared.table, prepared.details, rows, columns).expand(prepared.shape)


def patchy(shape, device):
    """Has empty, full and partial cells."""
    grid = (*shape[:-2], *(size // 64 + 1 for size in shape[-2:]))
    share = torch.tensor([0, 0, 0.5, 0.999, 1, 1])[torch.randint(6, grid)]
    share = share.repeat_interleave(64, -1).repeat_interleave(64, -2)
    return (torch.rand(shape) < share[..., : shape[-2], : shape[-1]]).to(device)


@pytest.fixture(params=[2**12, 2], ids=["whole", "pieces"])
def chunks(request, monkeypatch):
    monkeypatch.setattr("fused_mha._tile_map.CHUNK_CELLS", request.param)


@pytest.mark.usefixtures("chunks")
@settings(max_examples=30)
@given(st.sampled_from([(), (1,), (3, 2)]), st.integers(1, 300), st.integers(1, 300))
def test_a_prepared_mask_holds_every_bit(leading, queries, keys):
    mask = patchy((*leading, queries, keys), "cpu")
    assert torch.equal(dense(prepare_mask(mask)).reshape(mask.shape), mask)


@pytest.mark.usefixtures("chunks")
def test_a_rule_sees_single_indices():
    ids = torch.randint(3, (2, 200)).sort().values
    prepared = prepare_mask(
        lambda b, h, i, j: (ids[b][i] == ids[b][j]) & (j <= i + h), (2, 3, 150, 200)
    )
    distance = torch.arange(200) - torch.arange(150)[:, None]
    same = ids[:, None, :150, None] == ids[:, None, None]
    assert torch.equal(dense(prepared), same & (distance <= torch.arange(3)[:, None, None]))
    assert dense(prepare_mask(lambda b, h, i, j: j < 5, (1, 1, 70, 9))).sum() == 350


@pytest.mark.parametrize("size", [32, 64, 128, 192, 256])
@pytest.mark.parametrize(
    "shape", [(2, 4, 330, 410), (330, 410), (2, 1, 1, 410), (4, 330, 1)], ids=str
)
def test_raw_and_prepared_masks(device, size, shape):
    q, k, v = make_qkv(
        device, torch.float16, (2,), 330, 410, 4, 2, size, 128 if size == 192 else size
    )
    mask = patchy(shape, device)
    raw = check(q, k, v, mask=mask)["out"]
    prepared = prepare_mask(mask)
    out = check(q, k, v, mask=prepared, reference={"mask": mask})["out"]
    assert prepared.kind != TILES or torch.equal(out, raw)  # The other kinds may get other tiles.


@pytest.mark.parametrize("size", [32, 128])
@pytest.mark.parametrize("causal", [False, True])
def test_a_mask_that_touches_nearly_every_tile(device, dtype, size, causal):
    mask = torch.rand(2, 1, 330, 410, device=device) < 0.3
    mask[0, :, :64, :128], mask[1, :, 64:128, :64], mask[..., 200, :] = False, True, False
    prepared = prepare_mask(mask)
    assert prepared.kind == PARTIAL_TILES
    qkv = make_qkv(device, dtype, (2,), 330, 410, 4, 2, size)
    check(*qkv, mask=prepared, causal=causal, reference={"mask": mask, "causal": causal})


@pytest.mark.parametrize("kind", [torch.uint8, torch.int16, torch.int32, torch.int64])
def test_any_nonzero_integer_is_visible(device, kind):
    mask = patchy((140, 131), device)
    high_bit = mask.to(kind) << (8 * kind.itemsize - 2)
    check(*make_qkv(device, torch.float16, queries=130, keys=140), mask=high_bit.mT[1:])


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("kind", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("hidden", ["inf", "min"])
def test_float_masks(device, kind, hidden, causal):
    """Rows whose visible entries are all the lowest float take the mean of those values."""
    q, k, v = make_qkv(device, torch.bfloat16, queries=400, heads=2)
    index = torch.arange(400, device=device)
    start = torch.tensor([0, 200], device=device)[:, None, None, None]
    visible = (index >= start) & (causal | (index <= index[:, None]))
    bias = torch.where(visible, 0, -torch.inf if hidden == "inf" else torch.finfo(kind).min)
    check(q, k, v, bias=bias.to(kind), causal=causal)


@pytest.mark.parametrize("form", ["raw", "prepared", "inf", "min", "segments"])
def test_hidden_tiles_are_never_read(gpu, form):
    """Their values are NaN, which any product would pass on."""
    q, k, v = make_qkv(gpu, torch.float16, queries=200, keys=1024, size=64)
    visible = torch.arange(1024, device=gpu) // 256 % 2 == 1
    expected = fused_mha.attention(q, k[:, visible], v[:, visible])
    v[:, ~visible] = torch.nan
    options = {
        "raw": {"mask": visible.repeat(200, 1)},
        "prepared": {"mask": prepare_mask(visible)},
        "inf": {"bias": torch.where(visible, 0, -torch.inf)},
        "min": {"bias": torch.where(visible, 0, torch.finfo().min).repeat(200, 1)},
        "segments": {"segment_ids": (torch.ones(200, device=gpu).int(), visible.int())},
    }[form]
    torch.testing.assert_close(fused_mha.attention(q, k, v, **options), expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize("size", [64, 128])
def test_many_uneven_rows(gpu, size):
    q, k, v = make_qkv(gpu, torch.float16, (6,), 1500, heads=8, kv_heads=2, size=size)
    ids = (torch.rand(6, 1500, device=gpu) < 1 / 300).cumsum(1) << 40
    check(q, k, v, causal=True, mask=ids[:, None, :, None] == ids[:, None, None])
    check(q, k, v, causal=True, segment_ids=ids)


def test_a_prepared_mask_moves_compiles_maps_and_is_stored(device):
    class Model(torch.nn.Module):
        def forward(self, q, mask):
            return fused_mha.attention(q, q, q, mask=mask)

    torch.compiler.reset()
    compiled = torch.compile(Model(), fullgraph=True, dynamic=True, backend="aot_eager")
    for length in (70, 150):
        q = make_qkv(device, torch.float32, queries=length)[0]
        mask = patchy((length, length), "cpu")
        prepared, expected = prepare_mask(mask).to(device), Model()(q, mask.to(device))
        assert torch.equal(compiled(q, prepared), expected)

    assert torch.equal(torch.vmap(lambda q: Model()(q, prepared))(q), expected)
    mask_file, program_file = io.BytesIO(), io.BytesIO()
    torch.save(prepared, mask_file)
    torch.export.save(torch.export.export(Model(), (q, prepared)), program_file)
    mask_file.seek(0), program_file.seek(0)
    assert torch.equal(torch.export.load(program_file).module()(q, torch.load(mask_file)), expected)
    heads_first = [q.transpose(1, 2)] * 3
    out = fused_mha.scaled_dot_product_attention(*heads_first, prepared)
    assert torch.equal(out.transpose(1, 2), expected)


@needs_gpu
def test_a_rule_for_128k_tokens_is_prepared_in_under_a_gigabyte():
    length = 2**17
    ids = torch.arange(length, device="cuda") // 5000

    def rule(b, h, i, j):
        return (i - j >= 0) & (i - j < 4096) & (ids[i] == ids[j])

    peak, prepared = peak_bytes(lambda: prepare_mask(rule, (1, 1, length, length), device="cuda"))
    assert peak < 10**9
    q, k, v = make_qkv("cuda", torch.float16, (1,), length, heads=1)
    expected = fused_mha.attention(q, k, v, window=(4095, 0), segment_ids=ids)
    torch.testing.assert_close(
        fused_mha.attention(q, k, v, mask=prepared), expected, atol=2e-3, rtol=0
    )


@pytest.mark.parametrize(
    ("error", "message", "arguments"),
    [
        (ValueError, "a rule needs shape", [lambda b, h, i, j: i < j]),
        (ValueError, r"\(B, H, Sq, Sk\)", [lambda b, h, i, j: i < j, (8, 8)]),
        (TypeError, "rule's result must be bool", [lambda b, h, i, j: i / 2, (1, 1, 8, 8)]),
        (TypeError, "bias=m", [torch.zeros(8, 8)]),
        (ValueError, r"broadcast to shape \[1, 1, 8, 9\]", [torch.ones(8, 8).bool(), (1, 1, 8, 9)]),
    ],
)
def test_bad_masks_are_named(error, message, arguments):
    with pytest.raises(error, match=message):
        prepare_mask(*arguments)


def test_a_mask_for_another_length_is_refused():
    with pytest.raises(ValueError, match=r"\[2, 4, 33, 33\], got \[1, 33, 34\]"):
        fused_mha.attention(
            *make_qkv("cpu", torch.float32), mask=prepare_mask(torch.ones(33, 34).bool())
        )
