"""Prints the loss on a text for each of our cheaper settings, and for llama.cpp's Q8_0 and Q4_0, as Markdown.

Both programs score the same tokens in the same windows. A rise is over that program's own loss in 16-bit weights.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer

# isort: split
# PyTorch is imported first, so that it finds the C++ runtime that it was built with.
import gguf
import llama_cpp

HERE = Path(__file__).parent
SETTINGS = ["--compute bf16", "--compute int8", "--dtype q8", "--dtype q8 --compute int8", "--dtype q4"]


def rotary(options: argparse.Namespace, verb: str, *flags: object) -> Any:
    command = [options.rotary, verb, "-m", options.model, "--json", *map(str, flags)]
    return json.loads(subprocess.run(command, check=True, capture_output=True).stdout)


def our_loss(options: argparse.Namespace, flags: str) -> float:
    windows = ["--seq-len", options.length, "--max-windows", options.windows]
    return float(rotary(options, "perplexity", "--data", options.text, *windows, *flags.split())["loss"])


def llama_loss(path: Path, windows: list[list[int]]) -> float:
    model = llama_cpp.Llama(str(path), n_ctx=len(windows[0]), logits_all=True, verbose=False)
    losses = []
    for window in windows:
        model.reset()
        model.eval(window[:-1])
        logits = torch.from_numpy(model.scores[: len(window) - 1])
        losses.append(float(torch.nn.functional.cross_entropy(logits, torch.tensor(window[1:]))))
    return sum(losses) / len(losses)


def print_row(name: str, loss: float, exact: float, size: int) -> None:
    print(f"| {name} | {loss:.4f} | {loss - exact:+.4f} | {size / 2**20:.1f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--length", type=int, default=2048)
    parser.add_argument("--windows", type=int, default=4)
    parser.add_argument("--rotary", default=HERE.parent.parent / "target/release/rotary")
    parser.add_argument("--gguf", type=Path, help="a folder to keep llama.cpp's files in")
    options = parser.parse_args()

    print("| Setting | Loss | Rise | Weights, MiB |\n|---|---|---|---|")
    summary = rotary(options, "inspect")
    exact = our_loss(options, "")
    print_row("rotary", exact, exact, summary["weight_bytes"])
    for flags in SETTINGS:
        size = rotary(options, "inspect", *flags.split())["weight_bytes"]
        print_row(f"rotary {flags}", our_loss(options, flags), exact, size)

    folder = Path(summary["folder"])
    text = options.text.read_text(encoding="utf-8-sig")
    ids = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids
    windows = [ids[index * options.length :][: options.length] for index in range(options.windows)]
    with tempfile.TemporaryDirectory() as scratch:
        losses = {}
        for kind in ("F16", "Q8_0", "Q4_0"):
            path = (options.gguf or Path(scratch)) / f"{Path(options.model).name}-{kind}.gguf"
            if not path.exists():
                convert = [sys.executable, HERE / "to_gguf.py", folder, path, kind]
                subprocess.run(convert, check=True, stderr=subprocess.DEVNULL)
            losses[kind] = llama_loss(path, windows)
            size = sum(int(tensor.n_bytes) for tensor in gguf.GGUFReader(path).tensors)
            print_row(f"llama.cpp {kind}", losses[kind], losses["F16"], size)


if __name__ == "__main__":
    main()
