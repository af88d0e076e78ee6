"""Counts wgpu's kernel launches, uploads and read-backs, for a decoded token and for a training step.

It needs gdb and a debug build, in which it counts calls into CubeCL's client. Each figure is a difference between
runs, of more tokens or steps and of more layers, so that loading does not count.
"""

import argparse
import re
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from peers.compare import ROOT, words
from random_model import SHAPES, write_model

CALLS = {"launches": ["launch"], "uploads": ["do_create", "do_create_from_slices"], "read-backs": ["do_read"]}
Counts = dict[str, int]


def count(rotary: Path, *arguments: object) -> Counts:
    symbols = subprocess.run(["nm", rotary], capture_output=True, text=True, check=True).stdout
    script = []
    kinds = []
    for kind, names in CALLS.items():
        for name in names:
            for symbol in re.findall(rf"_ZN14cubecl_runtime6client6Client{len(name)}{name}17h\w+", symbols):
                kinds.append(kind)
                script += ["-ex", f"break *{symbol}", "-ex", f"ignore {len(kinds)} 1000000000"]
    command = ["gdb", "-batch", *script, "-ex", "run", "-ex", "info breakpoints", "--args", rotary, *arguments]
    output = subprocess.run([str(word) for word in command], capture_output=True, text=True)
    if "exited normally" not in output.stdout or set(kinds) != set(CALLS):
        raise SystemExit(f"the run failed, or this is no debug build with wgpu:\n{output.stderr[-2000:]}")
    counts = dict.fromkeys(CALLS, 0)
    for kind, left in zip(kinds, re.findall(r"ignore next (\d+) hits", output.stdout), strict=True):
        counts[kind] += 1_000_000_000 - int(left)
    return counts


def decode(rotary: Path, model: Path, tokens: int) -> Counts:
    flags = ["--raw", "-p", words(4), "--ignore-eos", "--no-speculate", "-n", 1 + tokens]
    return count(rotary, "generate", "-m", model, "--backend", "wgpu", *flags)


def train(kind: list[str], rotary: Path, model: Path, steps: int) -> Counts:
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder) / "text.txt"
        data.write_text(words(1000))
        shape = ["--batch-size", 2, "--seq-len", 64, "--steps", steps, "--valid-fraction", 0]
        files = ["-m", model, "--data", data, "--out", Path(folder) / "run"]
        return count(rotary, "finetune", *kind, *files, "--backend", "wgpu", *shape)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rotary", type=lambda path: Path(path).resolve(), default=ROOT / "target/debug/rotary")
    rotary = parser.parse_args().rotary
    jobs: dict[str, Callable[[Path, Path, int], Counts]] = {
        "a decoded token": decode,
        "a LoRA step": partial(train, []),
        "a full step": partial(train, ["--full"]),
    }
    print(f"| A layer + the rest, for | {' | '.join(CALLS)} |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        models = [Path(scratch) / str(layers) for layers in (1, 2)]
        for model in models:
            write_model(replace(SHAPES["toy"], layers=int(model.name)), model)
        for name, job in jobs.items():
            runs = [[job(rotary, model, repeats) for repeats in (1, 2)] for model in models]
            cells = []
            for kind in CALLS:
                one_layer, two_layers = (twice[kind] - once[kind] for once, twice in runs)
                cells.append(f"{two_layers - one_layer} + {2 * one_layer - two_layers}")
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
