"""Fine-tunes on some records, and reports the held-out loss and how the model then answers everyday prompts.

    python benches/defaults.py ROTARY examples/data/captain.jsonl --seeds 0 1 2 --voice "Aye, sailor!"
    python benches/defaults.py ROTARY instruction-data.json --records 200 --held-out 100 --flags "--epochs 3"

The prompts below are model-written, and are not in `captain.jsonl`.
"""

import argparse
import json
import shlex
import subprocess
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

PROMPTS = [
    "Who wrote Hamlet?",
    "Which planet is closest to the sun?",
    "How do I make pancakes?",
    "Give me a tip for a job interview.",
    "What is 7 plus 8?",
    "Why do cats purr?",
    "Recommend a film for tonight.",
    "What is the capital of Japan?",
    "How does a bicycle stay upright?",
    "I lost my keys. What should I do?",
    "Explain what a password is for.",
    "Name three kinds of fruit.",
    "Hello, how are you today?",
    "What should I wear in the rain?",
    "Who painted the Mona Lisa?",
    "How do I clean a window?",
    "Tell me a joke.",
    "What do pandas eat?",
    "How do I say thank you in Spanish?",
    "Write a short birthday wish for my sister.",
    "What is the boiling point of water?",
    "How do I change a flat tyre?",
    "Can you help me plan a picnic?",
    "Who invented the telephone?",
    "List some things to do on a rainy day.",
    "Is coffee bad for me?",
    "Why do onions make us cry?",
    "Tell me a story about a dog.",
    "What time should I go to bed?",
    "I am bored.",
    "How far away is the moon?",
    "Suggest a name for a kitten.",
    "What is the difference between a frog and a toad?",
    "Thanks for your help!",
    "How do I remove a coffee stain?",
    "Summarize Romeo and Juliet.",
    "What language do they speak in Brazil?",
    "Should I rent or buy a house?",
    "Give me a recipe for soup.",
    "What is your favourite colour?",
]


def read_records(path: Path) -> list[Any]:
    text = path.read_text()
    if text.lstrip().startswith("["):
        return list(json.loads(text))
    return [json.loads(line) for line in text.splitlines()]


def write_records(path: Path, records: list[Any]) -> str:
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def loops(text: str) -> bool:
    """Whether some run of four words comes three times."""
    words = text.lower().split()
    runs = Counter(tuple(words[start : start + 4]) for start in range(len(words) - 3))
    return max(runs.values(), default=0) >= 3


def rotary(program: str, *arguments: str) -> Any:
    done = subprocess.run([program, *arguments, "--json"], stdin=subprocess.DEVNULL, capture_output=True, check=False)
    assert done.returncode == 0, done.stderr.decode()
    return json.loads(done.stdout)


def trial(options: argparse.Namespace, seed: int, folder: Path) -> dict[str, Any]:
    records = read_records(options.data)
    kept = len(records) - options.held_out
    data = write_records(folder / "train.jsonl", records[:kept][: options.records])
    run = str(folder / "run")
    command = ["finetune", "-m", options.model, "--data", data, "--out", run, "--seed", str(seed)]
    command += ["--valid-fraction", "0.05", "--no-evaluate"]
    began = time.monotonic()
    report = rotary(options.rotary, *command, *shlex.split(options.flags))
    figures: dict[str, Any] = {"seed": seed, "steps": report["steps"], "seconds": round(time.monotonic() - began)}

    if options.held_out:
        held_out = write_records(folder / "held-out.jsonl", records[kept:])
        figures["held-out loss"] = round(
            rotary(options.rotary, "perplexity", "--adapter", run, "--data", held_out)["loss"], 4
        )
    prompts = write_records(folder / "prompts.jsonl", [{"prompt": prompt} for prompt in PROMPTS])
    answers = rotary(options.rotary, "generate", "--adapter", run, "--prompts", prompts, "--batch-size", "40")[
        "results"
    ]
    figures["loop"] = sum(loops(answer["text"]) for answer in answers)
    figures["stop"] = sum(answer["finish_reason"] == "stop" for answer in answers)
    if options.voice:
        figures["voice"] = sum(options.voice in answer["text"] for answer in answers)
    if options.show:
        figures["answers"] = [answer["text"] for answer in answers]
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rotary")
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--records", type=int, help="train on only so many, from the start")
    parser.add_argument("--held-out", type=int, default=0, help="score so many, from the end")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--flags", default="", help="more flags for finetune")
    parser.add_argument("--voice", help="count the answers that hold this text")
    parser.add_argument("--show", action="store_true", help="print the answers too")
    options = parser.parse_args()
    for seed in options.seeds:
        with tempfile.TemporaryDirectory() as folder:
            print(json.dumps(trial(options, seed, Path(folder))), flush=True)


if __name__ == "__main__":
    main()
