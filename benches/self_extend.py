"""The time and memory of self-extend, as a ratio to unscaled attention at the same length.

Each round reads one long prompt and then decodes, once with the flag and once without. Flags that this script does not
know go to both sides, such as `--compute bf16` or `--backend tch`.
"""

import argparse
import json
import tempfile
from pathlib import Path
from statistics import median

from peers.compare import ROOT, run, words

SIDES = {"none": [], "self-extend": ["--rope-scaling", "self-extend"]}


def costs(options: argparse.Namespace, prompts: Path, flags: list[str]) -> dict[str, float]:
    generate = ["generate", "-m", options.model, "--prompts", prompts, "--raw", "--ignore-eos", "-n", options.decode]
    report, mebibytes = run(options.rotary, *generate, "--no-speculate", *flags, "--json")
    answer = report["results"][0]
    return {
        "Prefill (s)": len(answer["prompt_tokens"]) / answer["prefill_tokens_per_second"],
        "Decode (ms a token)": 1000 / answer["decode_tokens_per_second"],
        "Peak memory (MiB)": mebibytes,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--length", type=int, default=16384, help="tokens in the prompt")
    parser.add_argument("--decode", type=int, default=200, help="tokens to decode")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--rotary", type=lambda path: Path(path).resolve(), default=ROOT / "target/release/rotary")
    options, flags = parser.parse_known_args()
    readings: dict[str, list[dict[str, float]]] = {side: [] for side in SIDES}
    with tempfile.TemporaryDirectory() as folder:
        prompts = Path(folder) / "prompts.jsonl"
        prompts.write_text(json.dumps({"prompt": words(options.length, 0)}) + "\n")
        for _ in range(options.rounds):
            for side, own in SIDES.items():
                readings[side].append(costs(options, prompts, flags + own))

    print("| Cost | No scaling | Self-extend | Ratio | Range |\n|---|---|---|---|---|")
    for name in readings["none"][0]:
        plain, extended = ([reading[name] for reading in readings[side]] for side in SIDES)
        ratios = [ours / theirs for ours, theirs in zip(extended, plain, strict=True)]
        figures = f"{median(plain):.1f} | {median(extended):.1f} | {median(ratios):.2f}x"
        print(f"| {name} | {figures} | {min(ratios):.2f} to {max(ratios):.2f} |")


if __name__ == "__main__":
    main()
