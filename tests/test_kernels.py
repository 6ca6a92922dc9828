"""The kernels at the edges of their tiles, and under every kind of plan."""

import pytest
import torch
from harness import check, deterministic, evaluate, make_qkv, ours, poison_padding
from hypothesis import given, settings
from hypothesis import strategies as st

import fused_mha

pytestmark = pytest.mark.usefixtures("gpu")

HEAD_SIZES = [(48, 48), (64, 64), (96, 96), (128, 128), (192, 128), (256, 256)]
each_head_size = pytest.mark.parametrize("sizes", HEAD_SIZES, ids=str)
each_route = pytest.mark.parametrize("repeatable", [False, True])

LENGTHS = st.one_of(
    st.sampled_from([1, 47, 48, 64, 65, 80, 96, 127, 128, 129, 192, 193, 256, 385]),
    st.integers(1, 700),
    st.integers(1500, 2700),
)
SIDES = st.sampled_from([None, 0, 1, 63, 64, 130, 500])


@each_head_size
@each_route
@pytest.mark.parametrize("has_extras", [False, True])
@settings(max_examples=20)
@given(st.data())
def test_random_problems(sizes, repeatable, has_extras, data):
    def pick(*values):
        return data.draw(st.sampled_from(values))

    torch.manual_seed(data.draw(st.integers(0, 1000)))
    queries, keys = data.draw(LENGTHS), data.draw(LENGTHS)
    batch, heads = pick((2,), (1,), (5,)), pick((2, 2), (1, 1), (6, 2), (5, 1))
    if queries * keys > 2**21:  # Spares the oracle's memory.
        batch = (min(batch[0], 2),)
    sizes = [size - pick(0, 0, 8, 35) for size in sizes]
    dtype = pick(torch.float16, torch.bfloat16, torch.float16, torch.float32)
    q, k, v = make_qkv("cuda", dtype, batch, queries, keys, *heads, *sizes)
    options = {"causal": pick(False, True, "top_left"), "scale": pick(None, None, 0.4, -0.1)}
    if pick(False, True):
        options["window"] = (data.draw(SIDES), data.draw(SIDES))
    for name, size, tensors in (("q_lengths", queries, [q]), ("kv_lengths", keys, [k, v])):
        if pick(False, True):
            lengths = torch.randint(size + 1, batch, dtype=pick(torch.int32, torch.int64))
            lengths[0] = pick(int(lengths[0]), 0, size)
            options[name] = lengths.to(pick("cuda", "cpu"))
            for tensor in tensors:
                poison_padding(tensor, lengths)

    def over_scores():
        shape = [pick(size, size, 1) for size in (*batch, heads[0], queries)]
        return torch.randn(*shape, keys, device="cuda")

    def ids(size):
        return (torch.rand(*batch, size, device="cuda") < 1 / 200).cumsum(-1)

    extras = {
        "mask": lambda: (
            (over_scores() < 1) & (ids(queries)[:, None, :, None] >= ids(keys)[:, None, None])
        ),
        "bias": lambda: over_scores().to(pick(dtype, torch.float32)),
        "segment_ids": lambda: (ids(queries), ids(keys)),
        "softcap": lambda: pick(2.0, 50.0),
        "alibi_slopes": lambda: torch.rand(*batch, heads[0], device="cuda") / 64,
        "sinks": lambda: torch.randn(heads[0], device="cuda"),
    }
    if has_extras:
        options.update({name: make() for name, make in extras.items() if pick(False, True)})
    with deterministic(repeatable):
        check(q, k, v, lse_gradient=pick(False, True), **options)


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
