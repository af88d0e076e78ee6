"""Counts wgpu's kernel launches, uploads, read-backs and bytes, for a step of decoding and for one of training.

It needs gdb on x86-64 and a debug build, in which it counts calls into CubeCL. The bytes are those of the buffers that
are taken for uploads and for the kernels' results, so they leave out weights that are only read. Each figure is a
difference between runs, of more steps and of more layers, so that loading does not count.
"""

import argparse
import re
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from peers.compare import ROOT, environment, words
from random_model import SHAPES, write_model

CLIENT = r"_ZN14cubecl_runtime6client6Client\d+(?:{})17h\w+"
# The functions that each figure counts, and what one call adds. `rdx` holds the size that `reserve` is asked for.
CALLS = {
    "launches": (CLIENT.format("launch"), "1"),
    "uploads": (CLIENT.format("do_create|do_create_from_slices"), "1"),
    "read-backs": (CLIENT.format("do_read"), "1"),
    "bytes": (r"_ZN13cubecl_server\S+MemoryManagement\S+7reserve17h\w+", "$rdx"),
}
Counts = dict[str, int]


def count(rotary: Path, *arguments: object) -> Counts:
    symbols = subprocess.run(["nm", rotary], capture_output=True, text=True, check=True).stdout
    script = ["-ex", "set language c"]
    for index, (pattern, amount) in enumerate(CALLS.values()):
        script += ["-ex", f"set $sum{index} = 0L"]
        for symbol in re.findall(pattern, symbols):
            # The condition does the counting, and never stops the program.
            script += ["-ex", f"break *'{symbol}' if ($sum{index} += {amount}) < 0"]
    script += ["-ex", "run", *(word for index in range(len(CALLS)) for word in ("-ex", f"print $sum{index}"))]
    command = ["gdb", "-batch", *script, "--args", rotary, *arguments]
    output = subprocess.run([str(word) for word in command], capture_output=True, text=True, env=environment(rotary))
    sums = [int(found) for found in re.findall(r"^\$\d+ = (\d+)$", output.stdout, re.MULTILINE)]
    if "exited normally" not in output.stdout or not all(sums):
        raise SystemExit(f"the run failed, or this is no debug build with wgpu:\n{output.stderr[-2000:]}")
    return dict(zip(CALLS, sums, strict=True))


def decode(sequences: int, rotary: Path, model: Path, tokens: int) -> Counts:
    with tempfile.TemporaryDirectory() as folder:
        prompts = Path(folder) / "prompts.txt"
        prompts.write_text("".join(words(3, seed) + "\n" for seed in range(sequences)))
        flags = ["--raw", "--prompts", prompts, "--batch-size", sequences, "--ignore-eos", "--no-speculate"]
        return count(rotary, "generate", "-m", model, "--backend", "wgpu", *flags, "-n", 2 + tokens)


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
    parser.add_argument("--no-training", action="store_true")
    options = parser.parse_args()
    rotary = options.rotary
    jobs: dict[str, Callable[[Path, Path, int], Counts]] = {
        f"a token for each of {count} sequences": partial(decode, count) for count in (1, 8, 24)
    }
    if not options.no_training:
        jobs |= {"a LoRA step": partial(train, []), "a full step": partial(train, ["--full"])}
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
