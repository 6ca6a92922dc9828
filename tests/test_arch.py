"""`use_arch`, and builds that lack kernels for a GPU."""

import os
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from harness import kernel_family, make_qkv

import fused_mha
from fused_mha import use_arch
from fused_mha._backends import cuda, plan
from fused_mha._ops import attend
from fused_mha.arch import chosen_arch


def test_the_choice_nests_and_stays_in_its_thread():
    before = chosen_arch()
    with use_arch(80):
        with use_arch(70):
            assert chosen_arch() == 70
        assert chosen_arch() == 80
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(chosen_arch).result() == before
    assert chosen_arch() == before


@pytest.mark.parametrize(("error", "sm"), [(ValueError, 8), (ValueError, 100), (TypeError, "sm80")])
def test_bad_choices(error, sm):
    with pytest.raises(error, match="sm must be"), use_arch(sm):
        pass


@pytest.mark.parametrize(("value", "output"), [("75", "75"), ("7.5", "FUSED_MHA_ARCH must be")])
def test_the_environment_chooses_for_a_process(value, output):
    command = [sys.executable, "-c", "import fused_mha.arch as a; print(a.chosen_arch())"]
    environment = {**os.environ, "FUSED_MHA_ARCH": value}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert output in result.stdout + result.stderr


def test_compiled_code_follows_the_choice():
    seen = []

    def record(graph, _):
        seen.extend(node.kwargs["arch"] for node in graph.graph.nodes if "arch" in node.kwargs)
        return graph

    torch.compiler.reset()
    compiled = torch.compile(fused_mha.attention, fullgraph=True, backend=record)
    for arch in (75, 50, 75):
        with use_arch(arch):
            compiled(*make_qkv("cpu", torch.float16))
    assert seen == [75, 50]


def test_backward_follows_forward(gpu, monkeypatch):
    q, k, v = (t.requires_grad_() for t in make_qkv(gpu, torch.float16, queries=300))
    attend._memory_of.cache_clear()
    expected, out = kernel_family(), fused_mha.attention(q, k, v)
    kernels = set()

    def recording(call, q, gpu, backward, observe, run=cuda._run):
        launches = plan.make_plan(call.params, gpu, backward).launches
        kernels.update(launch.kernel.partition("_")[0] for launch in launches)
        return run(call, q, gpu, backward, observe)

    monkeypatch.setattr(cuda, "_run", recording)
    with use_arch(61):
        out.sum().backward()
    assert kernels == {expected}


@pytest.fixture
def t4_without_kernels(monkeypatch):
    properties = SimpleNamespace(major=7, minor=5, multi_processor_count=40)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    monkeypatch.setattr(cuda, "_C", None)
    return 99  # A device number that no cache has seen.


def test_a_gpu_without_code_warns_once_with_the_remedy(t4_without_kernels):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for dtype in (torch.float16, torch.float16, torch.float32):
            assert cuda._missing_code(t4_without_kernels, 0, dtype)
    (warning,) = caught
    assert "TORCH_CUDA_ARCH_LIST=7.5 pip install" in str(warning.message)


def test_a_choice_that_cannot_run_raises(t4_without_kernels):
    with pytest.raises(RuntimeError, match=r"FUSED_MHA_PRESET=all TORCH_CUDA_ARCH_LIST=7\.5 pip"):
        cuda._missing_code(t4_without_kernels, 70, torch.float16)
    with pytest.raises(ValueError, match="got SM 75"):
        cuda._missing_code(t4_without_kernels, 80, torch.float16)
