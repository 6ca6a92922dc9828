"""Plans, on meta tensors: they need a build with kernels, but no GPU."""

import importlib.util

import pytest
import torch
from harness import deterministic, make_qkv

from fused_mha import explain

needs_kernels = pytest.mark.skipif(
    not importlib.util.find_spec("fused_mha._C"), reason="needs a build with kernels"
)


def meta_qkv(dtype=torch.bfloat16, **sizes):
    return make_qkv("meta", dtype, **{"queries": 8192, "heads": 32, "size": 128, **sizes})


@needs_kernels
def test_names_kernels_tiles_and_workspace():
    explanation = explain(*meta_qkv(), causal=True, arch=90)
    assert (explanation.backend, explanation.copies) == ("sm90", ())
    assert explanation.forward_workspace < 2**20
    for launch in explanation.forward + explanation.backward:
        assert f"{launch.kernel}: 132 blocks, tiles of {launch.query_tile} queries" in str(
            explanation
        )
        assert launch.shared_bytes <= 227 * 1024


@needs_kernels
@pytest.mark.parametrize("repeatable", [False, True])
def test_backward_workspace_is_linear_in_length(repeatable):
    with deterministic(repeatable):
        short, long = (explain(*meta_qkv(queries=n), arch=90) for n in (2**14, 2**17))
    assert long.backward_workspace <= 8 * short.backward_workspace


@needs_kernels
def test_short_sequences_do_without_float32_sums():
    q, k, v = meta_qkv(batch=(64,), queries=256)
    assert explain(q, k, v, arch=90).backward_workspace < q.nbytes / 10


@needs_kernels
def test_deterministic_backward_adds_nothing_out_of_order():
    with deterministic():
        kernels = [launch.kernel for launch in explain(*meta_qkv(), arch=90).backward]
    assert kernels == ["sm90_dq_128", "sm90_dkdv_128"]


@needs_kernels
@pytest.mark.parametrize(
    ("reason", "sizes", "options"),
    [
        ("float64", {"dtype": torch.float64}, {}),
        ("head sizes up to 512", {"value_size": 520}, {}),
        ("keys is 0", {"keys": 0}, {}),
        ("SM 37", {}, {"arch": 37}),
    ],
)
def test_says_why_the_pytorch_path_runs(reason, sizes, options):
    explanation = explain(*meta_qkv(**sizes), **{"arch": 90, **options})
    assert explanation.backend == "pytorch"
    assert reason in explanation.reason


@needs_kernels
@pytest.mark.parametrize("arch", [50, 70, 75, 80, 89, 90])
@pytest.mark.parametrize("size", [8, 64, 100, 256, 512])
def test_every_option_runs_on_kernels(arch, size, half):
    if (arch, size) == (50, 512):
        assert "backward takes the PyTorch path" in explain(*meta_qkv(size=size), arch=arch).reason
        return
    ids = torch.empty(2, 8192, dtype=torch.int32, device="meta")
    bias, heads = (torch.empty(n, device="meta", requires_grad=True) for n in (8192, 32))
    options = {
        "bias": bias,
        "alibi_slopes": heads,
        "sinks": heads,
        "mask": ids[0],
        "segment_ids": ids,
    }
    plan = explain(*meta_qkv(half, size=size), softcap=30, dropout_p=0.1, arch=arch, **options)
    assert plan.backend != "pytorch"
    assert "dbias" in plan.backward[-1].kernel
    assert explain(*meta_qkv(half, size=size), bias=heads[:, None, None], arch=arch).backward


@needs_kernels
def test_shows_only_the_copies_that_the_hardware_needs():
    def copies(*tensors):
        return explain(*tensors, arch=90).copies

    q, k, v = meta_qkv()
    packed = torch.empty(8192, 2, 32, 3, 128, dtype=q.dtype, device="meta").transpose(0, 1)
    assert copies(*packed.unbind(3)) == ()
    assert copies(q, k[:1].expand_as(k), v[:, :, :1].expand_as(v)) == ()
    assert copies(*(t.transpose(0, 1) for t in meta_qkv(batch=(3, 5)))) == ()
    assert copies(q[..., 1:65], k[..., :64], v) == ("q",)
    assert copies(*meta_qkv(size=100, value_size=104)) == ("q", "k")
    bias = torch.empty(8192, 8192, 32, device="meta").permute(2, 0, 1)
    assert explain(q, k, v, bias=bias, arch=90).copies == ("bias",)
    assert copies(*meta_qkv(value_size=100)) == ("v", "out in backward")


@needs_kernels
@pytest.mark.parametrize(
    ("arch", "kilobytes", "backend"),
    [
        (50, 48, "sm50"),
        (61, 48, "sm50"),
        (70, 96, "sm70"),
        (75, 64, "sm75"),
        (80, 163, "sm80"),
        (89, 99, "sm80"),
        (90, 227, "sm90"),
        (120, 99, "sm80"),
    ],
)
def test_any_build_plans_for_any_gpu(arch, kilobytes, backend):
    dtypes = (torch.float16, torch.bfloat16, torch.float32)
    explanations = [explain(*meta_qkv(dtype), arch=arch) for dtype in dtypes]
    assert {e.backend for e in explanations} == {backend}
    launches = [launch for e in explanations for launch in e.forward + e.backward]
    assert max(launch.shared_bytes for launch in launches) <= kilobytes * 1024


@needs_kernels
def test_float32_decoding_walks_tiles_only_if_backward_may_follow():
    q, k, v = (t.requires_grad_() for t in meta_qkv(torch.float32, queries=1, keys=4096))
    assert explain(q, k, v, arch=90).forward[0].kernel == "sm90_out_128_split"
    with torch.no_grad():
        assert "decode" in explain(q, k, v, arch=90).forward[0].kernel
