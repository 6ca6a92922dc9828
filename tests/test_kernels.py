"""The kernels at the edges of their tiles, and under every kind of plan."""

import pytest
import torch
from harness import check, deterministic, evaluate, make_qkv, ours, poison_padding

import fused_mha

pytestmark = pytest.mark.usefixtures("gpu")

HEAD_SIZES = [(48, 48), (64, 64), (96, 96), (128, 128), (192, 128), (192, 192), (256, 256)]
each_head_size = pytest.mark.parametrize("sizes", HEAD_SIZES, ids=str)
each_route = pytest.mark.parametrize("repeatable", [False, True])


@each_head_size
@each_route
@pytest.mark.parametrize(
    "options", [{}, {"causal": True}, {"window": (100, 30)}], ids=["full", "causal", "window"]
)
@pytest.mark.parametrize(("items", "length"), [(70, 200), (9, 900), (1, 2500)])
def test_blocks_take_many_work_items(sizes, repeatable, options, items, length):
    q, k, v = make_qkv(
        "cuda", torch.float16, (items,), length, length, 8, 8 if items == 1 else 4, *sizes
    )
    with deterministic(repeatable):
        check(q, k, v, **options)


@each_route
@pytest.mark.parametrize("sizes", [(512, 512), (257, 64), (40, 300)], ids=str)
@pytest.mark.parametrize("has_extras", [False, True])
def test_large_heads(dtype, sizes, repeatable, has_extras):
    q, k, v = make_qkv("cuda", dtype, (2,), 300, 410, 4, 2, *sizes)
    options = {"causal": True, "kv_lengths": torch.tensor([410, 333], device="cuda")}
    if has_extras:
        options.update(bias=torch.randn(4, 300, 410, device="cuda"), softcap=9.0)
    with deterministic(repeatable):
        check(q, k, v, **options)


@each_head_size
def test_softcap_alone(half, sizes):
    q, k, v = make_qkv("cuda", half, (2,), 300, 700, 4, 2, *sizes)
    check(q * 4, k, v, softcap=10, causal=True, window=(200, 0))


@each_head_size
@each_route
def test_many_items_of_uneven_length(dtype, sizes, repeatable):
    q, k, v = make_qkv("cuda", dtype, (100,), 300, 500, 4, 2, *sizes)
    q_lengths, kv_lengths = (
        torch.randint(-50, n, (100,), device="cuda").relu() for n in (301, 501)
    )
    q, k, v = poison_padding(q, q_lengths), *(poison_padding(t, kv_lengths) for t in (k, v))
    with deterministic(repeatable):
        check(q, k, v, causal=True, q_lengths=q_lengths, kv_lengths=kv_lengths)


@each_head_size
@each_route
@pytest.mark.parametrize(("queries", "keys"), [(6000, 77), (77, 6000)])
def test_few_tiles_are_split_over_the_gpu(sizes, repeatable, queries, keys):
    q, k, v = make_qkv("cuda", torch.float16, (1,), queries, keys, 4, 1, *sizes)
    with deterministic(repeatable):
        if repeatable:
            assert max(launch.splits for launch in fused_mha.explain(q, k, v).backward) > 1
        check(q, k, v)


@each_head_size
@pytest.mark.parametrize("causal", [False, True])
def test_results_repeat_bitwise(sizes, causal):
    q, k, v = make_qkv("cuda", torch.float16, (2,), 2048, 2048, 4, 2, *sizes)
    arguments = {"q": q, "k": k, "v": v, "causal": causal}
    grad_out = torch.randn(2, 2048, 4, sizes[1], device="cuda")
    with deterministic():
        first, *others = (evaluate(ours, arguments, grad_out, None) for _ in range(10))
    for other in others:
        torch.testing.assert_close(other, first, atol=0, rtol=0)
    assert torch.equal(ours(**arguments)[0], first["out"])
