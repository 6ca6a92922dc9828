"""Streams, graphs, memory, device assertions and very large tensors."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from harness import check, deterministic, evaluate, make_qkv, needs_gpu, ours, peak_bytes

import fused_mha

pytestmark = needs_gpu

MB = 2**20


def captured(step):
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        results = step()
    return graph, results


@pytest.mark.usefixtures("gpu")
def test_a_graph_follows_its_inputs(dtype):
    q, k, v = make_qkv("cuda", dtype, (40,), queries=300)
    lengths, grad_out = torch.full((40,), 300, device="cuda"), torch.randn_like(q)

    def step():
        arguments = {"q": q, "k": k, "v": v, "causal": True, "kv_lengths": lengths}
        return evaluate(ours, arguments, grad_out, None)

    with deterministic():
        graph, results = captured(step)
        for _ in range(2):
            q.normal_()
            lengths.random_(301)
            graph.replay()
            torch.testing.assert_close(results, step(), atol=0, rtol=0)


def test_each_replay_has_its_own_dropout():
    q, k, _ = make_qkv("cuda", torch.float32, queries=32)
    v = torch.eye(32, device="cuda")[:, None].expand(2, 32, 4, 32)
    arguments, grad_out = {"q": q, "k": k, "v": v, "dropout_p": 0.5}, torch.ones_like(v)
    graph, results = captured(lambda: evaluate(ours, arguments, grad_out, None))
    outputs = []
    for _ in range(2):
        graph.replay()
        outputs.append(results["out"].clone())
        torch.testing.assert_close(results["grad_v"][..., 0], results["out"].sum(1).mT)
    assert not torch.equal(*outputs)


def test_runs_on_the_current_stream_of_each_thread(half):
    q, k, v = make_qkv("cuda", half, (8,), queries=1000)
    expected = fused_mha.attention(q, k, v, causal=True)
    torch.cuda.synchronize()

    def on_a_side_stream(_):
        with torch.cuda.stream(torch.cuda.Stream()):
            late = torch.zeros_like(q)
            torch.cuda._sleep(10**7)
            return fused_mha.attention(late.copy_(q), k, v, causal=True).cpu()

    with ThreadPoolExecutor(2) as pool:
        assert all(torch.equal(out, expected.cpu()) for out in pool.map(on_a_side_stream, range(4)))


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("where", ["cpu", "cuda"])
def test_never_waits_for_the_gpu(dtype, where):
    q, k, v = make_qkv("cuda", dtype)
    arguments = {"q": q, "k": k, "v": v, "kv_lengths": torch.tensor([5, 33], device=where)}
    bias = torch.randn(33, 33, device="cuda")
    arguments.update(bias=bias, mask=bias < 1, segment_ids=bias[0].int(), dropout_p=0.1)
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = evaluate(ours, arguments, q, None)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert results["grad_q"].isfinite().all()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_runs_on_the_device_of_the_inputs(half):
    assert check(*make_qkv("cuda:1", half))["out"].device == torch.device("cuda:1")
    assert torch.cuda.current_device() == 0


@pytest.mark.parametrize("dtype", ["float16", "float64"])
@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("kv_lengths", "attention(q, q, q, kv_lengths=i[1:])"),
        ("cu_seqlens_q", "varlen_attention(*[q[0]] * 3, i, i)"),
        ("page_table", "paged_attention(q, q, q, i[None, 1:], i[1:] - 1)"),
        ("kv_lengths", "paged_attention(q, q, q, i[None, :1], i[1:])"),
        ("col_indices", "attention(q, q, q, mask=csr([0] * 8 + [2], [0, 9], [1, 1], (8, 8)))"),
        ("col_indices", "attention(q, q, q, mask=csr([0] * 8 + [99], [8] * 99, [1] * 99, (8, 8)))"),
        (
            "crow_indices",
            "attention(q, q, q, mask=csr([0] * 7 + [200, 99], [0] * 99, [1] * 99, (8, 8)))",
        ),
    ],
)
def test_a_bad_index_fails_a_device_assertion(dtype, name, call):
    program = (
        f"import torch, fused_mha; q = torch.ones(1, 8, 1, 64, dtype=torch.{dtype}).cuda();"
        "csr = lambda *parts: torch.sparse_csr_tensor(*parts, device='cuda');"
        f"i = torch.tensor([0, 9]).cuda(); fused_mha.{call}.cpu()"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode != 0
    assert any("Assertion" in line and name in line for line in result.stderr.splitlines())


@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.usefixtures("gpu")
def test_forward_allocates_only_its_results(size):
    q, k, v = (t.requires_grad_() for t in make_qkv("cuda", torch.float16, (4,), 4096, size=size))
    peak, (out, lse) = peak_bytes(lambda: ours(q=q, k=k, v=v, causal=True))
    assert peak - out.nbytes - lse.nbytes < 1024


@pytest.mark.parametrize(
    ("dtype", "length", "repeatable"),
    [
        (torch.float16, 2**17, False),
        (torch.float16, 2**17, True),
        (torch.float64, 2**15, False),
    ],
    ids=str,
)
def test_long_causal_training_takes_linear_memory(dtype, length, repeatable):
    peaks = []
    for tokens in (length // 2, length):
        q, k, v = make_qkv("cuda", dtype, (1,), tokens, heads=4, size=128)
        arguments, grad_out = {"q": q, "k": k, "v": v, "causal": True}, torch.zeros_like(q)
        grad_out[:, -64:].normal_()
        with deterministic(repeatable):
            peak, got = peak_bytes(lambda a=arguments, g=grad_out: evaluate(ours, a, g, None))
        peaks.append(peak)
    assert peaks[1] <= 2 * peaks[0] + MB

    expected = check(q[:, -64:], k, v, grad_out=grad_out[:, -64:], lse_gradient=False, causal=True)
    for name in ("out", "grad_q", "grad_k", "grad_v"):
        rows, scale = got[name][:, -expected[name].shape[1] :], expected[name].abs().max().item()
        torch.testing.assert_close(rows, expected[name], rtol=0, atol=scale / 64)


@pytest.mark.parametrize("spare", [0, 100, 300], ids="{} MB".format)
def test_a_call_works_after_running_out_of_memory(spare):
    q, k, v = make_qkv("cuda", torch.float32, (16,), 2048, heads=8, size=64)

    def step():
        return evaluate(ours, {"q": q, "k": k, "v": v, "causal": True}, q, None)

    expected = step()
    torch.cuda.empty_cache()
    limit = torch.cuda.memory_reserved() + spare * MB
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
    try:
        with pytest.raises(torch.OutOfMemoryError):
            step()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    torch.testing.assert_close(step(), expected)


def require_memory(gigabytes):
    if torch.cuda.mem_get_info()[0] < gigabytes * 2**30:
        pytest.skip(f"needs {gigabytes} GB of free GPU memory")


@pytest.mark.usefixtures("gpu")
def test_tensors_past_two_billion_elements():
    require_memory(45)
    x = torch.randn(2**13 + 1, 256, 8, 128, dtype=torch.float16, device="cuda")
    with deterministic():
        got = evaluate(ours, {"q": x, "k": x, "v": x, "scale": 0.01}, x, None)
        last = x[-20:]
        expected = check(last, last, last, grad_out=last, lse_gradient=False, scale=0.01)
    torch.testing.assert_close({name: t[-20:] for name, t in got.items()}, expected)


def test_a_mask_past_four_billion_elements():
    require_memory(20)
    q, k, v = make_qkv("cuda", torch.float16, (), 70000, heads=1)
    mask = torch.zeros(70000, 70000, dtype=torch.bool, device="cuda")
    choice = torch.randperm(70000, device="cuda")
    mask[torch.arange(70000), choice] = True
    assert torch.equal(fused_mha.attention(q, k, v, mask=mask), v[choice])
    bias = torch.zeros_like(mask, dtype=q.dtype).masked_fill_(mask.logical_not_(), -torch.inf)
    assert torch.equal(fused_mha.attention(q, k, v, bias=bias), v[choice])
