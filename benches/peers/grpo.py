"""Times GRPO's steps in rotary and in TRL, and prints samples a second and peak memory.

Both train LoRA of rank 8 on the prompts of examples/data/sentences, with two prompts a step and eight answers to each.
The rate is 0, so every step samples from the same model. Every group has unequal rewards, so rotary skips none. Each
run is a process of its own, and its first step is not timed.
"""

import argparse
import csv
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
WORDS = ROOT / "examples/data/sentences/words.csv"
PROMPT = "Write a short sentence with the words {first} and {second}."
PROMPTS, SAMPLES, RANK = 2, 8, 8
ALTERNATING = "import sys\nfor number, _ in enumerate(sys.stdin): print(number % 2)"
# TRL's settings that are tried. Without instructions for it, bf16 is several times slower.
SETTINGS = [{"dtype": "float32"}, {"dtype": "bfloat16"}, {"dtype": "bfloat16", "passes": 4}]


def peak_memory(command: list[object]) -> float:
    """Runs it, and returns its peak resident memory in MiB."""
    process = subprocess.Popen([str(word) for word in command], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        raise SystemExit(f"failed: {command}")
    return usage.ru_maxrss / 1024


def with_rotary(options: argparse.Namespace, folder: Path) -> tuple[float, float, float]:
    """The seconds of a step, the tokens of an answer, and the memory."""
    (folder / "check.py").write_text(ALTERNATING)
    data = ["--data", WORDS, "--prompt-format", PROMPT, "--valid-fraction", 0, "--out", folder / "run"]
    grpo = ["--objective", "grpo", "--check", f"command:{sys.executable} {folder / 'check.py'}", "--log-samples"]
    sizes = ["--max-tokens", options.max_tokens, "--steps", options.steps + 1, "--lr", 0]
    memory = peak_memory([options.rotary, "finetune", "-m", options.model, *data, *grpo, *sizes])
    steps, samples = (
        [json.loads(line) for line in (folder / "run" / name).read_text().split("\n")[:-1]]
        for name in ("metrics.jsonl", "samples.jsonl")
    )
    samples = [sample for sample in samples if sample["step"] > 1]
    speeds = {line["step"]: line["tokens_per_second"] for line in steps}
    seconds = sum((len(one["prompt_tokens"]) + len(one["tokens"]) - 1) / speeds[one["step"]] for one in samples)
    return seconds / options.steps, sum(len(sample["tokens"]) for sample in samples) / len(samples), memory


def train_with_trl(options: argparse.Namespace, folder: Path, dtype: str, passes: int = 1) -> None:
    from datasets import Dataset
    from peft import LoraConfig
    from trl import GRPOConfig, GRPOTrainer

    with WORDS.open(newline="") as file:
        prompts = [{"prompt": [{"role": "user", "content": PROMPT.format(**row)}]} for row in csv.DictReader(file)]
    times: list[float] = []
    lengths: list[int] = []

    def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
        times.append(time.perf_counter())
        lengths.extend(map(len, completion_ids))
        return [float(number % 2) for number in range(len(completion_ids))]

    config = GRPOConfig(
        str(folder),
        use_cpu=True,
        bf16=False,
        model_init_kwargs={"dtype": dtype},
        num_generations=SAMPLES,
        per_device_train_batch_size=PROMPTS * SAMPLES // passes,
        gradient_accumulation_steps=passes,
        max_completion_length=options.max_tokens,
        max_steps=options.steps + 1,
        learning_rate=0,
        gradient_checkpointing=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    lora = LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear", task_type="CAUSAL_LM")
    GRPOTrainer(options.model, reward, config, Dataset.from_list(prompts), peft_config=lora).train()
    figures = [(times[-1] - times[0]) / options.steps, sum(lengths) / len(lengths)]
    (folder / "figures.json").write_text(json.dumps(figures))


def with_trl(folder: Path, settings: object) -> tuple[float, float, float]:
    memory = peak_memory([sys.executable, *sys.argv, "--worker", folder, json.dumps(settings)])
    seconds, length = json.loads((folder / "figures.json").read_text())
    return seconds, length, memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rotary", default=ROOT / "target/release/rotary")
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--worker", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        train_with_trl(options, Path(options.worker[0]), **json.loads(options.worker[1]))
        return

    def show(name: str, seconds: float, length: float, memory: float) -> None:
        print(f"| {name} | {PROMPTS * SAMPLES / seconds:.2f} | {length:.1f} | {memory:.0f} |", flush=True)

    print("| Program | Samples a second | Tokens an answer | Peak MiB |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        show("rotary", *with_rotary(options, Path(scratch)))
        for settings in SETTINGS:
            show(f"TRL with {settings}", *with_trl(Path(scratch), settings))


if __name__ == "__main__":
    main()
