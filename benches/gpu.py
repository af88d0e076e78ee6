"""Checks each GPU backend of a rotary build against its CPU kernels, then times it beside PyTorch.

It makes its own model with random weights, and needs no network. It prints two Markdown tables, and exits with 1 if a
check fails. Without a GPU, it runs on libtorch's CPU and on a software adapter.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from peers.compare import ROOT, Bench, Job, Side, environment, rows, words
from random_model import SHAPES, write_model

BACKENDS = ["wgpu", "tch", "cuda", "rocm"]
JOBS = ["decode", "prefill", "lora", "full"]
# The most that a figure may differ from the CPU's in f32: a log-probability or a loss in nats, and a gradient's norm
# as a share of itself. The bound for f32 allows for TF32.
TOLERANCES = {"f32": 0.005, "f16": 0.02, "bf16": 0.1}


def ask_torch() -> tuple[str, str, int]:
    """PyTorch's version, its best device and its number of threads."""
    device = "torch.accelerator.current_accelerator(check_available=True) or 'cpu'"
    script = f"import torch; print(torch.__version__, {device}, torch.get_num_threads())"
    version, device, threads = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    return version, device, int(threads)


def types_of(bench: Bench, backend: str) -> list[str]:
    """The types that the backend computes in. It has none if it is not in the build, or finds no device."""
    types = []
    for compute in TOLERANCES:
        command = [bench.options.rotary, "generate", "-m", bench.folder, "--raw", "-p", words(1), "-n", "1"]
        command += ["--backend", backend, "--compute", compute]
        outcome = subprocess.run(command, capture_output=True, text=True, env=environment(command[0]))
        if outcome.returncode != 0:
            if "running on" in outcome.stderr or bench.options.backend:
                sys.exit(f"{backend} failed in {compute}:\n{outcome.stderr}")
            print(f"skipping {backend}: {outcome.stderr.strip()}", file=sys.stderr)
            return []
        if compute == "f32":
            print(outcome.stderr.splitlines()[0], file=sys.stderr)
        if "so the model computes in" not in outcome.stderr:
            types.append(compute)
    return types


def answers(bench: Bench, *flags: object) -> list[Any]:
    """A padded batch, and then one short prompt. The long one's cache is attended in two spans."""
    return bench.generate([words(5), words(300), words(7)], 4, "--batch-size", 2, *flags)[0]


def answers_differ_by(found: list[Any], expected: list[Any]) -> float:
    """Rounding may tip a near tie, so two answers are compared as far as the first token that differs."""
    differences = []
    for ours, theirs in zip(found, expected, strict=True):
        for index, token in enumerate(ours["tokens"]):
            differences.append(abs(ours["logprobs"][index] - theirs["logprobs"][index]))
            if token != theirs["tokens"][index]:
                break
    return max(differences)


def steps(bench: Bench, document_length: int, *flags: object) -> list[Any]:
    """Three steps on rows of 300 tokens, into which shorter documents are packed."""
    with tempfile.TemporaryDirectory(dir=bench.scratch) as folder:
        data, out = Path(folder) / "data.jsonl", Path(folder) / "run"
        data.write_text("".join(json.dumps({"text": words(document_length, seed)}) + "\n" for seed in range(12)))
        shape = ["--batch-size", 1, "--seq-len", 300, "--steps", 3, "--valid-fraction", 0]
        bench.rotary("finetune", "--data", data, "--out", out, *shape, *flags)
        return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]


def norms_differ_by(found: list[Any], expected: list[Any]) -> float:
    return max(abs(a["grad_norm"] / b["grad_norm"] - 1) for a, b in zip(found, expected, strict=True))


def steps_differ_by(found: list[Any], expected: list[Any]) -> float:
    losses = max(abs(a["train_loss"] - b["train_loss"]) for a, b in zip(found, expected, strict=True))
    return max(losses, norms_differ_by(found, expected))


@dataclass
class Check:
    name: str
    run: Callable[..., list[Any]]
    differ_by: Callable[[list[Any], list[Any]], float]
    types: tuple[str, ...] = tuple(TOLERANCES)
    quantized: bool = False


def checks(bench: Bench) -> list[Check]:
    steep = copy(bench)
    steep.folder = bench.scratch / "steep"
    write_model(replace(SHAPES["toy"], last_gain=2048), steep.folder)
    return [
        Check("answers", partial(answers, bench), answers_differ_by),
        Check("answers, q8", partial(answers, bench, "--dtype", "q8"), answers_differ_by, quantized=True),
        Check("answers, q4", partial(answers, bench, "--dtype", "q4"), answers_differ_by, quantized=True),
        Check("LoRA, packed", partial(steps, bench, 90), steps_differ_by),
        Check("full training", partial(steps, bench, 1000, "--full"), steps_differ_by, types=("f32",)),
        # Rounding hides the first small updates from a 16-bit product, so here the weights stand still.
        Check("all gradients", partial(steps, bench, 1000, "--full", "--lr", 1e-9), steps_differ_by, ("f16", "bf16")),
        # A driver that rounds an overflow down to the largest f16 gives gradients that are too small.
        Check("overflow", partial(steps, steep, 1000, "--lr", 1e-9), norms_differ_by, types=("f16",)),
    ]


