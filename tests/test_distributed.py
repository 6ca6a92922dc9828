"""Sharded attention on 2 and 4 gloo processes, against one process.

Each rank makes the same whole problem, and compares its own part. On a GPU the ranks share it, and
their transfers go through the CPU.
"""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from datetime import timedelta
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from harness import make_qkv, needs_gpu
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.experimental import context_parallel
from torch.utils.checkpoint import checkpoint

import fused_mha
from fused_mha._backends import ring
from fused_mha.distributed import ring_attention, ulysses_attention

METHODS = {
    "ring": ring_attention,
    "zigzag": partial(ring_attention, layout="zigzag"),
    "ulysses": ulysses_attention,
}
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]


def join(path, rank, size):
    torch.set_num_threads(1)
    timeout = timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{path}", timeout, world_size=size, rank=rank)


def seeded(function, *arguments):
    torch.manual_seed(0)
    try:
        function(*arguments)
    except Exception as error:  # The compiler's errors cannot be unpickled, and would end the pool.
        raise AssertionError(str(error)) from error


@pytest.fixture(scope="module", params=[2, 4])
def on_each_rank(request, tmp_path_factory):
    size, path = request.param, tmp_path_factory.mktemp("group") / "store"
    with ExitStack() as stack, mock.patch.dict("os.environ", GLOO_SOCKET_IFNAME="lo"):
        context = multiprocessing.get_context("spawn")
        ranks = [
            stack.enter_context(ProcessPoolExecutor(1, context, join, (path, rank, size)))
            for rank in range(size)
        ]

        def run(*call):
            for outcome in [rank.submit(seeded, *call) for rank in ranks]:
                outcome.result()

        run.size = size
        yield run


def own(tensor, method, dim=-3):
    rank, size = dist.get_rank(), dist.get_world_size()
    if method != "zigzag":
        return tensor.chunk(size, dim)[rank]
    parts = tensor.chunk(2 * size, dim)
    return torch.cat([parts[rank], parts[-1 - rank]], dim)


def summed(tensor):
    dist.all_reduce(tensor := tensor.contiguous())
    return tensor


def assert_same(got, expected, tolerance=1e-5):
    for ours, whole in zip(got, expected, strict=True):
        size = whole.nan_to_num(0, 0, 0).abs().max().item()
        torch.testing.assert_close(ours, whole, rtol=0, atol=tolerance * max(size, 1))


def through_the_cpu():
    pass_on = ring._pass_on

    def staged(group, tensors):
        wait = pass_on(group, [t.cpu() for t in tensors])
        return lambda: [new.to(old.device) for new, old in zip(wait(), tensors, strict=True)]

    return mock.patch.object(ring, "_pass_on", staged)


