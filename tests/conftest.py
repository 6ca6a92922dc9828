import pytest
import torch
from harness import needs_gpu
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _returns_gpu_memory():
    """Lets parallel workers share a GPU."""
    yield
    torch.cuda.empty_cache()


@pytest.fixture(params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(params=["float16", "bfloat16", "float32"])
def dtype(request):
    return getattr(torch, request.param)


@pytest.fixture(params=["float16", "bfloat16"])
def half(request):
    return getattr(torch, request.param)


@pytest.fixture
def small_chunks(monkeypatch):
    """Makes the PyTorch path cut even small problems into many chunks."""
    for name, value in (
        ("_CPU_CHUNK_SCORES", 1),
        ("_DEVICE_CHUNK_SCORES", 1),
        ("_MIN_CHUNK_ROWS", 5),
    ):
        monkeypatch.setattr(f"fused_mha._backends.scores.{name}", value)