def all_checks_pass(bench: Bench, backends: dict[str, list[str]]) -> bool:
    print("| Check | Backend | Type | Largest difference from the CPU | |\n|---|---|---|---|---|")
    all_pass = True
    for check in checks(bench):
        expected = check.run("--backend", "flex", "--compute", "f32")
        for backend, types in backends.items():
            if backend == "tch" and check.quantized:
                continue
            for compute in (compute for compute in types if compute in check.types):
                difference = check.differ_by(check.run("--backend", backend, "--compute", compute), expected)
                passes = difference <= TOLERANCES[compute]
                all_pass &= passes
                verdict = "ok" if passes else "**FAILED**"
                print(f"| {check.name} | {backend} | {compute} | {difference:.1e} | {verdict} |", flush=True)
    return all_pass


def decode(bench: Bench, *flags: object) -> Side:
    return partial(bench.decode, "--batch-size", 1, *flags, rows=2, tokens=128)


def jobs(bench: Bench, name: str, backends: dict[str, list[str]]) -> Iterator[Job]:
    """One job for f32 and one for 16 bits, each beside PyTorch in the same precision."""
    tokens = bench.options.tokens
    for in_16_bits in (False, True):
        ours: dict[str, Side] = {}
        for backend, types in backends.items():
            # The first is f32, and the last is bf16 if the backend has it.
            for compute in types[1:][-1:] if in_16_bits else types[:1]:
                flags = ("--backend", backend, "--compute", compute)
                ours[" ".join(flags)] = {
                    "decode": decode(bench, *flags),
                    "prefill": partial(bench.prefill, 2 * tokens, *flags),
                    "lora": partial(bench.train, *flags, tokens=tokens),
                    "full": partial(bench.train, "--full", *flags, tokens=tokens),
                }[name]
        cheaper = {"lora": ["bfloat16", "autocast"], "full": ["autocast"]}.get(name, ["bfloat16"])
        length = {"decode": 128, "prefill": 2 * tokens}.get(name, tokens)
        peers = bench.torch(name, length, *cheaper)
        peers = {peer: side for peer, side in peers.items() if peer.endswith("float32") != in_16_bits}
        if ours:
            # A process's memory does not count what it has on a card.
            yield Job(ours, peers, memory=bench.options.torch_device == "cpu")


def main() -> None:
    torch_version, torch_device, threads = ask_torch()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", help=f"any of check, {', '.join(JOBS)} (default: all)")
    parser.add_argument("--shape", choices=SHAPES, default="smollm2-135m")
    parser.add_argument("--backend", action="append", choices=BACKENDS, help="default: each that starts")
    parser.add_argument("--tokens", type=int, default=256, help="a step is two rows of this, and a prompt twice this")
    parser.add_argument("--threads", type=int, default=threads)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--rotary", type=lambda path: Path(path).resolve(), default=ROOT / "target/release/rotary")
    parser.add_argument("--torch-device", default=torch_device)
    parser.set_defaults(simd=None, compile=False, f32=False)
    options = parser.parse_args()
    wanted = options.jobs or ["check", *JOBS]
    if unknown := set(wanted) - {"check", *JOBS}:
        parser.error(f"no job {', '.join(unknown)}; there are check, {', '.join(JOBS)}")
    if not options.rotary.exists():
        parser.error(f"{options.rotary} does not exist; run `cargo build --release --features wgpu`, or pass --rotary")
    os.environ["HF_HUB_OFFLINE"] = "1"

    with tempfile.TemporaryDirectory() as scratch:
        options.model = Path(scratch) / "model"
        write_model(SHAPES[options.shape], options.model)
        bench = Bench(options, Path(scratch))
        backends = {name: types for name in options.backend or BACKENDS if (types := types_of(bench, name))}
        if not backends:
            sys.exit("no GPU backend of this build starts")
        all_pass = "check" not in wanted or all_checks_pass(bench, backends)
        if timed := [name for name in JOBS if name in wanted]:
            print(f"\nPyTorch {torch_version} runs on {options.torch_device}.\n")
            print("| Job | rotary | Best peer setting | Speed ratio | Peak memory |\n|---|---|---|---|---|")
        for name in timed:
            for job in jobs(bench, name, backends):
                print(*rows(name, job, options.rounds), sep="\n", flush=True)
    sys.exit(0 if all_pass else 1)


if __name__ == "__main__":
    main()
