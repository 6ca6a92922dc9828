"""A race in a pipeline shows as a result that changes, in a long run or beside other work."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import reduce

import pytest
import torch
from harness import deterministic, evaluate, make_qkv, ours

import fused_mha
from fused_mha.arch import chosen_arch

pytestmark = pytest.mark.usefixtures("gpu")

# The arguments of `make_qkv` after the device, and what else the call takes.
KINDS = {
    "tiles": ((torch.float16, (9,), 520, 520, 4, 2, 64), ["causal"]),
    "wide tiles": ((torch.bfloat16, (5,), 700, 900, 6, 6, 128), ["kv_lengths"]),
    "small tiles": ((torch.float16, (40,), 130, 130, 4, 4, 64), []),
    "bias": ((torch.float16, (9,), 384, 384, 4, 4, 64), ["bias"]),
    "mask": ((torch.float16, (5,), 500, 500, 4, 2, 256), ["mask", "softcap"]),
    "float32": ((torch.float32, (9,), 400, 400, 4, 2, 64), []),
    # The last half tile of its bias lies past the keys, so TMA fills that stage at once.
    "float32 bias": ((torch.float32, (62,), 315, 350, 12, 12, 64), ["bias"]),
    "large heads": ((torch.float16, (2,), 200, 200, 2, 2, 512), []),
    "few keys": ((torch.float16, (300,), 49, 49, 4, 4, 32), ["bias"]),
    "cross": ((torch.float16, (4,), 2000, 77, 4, 4, 64), []),
    "decoding": ((torch.float16, (7,), 1, 3000, 8, 2, 128), ["kv_lengths"]),
    "graph": ((torch.float16, (1,), 2000, 2000, 2, 2, 64), ["edges"]),
}


def step_of(kind):
    sizes, names = KINDS[kind]
    q, k, v = make_qkv("cuda", *sizes)
    (items,), queries, keys, heads = sizes[1:5]
    draws = torch.rand(queries, keys, device="cuda")
    makers = {
        "causal": lambda: {"causal": True},
        "softcap": lambda: {"softcap": 5.0},
        "kv_lengths": lambda: {"kv_lengths": torch.randint(keys + 1, (items,), device="cuda")},
        "bias": lambda: {"bias": torch.randn(heads, queries, keys, device="cuda").to(q.dtype)},
        "mask": lambda: {"mask": (draws < 0.9).tril()},
        "edges": lambda: {"mask": fused_mha.prepare_mask((draws < 0.002).to_sparse_csr())},
    }
    arguments, grad_out = {"q": q, "k": k, "v": v}, torch.randn_like(q)
    for name in names:
        arguments.update(makers[name]())
    return lambda: evaluate(ours, arguments, grad_out, None)


def count_changes(step, expected, repeats):
    def changes(results):
        return reduce(torch.logical_or, ((results[n] != t).any() for n, t in expected.items()))

    return int(sum(changes(step()) for _ in range(repeats)))


@pytest.mark.parametrize("kind", KINDS)
def test_a_thousand_repeats_are_bitwise_equal(kind):
    step = step_of(kind)
    with deterministic():
        assert count_changes(step, step(), 1000) == 0


@pytest.mark.parametrize("kind", ["tiles", "wide tiles", "bias"])
def test_only_the_added_gradient_may_change_in_one_pass(kind):
    step = step_of(kind)
    expected = step()
    torch.testing.assert_close(step()["grad_q"], expected.pop("grad_q"), atol=1e-3, rtol=1e-2)
    assert count_changes(step, expected, 1000) == 0


def test_two_threads_on_two_streams_do_not_meet():
    steps, arch = [step_of(kind) for kind in KINDS], chosen_arch()

    def run(order):
        with (
            fused_mha.use_arch(arch) if arch else nullcontext(),
            torch.cuda.stream(torch.cuda.Stream()),
        ):
            return sum(count_changes(steps[i], expected[i], 10) for i in order)

    with deterministic(), ThreadPoolExecutor(2) as pool:
        expected, order = [step() for step in steps], list(range(len(steps)))
        torch.cuda.synchronize()
        assert list(pool.map(run, [order * 2, order + order[::-1]])) == [0, 0]
