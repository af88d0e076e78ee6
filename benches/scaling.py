"""Measures how the CPU kernels speed up with more threads, and checks that their results stay the same.

It makes its own model with random weights, and needs no network. It prints a Markdown table, and exits with 1 if a
result depends on the number of threads.
"""

import argparse
import statistics
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from gpu import answers, steps
from peers.compare import ROOT, Bench, Reading
from random_model import SHAPES, write_model

# A build that has a GPU backend would otherwise choose that.
ON_CPU = ("--backend", "flex")


def jobs(bench: Bench) -> dict[str, Callable[..., Reading]]:
    return {
        "decode": partial(bench.decode, tokens=64),
        "decode-q4": partial(bench.decode, "--dtype", "q4", tokens=64),
        "decode-16-prompts": partial(bench.decode, rows=16, tokens=32),
        "prefill-512": partial(bench.prefill, 512),
        "prefill-4096": partial(bench.prefill, 4096),
        "lora": bench.train,
        "full": partial(bench.train, "--full"),
    }


def results(bench: Bench) -> list[object]:
    """Log-probabilities, losses and gradient norms, to the last digit."""
    logprobs = [answer["logprobs"] for answer in answers(bench, *ON_CPU)]
    return [*logprobs, *((step["train_loss"], step["grad_norm"]) for step in steps(bench, 90, *ON_CPU))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", help="rows to measure (default: all)")
    parser.add_argument("--shape", choices=SHAPES, default="smollm2-135m")
    parser.add_argument("--counts", type=int, nargs="+", default=[1, 2, 4, 8, 16], help="numbers of threads")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--rotary", type=lambda path: Path(path).resolve(), default=ROOT / "target/release/rotary")
    parser.set_defaults(simd=None)
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        options.model = Path(scratch) / "model"
        write_model(SHAPES[options.shape], options.model)
        bench = Bench(options, Path(scratch))
        sides = jobs(bench)
        if unknown := set(options.jobs) - set(sides):
            parser.error(f"no job {', '.join(unknown)}; there are {', '.join(sides)}")
        print("| Tokens/s with threads |", " | ".join(map(str, options.counts)), "|")
        print("|---" * (1 + len(options.counts)) + "|")
        for name in options.jobs or sides:
            speeds: dict[int, list[float]] = {count: [] for count in options.counts}
            for _ in range(options.rounds):
                for count in options.counts:
                    options.threads = count
                    speeds[count].append(sides[name](*ON_CPU).value)
            medians = [statistics.median(rounds) for rounds in speeds.values()]
            print(f"| {name} |", " | ".join(f"{m:.0f} ({m / medians[0]:.1f}x)" for m in medians), "|", flush=True)

        found = []
        for count in options.counts:
            options.threads = count
            found.append(results(bench))
    if any(result != found[0] for result in found):
        sys.exit("the results depend on the number of threads")


if __name__ == "__main__":
    main()
