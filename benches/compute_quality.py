"""Trains in f32 and in a cheaper compute dtype with the same seeds, and compares the held-out loss.

Each result is scored in f32, and an adapter on the float base, so the figure is of what was learnt.

    python benches/compute_quality.py TRAIN VALID --seeds 0 1 2 -- finetune -m MODEL --epochs 1
"""

import argparse
import json
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any


def run(*command: object) -> Any:
    return json.loads(subprocess.run([*map(str, command), "--json"], check=True, stdout=subprocess.PIPE).stdout)


def loss_and_seconds(options: argparse.Namespace, compute: str, seed: int) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch) / "run"
        settings = ["--compute", compute, "--seed", seed, "--valid-fraction", 0]
        began = time.perf_counter()
        run(options.rotary, *options.command, "--data", options.train, "--out", out, *settings)
        seconds = time.perf_counter() - began
        result = "--adapter" if (out / "adapter_config.json").exists() else "--model"
        score = run(options.rotary, "perplexity", result, out, "--data", options.valid, "--dtype", "f32")
    return score["loss"], seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path)
    parser.add_argument("valid", type=Path)
    parser.add_argument("command", nargs="+", help="the verb that trains, and its flags")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--compute", default="int8")
    parser.add_argument("--rotary", default="target/release/rotary")
    options = parser.parse_args()
    for seed in options.seeds:
        exact, exact_seconds = loss_and_seconds(options, "f32", seed)
        cheaper, cheaper_seconds = loss_and_seconds(options, options.compute, seed)
        print(
            f"seed {seed}: {exact:.4f} in f32 ({exact_seconds:.0f} s), "
            f"{cheaper:.4f} in {options.compute} ({cheaper_seconds:.0f} s), {cheaper / exact - 1:+.2%}",
            flush=True,
        )


if __name__ == "__main__":
    main()
