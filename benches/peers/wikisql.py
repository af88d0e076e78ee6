"""Trains the same LoRA on WikiSQL with rotary and with PEFT, and prints each side's exact match before and after.

The two share the records, the prompt and the settings. Each draws its own starting adapter and its own order.
"""

import argparse
import csv
import json
import random
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

PROMPT = "Table: {Table}\nColumns: {Columns}\nQuestion: {Request}"
SYSTEM = "Write one SQL query."
BATCH, RATE, RANK, DROPOUT, MAX_TOKENS = 4, 1e-3, 8, 0.05, 96
IGNORED = -100
Row = dict[str, str]


def run(*command: object) -> Any:
    return json.loads(subprocess.run([*map(str, command), "--json"], check=True, stdout=subprocess.PIPE).stdout)


def with_rotary(program: str, model: str, data: Path, seed: int) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch) / "run"
        formats = ["--prompt-format", PROMPT, "--columns", "completion=SQL", "--system", SYSTEM]
        rows = ["--epochs", 1, "--batch-size", BATCH, "--no-pack", "--eval-every", 0, "--no-evaluate", "--seed", seed]
        rates = ["--lr", RATE, "--schedule", "linear", "--warmup-steps", 0]
        lora = ["--lora-rank", RANK, "--lora-dropout", DROPOUT]
        run(program, "finetune", "-m", model, "--data", data, "--out", out, *formats, *rows, *rates, *lora)
        report = run(program, "evaluate", "--adapter", out, "--data", data / "test.csv", "--max-tokens", MAX_TOKENS)
    return report["base"]["exact_match"], report["exact_match"]


def read_rows(path: Path) -> list[Row]:
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def prompt_of(row: Row, tokenizer: Any) -> list[int]:
    turns = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": PROMPT.format(**row)}]
    return list(tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"])


def batch_of(rows: list[Row], tokenizer: Any) -> dict[str, torch.Tensor]:
    """Rows padded on the right, with the answer and its end token as the labels."""
    ids, labels = [], []
    for row in rows:
        prompt = prompt_of(row, tokenizer)
        answer = tokenizer.encode(row["SQL"] + tokenizer.eos_token, add_special_tokens=False)
        ids.append(torch.tensor(prompt + answer))
        labels.append(torch.tensor([IGNORED] * len(prompt) + answer))
    pad = torch.nn.utils.rnn.pad_sequence
    return {"input_ids": pad(ids, batch_first=True), "labels": pad(labels, batch_first=True, padding_value=IGNORED)}


def exact_match(model: Any, tokenizer: Any, rows: list[Row]) -> float:
    model.eval()
    right = 0
    for start in range(0, len(rows), 25):
        group = rows[start : start + 25]
        prompts = {"input_ids": [prompt_of(row, tokenizer) for row in group]}
        batch = tokenizer.pad(prompts, padding_side="left", return_tensors="pt")
        written = model.generate(**batch, do_sample=False, max_new_tokens=MAX_TOKENS)
        answers = tokenizer.batch_decode(written[:, batch["input_ids"].shape[1] :], skip_special_tokens=True)
        right += sum(answer.strip() == row["SQL"].strip() for answer, row in zip(answers, group, strict=True))
    return right / len(rows)


def with_peft(name: str, data: Path, seed: int) -> tuple[float, float]:
    torch.manual_seed(seed)
    tokenizer = AutoTokenizer.from_pretrained(name)
    base = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    lora = LoraConfig(r=RANK, lora_alpha=2 * RANK, lora_dropout=DROPOUT, target_modules="all-linear")
    model = get_peft_model(base, lora)
    train = read_rows(data / "train.csv")
    test = read_rows(data / "test.csv")
    random.Random(seed).shuffle(train)
    before = exact_match(model, tokenizer, test)

    model.train()
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, lr=RATE, weight_decay=0)
    for start in range(0, len(train), BATCH):
        optimizer.param_groups[0]["lr"] = RATE * (1 - start / len(train))
        model(**batch_of(train[start : start + BATCH], tokenizer), use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return before, exact_match(model, tokenizer, test)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with train.csv and test.csv: Table, Columns, Request, SQL")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rotary", default="target/release/rotary")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", choices=["rotary", "peft"])
    options = parser.parse_args()
    if options.only != "peft":
        before, after = with_rotary(options.rotary, options.model, options.data, options.seed)
        print(f"rotary: exact match {before:.2f} before, {after:.2f} after", flush=True)
    if options.only != "rotary":
        before, after = with_peft(options.model, options.data, options.seed)
        print(f"PEFT: exact match {before:.2f} before, {after:.2f} after")


if __name__ == "__main__":
    main()
