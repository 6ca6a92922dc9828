"""The time of one step: on a GPU, of a captured graph that starts from a cold L2 cache."""

import statistics
import time
from collections.abc import Callable

import torch

_REPLAYS = 15
_WARM_UPS = 2
_FLUSH_BYTES = 256 * 2**20
# Without a rest, the power limit charges each entrant for the one before.
_REST_SECONDS = 0.15


def median_microseconds(
    step: Callable[[], object], device: torch.device, captures: bool = True
) -> float:
    samples = _gpu_samples(step, captures) if device.type == "cuda" else _host_samples(step)
    return statistics.median(samples)


def _host_samples(step: Callable[[], object]) -> list[float]:
    samples = []
    for _ in range(_WARM_UPS + _REPLAYS):
        start = time.perf_counter()
        step()
        samples.append((time.perf_counter() - start) * 1e6)
    return samples[_WARM_UPS:]


def _gpu_samples(step: Callable[[], object], captures: bool) -> list[float]:
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(_WARM_UPS):
            step()
    if captures:
        with torch.cuda.graph(graph, stream=stream):
            step()

    flush = torch.zeros(_FLUSH_BYTES // 4, device="cuda")
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(_REPLAYS)]
    torch.cuda.synchronize()
    time.sleep(_REST_SECONDS)
    for start, end in events:
        flush.sum()
        if not captures:  # Or the flush would hide the host's time.
            torch.cuda.synchronize()
        start.record()
        (graph.replay if captures else step)()
        end.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(end) * 1e3 for start, end in events]
