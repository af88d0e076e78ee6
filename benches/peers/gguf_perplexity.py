"""The perplexity of GGUF files, here and in llama.cpp: ROTARY TEXT FILE.gguf ...

Each side tokenizes the start of the text by itself, and scores it in one window.
"""

import math
import sys
import tempfile
from pathlib import Path

import torch
from compare import run

# isort: split
# PyTorch is imported first, so that it finds the C++ runtime that it was built with.
import llama_cpp

CHARACTERS = 8000
WINDOW = 4096


def llama_perplexity(path: Path, text: str) -> tuple[float, int]:
    """Also the number of tokens that were scored."""
    model = llama_cpp.Llama(str(path), n_ctx=WINDOW, logits_all=True, flash_attn=True, n_threads=2, verbose=False)
    ids = model.tokenize(text.encode())
    model.eval(ids)
    logits = torch.tensor(model.scores[: len(ids) - 1])
    return math.exp(torch.nn.functional.cross_entropy(logits, torch.tensor(ids[1:]))), len(ids) - 1


def main() -> None:
    rotary, source, *files = (Path(word).resolve() for word in sys.argv[1:])
    text = source.read_text()[:CHARACTERS]
    print("| File | Tokens | rotary | llama.cpp | Difference |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch) / "text.txt"
        data.write_text(text)
        for path in files:
            ours, _ = run(
                rotary, "perplexity", "-m", path, "--data", data, "--seq-len", WINDOW, "--per-token", "--json"
            )
            theirs, tokens = llama_perplexity(path, text)
            if len(ours["logprobs"]) != tokens:
                sys.exit(f"{path}: {len(ours['logprobs'])} tokens here, and {tokens} in llama.cpp")
            difference = ours["perplexity"] / theirs - 1
            print(f"| {path.name} | {tokens} | {ours['perplexity']:.3f} | {theirs:.3f} | {difference:+.2%} |")


if __name__ == "__main__":
    main()
