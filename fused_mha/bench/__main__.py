"""Times fused_mha beside every installed peer, after checking each result against float64."""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

import torch

from .cases import CASES, Case, parse_case
from .entrants import entrants_for
from .measure import MODES, measure
from .sweep import random_cases

try:
    from tqdm import tqdm

    from . import report
except ModuleNotFoundError as error:
    sys.exit(
        f"The benchmark needs {error.name}: pip install '.[bench]' in fused_mha's source folder"
    )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m fused_mha.bench", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", help="families or cases; by default all, which needs a GPU")
    add(
        "--shape",
        action="append",
        default=[],
        metavar="B,S,H,D",
        help="a shape of your own; a/b gives queries/keys, heads/key heads or D/Dv",
    )
    add("--random", type=int, default=0, metavar="N", help="the first N of a seeded sweep")
    add("--causal", action="store_true", help="for --shape")
    add("--dtype", choices=["bfloat16", "float16", "float32"], help="in place of each case's own")
    add("--mode", choices=MODES, help="by default both")
    add("--skip", nargs="+", default=[], metavar="PEER", help="such as Flex, which compiles slowly")
    add("--autotune", action="store_true", help="autotune Flex; takes minutes")
    add("--output", type=Path, default=Path("bench_results"), help="folder; default %(default)s")
    return parser


def _cases(arguments: argparse.Namespace) -> list[Case]:
    known = dict.fromkeys(name for case in CASES for name in (case.family, case.name))
    if unknown := [name for name in arguments.names if name not in known]:
        raise ValueError(f"no family or case {unknown[0]!r}; there are: {', '.join(known)}")
    if arguments.causal and not arguments.shape:
        raise ValueError("--causal needs --shape")
    if arguments.random < 0:
        raise ValueError(f"--random must not be negative, got {arguments.random}")
    takes_all = not (arguments.names or arguments.shape or arguments.random)
    if takes_all and not torch.cuda.is_available():
        raise ValueError("all cases would take hours on a CPU; try --shape 2,512,8,64")
    names = set(known if takes_all else arguments.names)
    cases = [case for case in CASES if {case.family, case.name} & names] + [
        parse_case(shape, "custom", shape, arguments.causal) for shape in arguments.shape
    ]
    cases += islice(random_cases(), arguments.random)
    return [replace(case, dtype=arguments.dtype or case.dtype) for case in cases]


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments = parser.parse_args(argv)
    installed = {case.operation: entrants_for(case.operation, arguments.autotune) for case in CASES}
    peers = dict.fromkeys(e.name for each in installed.values() for e in each if e.is_peer)
    if unknown := [name for name in arguments.skip if name not in peers]:
        parser.error(f"no peer {unknown[0]!r}; there are: {', '.join(peers)}")
    try:
        cases = _cases(arguments)
        arguments.output.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        parser.error(str(error))

    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda" if on_gpu else "cpu")
    machine = f"{torch.cuda.get_device_name() if on_gpu else 'the CPU'}, torch {torch.__version__}"
    entrants = {
        operation: [e for e in each if e.name not in arguments.skip and (on_gpu or not e.needs_gpu)]
        for operation, each in installed.items()
    }
    modes = {
        case: [arguments.mode] if arguments.mode else MODES[: 1 + case.trains] for case in cases
    }
    timings = []
    total = sum(len(modes[case]) * len(entrants[case.operation]) for case in cases)
    with tqdm(total=total, unit="timing") as progress:
        for case in cases:
            progress.set_description(case.name)
            for timing in measure(case, entrants[case.operation], modes[case], device):
                timings.append(timing)
                progress.update()

    print(report.table(timings, machine))
    report.write(timings, machine, arguments.output)
    print(f"Wrote results.md, results.json and results.png to {arguments.output}")
    return int(any((t.failure or "").startswith("wrong") for t in timings if not t.is_peer))


if __name__ == "__main__":
    sys.exit(main())