def option_sets(length, device):
    def randn(*shape):
        return torch.randn(shape, device=device, requires_grad=True)

    lengths = torch.tensor([length - 3, length // 5], device=device)
    huge = torch.zeros(length, length, device=device)
    huge[1::7] = -1e9
    return {
        "plain": {},
        "causal": {"causal": True},
        "window": {"window": (length // 3, 5), "alibi_slopes": torch.rand(4, device=device) / 9},
        "padded": {"causal": "top_left", "kv_lengths": lengths, "softcap": 2.0, "sinks": randn(4)},
        "masked": {
            "mask": torch.rand(2, 4, length, length, device=device) < 0.02,
            "segment_ids": torch.randint(2, (2, length), device=device),
        },
        "trained": {"bias": randn(4, length, length), "alibi_slopes": randn(2, 4).square() / 99},
        "huge bias": {"bias": huge},
        "dropout": {"causal": True, "dropout_p": 0.3},
    }


def compare(method, device, dtype, length, kind):
    options = option_sets(length, device)[kind]
    qkv = [
        t.requires_grad_() for t in make_qkv(device, dtype, (2,), length, kv_heads=2, value_size=8)
    ]
    trained = [t for t in options.values() if torch.is_tensor(t) and t.requires_grad]
    shards = [own(t.detach(), method).requires_grad_() for t in qkv]
    grad_out = torch.randn(2, length, 4, 8, device=device).to(dtype)
    grad_lse = torch.randn(2, 4, length, device=device)

    def step(function, tensors, upstream):
        torch.manual_seed(1)
        results = function(*tensors, return_lse=True, **options)
        return *results, *torch.autograd.grad(results, tensors + trained, upstream)

    out, lse, *gradients = step(fused_mha.attention, qkv, (grad_out, grad_lse))
    with through_the_cpu():
        got = step(METHODS[method], shards, (own(grad_out, method), own(grad_lse, method, -1)))
    expected = own(out, method), own(lse, method, -1), *(own(g, method) for g in gradients[:3])
    got = *got[:5], *map(summed, got[5:])
    assert_same(got, (*expected, *gradients[3:]), 1e-5 if dtype == torch.float32 else 3e-3)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("method", METHODS)
def test_shards_equal_the_whole(on_each_rank, method, device):
    kinds = [kind for kind in option_sets(8, "cpu") if (method, kind) != ("ulysses", "dropout")]
    sizes = (
        [(torch.float32, 128), (torch.float16, 1280)] if device == "cuda" else [(torch.float32, 56)]
    )
    for dtype, length in sizes:
        for kind in kinds:
            on_each_rank(compare, method, device, dtype, length, kind)


def transform(method, name):
    """A loss over all ranks, whose every derivative is that of one process."""
    x, tangent = torch.randn(2, 3, 2, 16, 4, 8, dtype=torch.float64)
    options = {"causal": True, "sinks": torch.randn(4, dtype=torch.float64)}

    class Model(torch.nn.Module):
        def __init__(self, attend):
            super().__init__()
            self.attend = attend

        def forward(self, x):
            return self.attend(x[0], x[1, ..., :2, :], x[2, ..., :2, :], **options)

    def gradient(function, x, **settings):
        return torch.autograd.grad(function(x).sin().sum(), x, **settings)[0]

    def result(model, x, tangent):
        x = x.clone().requires_grad_()
        if name == "compile":
            return gradient(torch.compile(model, fullgraph=True, backend="aot_eager"), x)
        if name == "export":
            return gradient(torch.export.export(model, (x,)).module(), x)
        if name == "checkpoint":
            return gradient(partial(checkpoint, model, use_reentrant=False), x)
        if name == "vmap":
            return gradient(torch.vmap(model, 1), x)
        if name == "tangent":
            return torch.func.jvp(model, (x,), (tangent,))[1]
        return torch.autograd.grad(gradient(model, x, create_graph=True), x, tangent)[0]

    got = result(Model(METHODS[method]), own(x, method), own(tangent, method))
    assert_same([got], [own(result(Model(fused_mha.attention), x, tangent), method)], 1e-10)


@pytest.mark.parametrize("name", ["compile", "export", "checkpoint", "vmap", "tangent", "second"])
@pytest.mark.parametrize("method", ["zigzag", "ulysses"])
def test_transforms(on_each_rank, method, name):
    if on_each_rank.size > 2 and name in ("compile", "export"):
        pytest.skip("two ranks show as much")
    on_each_rank(transform, method, name)


def in_a_subgroup():
    group, _ = dist.new_subgroups_by_enumeration([[0], list(range(1, dist.get_world_size()))])
    qkv = make_qkv("cpu", torch.float32, queries=6, keys=9, heads=3)
    expected = fused_mha.attention(*qkv).chunk(group.size(), 1)[group.rank()]
    for function in (ring_attention, ulysses_attention):
        got = function(*(t.chunk(group.size(), 1)[group.rank()] for t in qkv), group=group)
        assert_same([got], [expected])


def test_subgroups_and_cross_attention(on_each_rank):
    on_each_rank(in_a_subgroup)


def refusals():
    x = torch.randn(2, 6, 4, 8)
    uneven = x[:, : 2 + 2 * (dist.get_rank() == 1)]
    for call, error, message in (
        (lambda: ring_attention(*[uneven] * 3), ValueError, "one number of elements"),
        (lambda: ulysses_attention(*[uneven] * 3), ValueError, "one number of elements"),
        (lambda: ring_attention(x[:, :5], x, x, layout="zigzag"), ValueError, "even lengths"),
        (lambda: ring_attention(x[:, :5], x, x, causal=True), ValueError, "equally long"),
        (
            lambda: ring_attention(x, x, x, mask=x[0, :, 0, :6] > 0),
            ValueError,
            "mask must broadcast",
        ),
        (
            lambda: ring_attention(x, x, x, kv_lengths=torch.tensor([1, 99])),
            ValueError,
            "kv_lengths",
        ),
        (lambda: ring_attention(x, x, x, q_lengths=torch.tensor([1, 1])), TypeError, "q_lengths"),
        (lambda: ulysses_attention(*[x[:, :, :3]] * 3), ValueError, "must divide q's heads"),
    ):
        with pytest.raises(error, match=message):
            call()


def test_bad_shards_raise_on_every_rank(on_each_rank):
    on_each_rank(refusals)


def test_without_a_process_group():
    with pytest.raises(ValueError, match="init_process_group"):
        ring_attention(*make_qkv("cpu", torch.float32))


def on_dtensors(placements, kv_heads, mode):
    mesh = init_device_mesh("cpu", (2, dist.get_world_size() // 2))
    tensors = [*make_qkv("cpu", torch.float32, (4,), 9, kv_heads=kv_heads), torch.randn(4, 9, 9)]
    tensors = [t.requires_grad_() for t in (*tensors, torch.randn(4))]
    plain = {"kv_lengths": torch.tensor([9, 2, 5, 7]), "mask": torch.rand(4, 1, 9, 9) < 0.8}

    def attend(q, k, v, bias, sinks):
        return fused_mha.attention(q, k, v, bias=bias, sinks=sinks, return_lse=True, **plain)

    def step(function, tensors):
        with torch.inference_mode(mode == "inference"):
            out, lse = function(*tensors)
        if mode == "inference":
            return out, lse
        return out, lse, *torch.autograd.grad(out.square().sum() + lse.square().sum(), tensors)

    whole = [Replicate()] * 2
    layouts = [placements, *[placements if kv_heads > 1 else whole] * 2, whole, whole]
    sharded = [
        distribute_tensor(t.detach(), mesh, p).requires_grad_()
        for t, p in zip(tensors, layouts, strict=True)
    ]
    compiled = (
        torch.compile(attend, fullgraph=True, backend="aot_eager") if mode == "compiled" else attend
    )
    got = step(compiled, sharded)
    assert got[0].placements == placements or Shard(3) in placements
    assert_same([t.full_tensor() for t in got], step(attend, tensors))


@pytest.mark.parametrize(
    ("placements", "kv_heads", "mode"),
    [
        ((Shard(0), Shard(2)), 2, "eager"),
        ((Shard(2), Shard(2)), 4, "eager"),
        ((Shard(2), Replicate()), 1, "eager"),
        ((Shard(3), Shard(0)), 2, "eager"),
        ((Shard(2), Shard(0)), 2, "inference"),
        ((Shard(2), Shard(0)), 2, "compiled"),
    ],
    ids=str,
)
def test_dtensors_sharded_by_item_and_head(on_each_rank, placements, kv_heads, mode):
    on_each_rank(on_dtensors, placements, kv_heads, mode)


def dropout_of_head_shards():
    x, size = torch.ones(1, 32, 4, 1), dist.get_world_size()
    v = torch.eye(32)[None, :, None].expand(1, 32, 4, 32)
    mesh = init_device_mesh("cpu", (size,))
    sharded = [distribute_tensor(t.contiguous(), mesh, [Shard(2)]) for t in (x, x, v)]
    for out in (
        fused_mha.attention(*sharded, dropout_p=0.5).full_tensor(),
        ulysses_attention(*(own(t, "ulysses") for t in (x, x, v)), dropout_p=0.5),
    ):
        assert 0.35 < (out[:, :, 0] == out[:, :, 2]).float().mean() < 0.65


def test_shards_of_heads_drop_different_entries(on_each_rank):
    on_each_rank(dropout_of_head_shards)


def sharded_by_sequence():
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    x = torch.randn(2, 4, 16, 8)
    by_head, by_sequence = (distribute_tensor(x, mesh, [Shard(dim)]) for dim in (1, 2))
    expected = F.scaled_dot_product_attention(x, x, x)
    earlier = F.scaled_dot_product_attention
    with fused_mha.patch_sdpa():
        assert_same([earlier(*[by_head] * 3).full_tensor()], [expected])
        with pytest.raises(NotImplementedError, match="sharded by sequence"):
            earlier(*[by_sequence] * 3)
        with context_parallel(mesh, buffers=[x], buffer_seq_dims=[2]):
            for function in (
                F.scaled_dot_product_attention,
                earlier,
                fused_mha.scaled_dot_product_attention,
            ):
                with pytest.raises(NotImplementedError, match="ring_attention"):
                    function(x, x, x)


def test_sdpa_never_attends_to_a_shard_of_the_sequence(on_each_rank):
    on_each_rank(sharded_by_sequence)
