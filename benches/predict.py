"""Predicts how the CPU kernels would speed up on more cores than this machine has, and prints a Markdown table.

For each number of cores, the program cuts its work as it would there, but runs and times every task on one thread. This
script then deals each parallel loop's tasks to that many cores, and adds the serial time between the loops. It knows
nothing of memory bandwidth, shared caches or clock speeds, so real cores will do worse. The model has random weights.
"""

import argparse
import heapq
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from peers.compare import ROOT, Bench, words
from random_model import SHAPES, write_model

# An assumed cost of sharing one loop out and collecting it: a few transfers of a cache line between cores.
HANDOFF_NS = 2000


class Prediction(NamedTuple):
    total: float
    serial: float


def makespan(tasks: list[int], cores: int) -> int:
    """When the last task ends, if each in turn goes to the core that is free first."""
    if cores == 1 or len(tasks) < 2:
        return sum(tasks)
    ends = [0] * cores
    for task in tasks:
        heapq.heapreplace(ends, ends[0] + task)
    return max(ends) + HANDOFF_NS


def traced(job: Callable[[int], object], repeats: int, cores: int) -> list[list[int]]:
    """For each loop, the serial nanoseconds before it and then those of each task."""
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder) / "trace"
        os.environ["ROTARY_TRACE"] = str(trace)
        job(repeats)
        del os.environ["ROTARY_TRACE"]
        return [[int(word) for word in line.split()] for line in trace.read_text().splitlines()]


def predict(job: Callable[[int], object], repeats: int, cores: int) -> Prediction:
    """For one step or token. A shorter run tells how many loops that has, and how many come after the last."""
    short, long = (traced(job, count, cores) for count in (1, 1 + repeats))
    period = (len(long) - len(short)) // repeats
    middle = long[len(short) // 2 :]
    rounds = []
    for first in range(0, period * repeats, period):
        loops = middle[first : first + period]
        serial = sum(loop[0] for loop in loops)
        rounds.append(Prediction(serial + sum(makespan(loop[1:], cores) for loop in loops), serial))
    return sorted(rounds)[repeats // 2]


def jobs(bench: Bench) -> dict[str, Callable[[int], object]]:
    def train(steps: int, tokens: int) -> None:
        with tempfile.TemporaryDirectory() as folder:
            data = Path(folder) / "text.txt"
            data.write_text(words(tokens * 40))
            shape = ["--batch-size", 2, "--seq-len", tokens, "--steps", steps, "--valid-fraction", 0]
            bench.rotary("finetune", "--data", data, "--out", Path(folder) / "run", *shape, "--backend", "flex")

    return {
        "LoRA, 2 x 256 tokens": lambda steps: train(steps, 256),
        "LoRA, 2 x 1,024 tokens": lambda steps: train(steps, 1024),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="smollm2-135m")
    parser.add_argument("--cores", type=int, nargs="+", default=[2, 8, 16, 64])
    parser.add_argument("--repeats", type=int, default=5, help="steps to take the median of")
    parser.add_argument("--rotary", type=lambda path: Path(path).resolve(), default=ROOT / "target/release/rotary")
    parser.set_defaults(simd=None)
    options = parser.parse_args()

    print("| Job |", *(f"Predicted on {cores} cores |" for cores in options.cores))
    print("|---" * (1 + len(options.cores)) + "|")
    with tempfile.TemporaryDirectory() as scratch:
        options.model = Path(scratch) / "model"
        write_model(SHAPES[options.shape], options.model)
        for name, job in jobs(Bench(options, Path(scratch))).items():
            found = []
            for cores in [1, *options.cores]:
                options.threads = cores
                found.append(predict(job, options.repeats, cores))
            one, *more = found
            cells = (f"{one.total / many.total:.1f}x, {many.serial / many.total:.0%} serial |" for many in more)
            print(f"| {name} |", *cells, flush=True)


if __name__ == "__main__":
    main()
