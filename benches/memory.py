"""How the memory of a training step grows with its row's length, on a toy model.

It reads the process's peak memory, so it suits libtorch's CPU and a software adapter, and not a card. The extra memory
is what a step takes beyond one on a row of 64 tokens.
"""

import argparse
import json
import tempfile
from dataclasses import replace
from pathlib import Path

from peers.compare import ROOT, run, words
from random_model import SHAPES, write_model


def peak_mebibytes(options: argparse.Namespace, model: Path, backend: str, length: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        # Documents of a third of the row are packed, which needs a mask.
        size = length // 3 - 1 if options.packed else length + 1
        data = Path(folder) / "data.jsonl"
        data.write_text("".join(json.dumps({"text": words(size, seed)}) + "\n" for seed in range(6)))
        shape = ["--batch-size", 1, "--seq-len", length, "--steps", 1, "--valid-fraction", 0, "--max-memory", "1TB"]
        files = ["-m", model, "--data", data, "--out", Path(folder) / "run"]
        return run(options.rotary, "finetune", "--full", *files, *shape, "--backend", backend, "--json")[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backends", nargs="+")
    parser.add_argument("--length", type=int, default=1536, help="the shorter row; the longer has four times as many")
    parser.add_argument("--packed", action="store_true", help="pack three documents into the row")
    parser.add_argument("--rotary", type=lambda path: Path(path).resolve(), default=ROOT / "target/release/rotary")
    options = parser.parse_args()
    lengths = [64, options.length, 4 * options.length]
    print(f"| Backend | Peak MiB at {', '.join(map(str, lengths))} tokens | Growth of the extra |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as model:
        write_model(replace(SHAPES["toy"], width=120, heads=10), Path(model))
        for backend in options.backends:
            base, short, long = (peak_mebibytes(options, Path(model), backend, length) for length in lengths)
            print(f"| {backend} | {base:.0f}, {short:.0f}, {long:.0f} | {(long - base) / (short - base):.1f}x |")


if __name__ == "__main__":
    main()
