"""Seeded random problems over every kernel, option and layout, held to the oracle."""

import os
import random

import pytest
import torch
from harness import check, deterministic, laid_out, make_qkv, poison_padding

# For each family. With the six that an H100 can stand in for, that is over 5,000.
PROBLEMS = int(os.environ.get("FUSED_MHA_PROBLEMS", "840"))
EACH = 10

HEAD_SIZES = [(size, size) for size in (32, 48, 64, 64, 96, 128, 128, 192, 256, 512)] + [(192, 128)]
TILE_EDGES = [1, 16, 17, 32, 33, 47, 48, 64, 65, 80, 96, 127, 128, 129, 192, 193, 256, 385]
SIDES = [None, 0, 1, 63, 64, 130, 500]


def check_random_problem(device, seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)

    def pick(*values):
        return draw.choice(values)

    def length():
        long = draw.randint(*pick((1, 700), (1, 700), (1500, 2700)))
        return pick(draw.choice(TILE_EDGES), draw.randint(1, 130), long)

    def scattered(tensor):
        order = draw.sample(range(tensor.dim()), tensor.dim())
        in_rows = sorted(order, key=lambda dimension: dimension == tensor.dim() - 1)
        unusual = pick(None, in_rows, in_rows, order), pick(0, 0, 8, 1), pick(0, 0, 8, 3)
        return laid_out(tensor, *unusual) if pick(False, True) else tensor

    queries = length()
    keys = pick(queries, length(), length())
    batch, heads = pick((2,), (), (5,), (2, 2)), pick((2, 2), (1, 1), (6, 2), (5, 1))
    if queries * keys > 2**19:  # Spares the oracle's memory.
        batch = pick((), (2,))
    elif max(queries, keys) < 130 and device == "cuda":
        batch = pick(batch, (90,))
    shortfall = pick(0, 0, 8, 24, 27)
    sizes = [size - pick(shortfall, shortfall, 0) for size in draw.choice(HEAD_SIZES)]
    dtype = pick(torch.float16, torch.bfloat16, torch.float32)
    q, k, v = map(scattered, make_qkv(device, dtype, batch, queries, keys, *heads, *sizes))
    options = {"causal": pick(False, False, True, "top_left"), "scale": pick(None, None, 0.4, -0.1)}
    if pick(False, False, True):
        options["window"] = (draw.choice(SIDES), draw.choice(SIDES))
    for name, size, tensors in (("q_lengths", queries, [q]), ("kv_lengths", keys, [k, v])):
        if pick(False, False, True):
            lengths = torch.randint(size + 1, batch, dtype=pick(torch.int32, torch.int64))
            lengths.view(-1)[0] = pick(int(lengths.view(-1)[0]), 0, size)
            options[name] = lengths.to(pick(device, "cpu"))
            for tensor in tensors:
                poison_padding(tensor, lengths)

    def over_scores():
        shape = [pick(size, size, 1) for size in (*batch, heads[0], queries)]
        return torch.randn(*shape, keys, device=device)

    def ids(size):
        return (torch.rand(*batch, size, device=device) < 1 / 200).cumsum(-1)

    extras = {
        "mask": lambda: (
            (over_scores() < 1)
            & (ids(queries)[..., None, :, None] >= ids(keys)[..., None, None, :])
        ),
        "bias": lambda: scattered(over_scores().to(pick(dtype, torch.float32))),
        "segment_ids": lambda: (ids(queries), ids(keys)),
        "softcap": lambda: pick(2.0, 50.0),
        "alibi_slopes": lambda: torch.rand(*batch, heads[0], device=device) / 64,
        "sinks": lambda: torch.randn(heads[0], device=device),
    }
    names = pick([], ["bias"], *(draw.sample(list(extras), count) for count in (1, 3, 5)))
    options.update({name: extras[name]() for name in names})
    grad_out = scattered(torch.randn(*q.shape[:-1], sizes[1], device=device).to(dtype))
    print(f"seed {seed}:", dtype, batch, queries, keys, heads, sizes, options["scale"], *options)
    with deterministic(pick(False, True)):
        check(q, k, v, grad_out=grad_out, lse_gradient=pick(False, True), **options)


@pytest.mark.parametrize("first", range(0, PROBLEMS, EACH))
def test_kernels(gpu, first, request):
    failures = []
    for index in range(first, first + EACH):
        seed = index + 10**6 * (request.node.callspec.params["gpu"] or 0)
        try:
            check_random_problem(gpu, seed)
        except AssertionError as error:
            failures.append(f"seed {seed}: {error}")
    assert not failures, "\n".join(failures)


@pytest.mark.parametrize("seed", range(6))
def test_pytorch_path(seed):
    check_random_problem("cpu", seed)
