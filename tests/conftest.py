from contextlib import nullcontext

import pytest
import torch
from harness import needs_gpu, own_arch
from hypothesis import HealthCheck, settings

import fused_mha
from fused_mha._backends.plan import _C
from fused_mha.arch import chosen_arch

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def older_archs():
    """Those that this GPU can stand in for, with the kernels of this build."""
    if not torch.cuda.is_available() or _C is None or chosen_arch():
        return []
    archs = [arch for arch in (50, 70, 75, 80, 86) if arch < own_arch()]
    return [arch for arch in archs if not _C.missing_code(0, arch, _C.DType.float16)]


GPUS = [pytest.param(None, id="cuda", marks=needs_gpu)]
GPUS += [pytest.param(arch, id=f"cuda_sm{arch}") for arch in older_archs()]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _returns_gpu_memory():
    """Lets parallel workers share a GPU."""
    yield
    torch.cuda.empty_cache()


@pytest.fixture(params=GPUS)
def gpu(request):
    with fused_mha.use_arch(request.param) if request.param else nullcontext():
        yield "cuda"


@pytest.fixture(params=["cpu", *GPUS])
def device(request):
    is_older = isinstance(request.param, int)
    with fused_mha.use_arch(request.param) if is_older else nullcontext():
        yield "cpu" if request.param == "cpu" else "cuda"


@pytest.fixture(params=["float16", "bfloat16", "float32"])
def dtype(request):
    return getattr(torch, request.param)


@pytest.fixture(params=["float16", "bfloat16"])
def half(request):
    return getattr(torch, request.param)


@pytest.fixture(params=["tile map", "gather"])
def regime(request, monkeypatch):
    """Overrules the cost model for CSR masks."""
    entries = 0 if request.param == "tile map" else 10**9
    monkeypatch.setattr("fused_mha._csr._ENTRIES_PER_CELL", entries)
    return request.param


@pytest.fixture
def small_chunks(monkeypatch):
    """Makes the PyTorch path cut even small problems into many chunks."""
    for name, value in (
        ("_CPU_CHUNK_SCORES", 200),
        ("_DEVICE_CHUNK_SCORES", 200),
        ("_CPU_CHUNK_KEYS", 13),
        ("_MIN_CHUNK_ROWS", 7),
    ):
        monkeypatch.setattr(f"fused_mha._backends.chunks.{name}", value)
