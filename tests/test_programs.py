"""The benchmark, the example and the code in the docs."""

import json
import random
import re
import subprocess
import sys
import wave
from itertools import islice
from pathlib import Path

import pytest
import torch

from fused_mha.bench.__main__ import main as bench
from fused_mha.bench.cases import parse_case
from fused_mha.bench.entrants import Entrant, entrants_for
from fused_mha.bench.measure import MODES, measure
from fused_mha.bench.sweep import random_cases

ROOT = Path(__file__).parents[1]


def test_bench_writes_a_table_json_and_a_chart(tmp_path, capsys):
    shape = "2,40/70,4/2,16/8"
    assert bench(["--shape", shape, "--causal", "--skip", "Flex", "--output", str(tmp_path)]) == 0
    assert (tmp_path / "results.md").read_text() in capsys.readouterr().out
    assert (tmp_path / "results.png").read_bytes().startswith(b"\x89PNG")
    results = json.loads((tmp_path / "results.json").read_text())
    times = {t["entrant"]: t for t in results["timings"] if t["mode"] == "training"}
    best = min(t["microseconds"] for t in times.values() if t["is_peer"] and not t["failure"])
    speed_up = best / times["fused_mha"]["microseconds"]
    assert results["geometric_means"]["custom training"] == pytest.approx(speed_up)


def test_the_sweep_is_repeatable_and_varied():
    first, second = (list(islice(random_cases(), 200)) for _ in range(2))
    assert first == second
    assert {8, 512} < {case.head_size for case in first}
    assert {1, 2**15} < {length for case in first for length in (case.queries, case.keys)}
    assert {case.dtype for case in first} == {"float16", "bfloat16", "float32"}


def test_bench_gives_no_time_to_a_wrong_or_refusing_peer(device):
    def refuse(case, device):
        raise NotImplementedError("no such kernel\nand more")

    entrants = [Entrant("wrong", lambda *_: lambda q, k, v: q + k + v), Entrant("refusing", refuse)]
    timings = list(measure(parse_case("x", "y", "1,8,1,8"), entrants, MODES, torch.device(device)))
    assert [t.microseconds for t in timings] == [None] * 4
    assert timings[0].failure.startswith("wrong output")
    assert timings[1].failure == "refused: no such kernel"


@pytest.mark.parametrize(
    "features",
    [
        *({"operation": operation} for operation in ("qk", "valatt", "fused")),
        {"pattern": "pad", "has_bias": True, "dropout_p": 0.1},
        {"pattern": "leftpad", "causal": True},
        {"pattern": "docs", "causal": True, "window": 9},
        *({"pattern": pattern} for pattern in ("randomeach:0.5", "random:0.01", "bigbird")),
    ],
    ids=str,
)
def test_bench_entrants_agree(features):
    family = "sparse" if re.match("random|bigbird", features.get("pattern", "")) else "y"
    case = parse_case("x", family, "2,128,3,8", dtype="float32", **features)
    entrants = [entrant for entrant in entrants_for(case.operation, False) if not entrant.needs_gpu]
    timings = list(measure(case, entrants, MODES, torch.device("cpu")))
    special = {"fused_mha raw CSR": "sparse", "fused_mha paged": "decode"}
    assert {t.failure for t in timings if special.get(t.entrant, family) == family} == {None}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["llama"], "there are: dense, llama_8k"),
        (["--shape", "2,8,4"], "four positive sizes"),
        (["--shape", "2,8,4/3,8"], "multiple"),
        (["dense", "--causal"], "needs --shape"),
        (["--skip", "flex"], "no peer 'flex'"),
    ],
)
def test_bench_names_a_bad_argument(arguments, message, capsys):
    with pytest.raises(SystemExit):
        bench(arguments)
    assert message in capsys.readouterr().err


def test_the_example_learns_as_pytorch_does():
    command = [sys.executable, ROOT / "examples" / "train_gpt.py", "--steps", "30", "--batch", "2"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert f"attention runs on {'sm' if torch.cuda.is_available() else 'pytorch'}" in output
    rows = re.findall(r"^ +\d+ +([\d.]+) +([\d.]+)$", output, re.MULTILINE)
    ours, theirs = ([float(loss) for loss in column] for column in zip(*rows, strict=True))
    assert ours[-1] < ours[0] - 1
    assert ours == pytest.approx(theirs, rel=0.01)


def test_the_audio_example_ranks_the_dtypes(tmp_path):
    path = tmp_path / "noise.wav"
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 3, 44100, 0, "NONE", ""))
        file.writeframes(random.Random(0).randbytes(3 * 4000))
    command = [sys.executable, ROOT / "examples" / "roformer.py", path]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    ratios = dict(re.findall(r"^(\w+) +fused_mha .* ([\d.]+)$", output, re.MULTILINE))
    full, half, brain = (float(ratios[name]) for name in ("float32", "float16", "bfloat16"))
    assert full > half + 30 > brain + 40


def test_the_sparse_example_agrees_with_pytorch_and_learns():
    command = [sys.executable, ROOT / "examples" / "sparse.py", "--batch", "1", "--nodes", "3000"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert float(re.search(r"differ by at most (\S+)", output)[1]) < 1e-4
    before, after = map(float, re.search(r"from (\S+) to (\S+)", output).groups())
    assert after < before


def test_the_models_example_times_both_attentions():
    command = [sys.executable, ROOT / "examples" / "models.py", "--tiny"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert len(re.findall(r"^\w+ +[\d.]+ +\S+ +[\d.]+ +\S+$", output, re.MULTILINE)) == 6


@pytest.mark.parametrize(
    "page",
    ["README.md", *(f"docs/{n}.md" for n in ("api", "interleaved", "masks", "models", "sparse"))],
)
def test_code_in_the_docs_runs(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert blocks
    exec("\n".join(blocks), {})
