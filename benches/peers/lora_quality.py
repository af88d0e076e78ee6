"""Trains the same LoRA with rotary and with PEFT on instruction records, and prints both held-out losses.

The two sides share the records and the settings. Each draws its own starting adapter and its own order.
With --against, the other side is rotary again, with those flags.
"""

import argparse
import json
import random
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

BATCH, RATE, RANK = 4, 5e-4, 8
IGNORED = -100
Record = dict[str, str]


def with_rotary(program: str, model: str, train: list[Record], valid: list[Record], flags: str) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch) / "data"
        data.mkdir()
        for name, records in (("train", train), ("valid", valid)):
            (data / f"{name}.json").write_text(json.dumps(records))
        files = ["-m", model, "--data", data, "--out", Path(scratch) / "run", "--json"]
        rows = ["--epochs", 1, "--batch-size", BATCH, "--no-pack", "--eval-every", 0]
        rates = ["--lr", RATE, "--schedule", "linear", "--warmup-steps", 0, "--lora-rank", RANK]
        command = [program, "finetune", *map(str, files + rows + rates), *flags.split()]
        return float(json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)["valid_loss"])


def batch_of(records: list[Record], tokenizer: Any) -> dict[str, torch.Tensor]:
    """Rows padded on the right, with the answer and its end token as the labels."""
    rows, labels = [], []
    for record in records:
        turn = {"role": "user", "content": "\n\n".join(filter(None, [record["instruction"], record["input"]]))}
        prompt = tokenizer.apply_chat_template([turn], add_generation_prompt=True)["input_ids"]
        answer = tokenizer.encode(record["output"] + tokenizer.eos_token, add_special_tokens=False)
        rows.append(torch.tensor(prompt + answer))
        labels.append(torch.tensor([IGNORED] * len(prompt) + answer))
    pad = torch.nn.utils.rnn.pad_sequence
    return {"input_ids": pad(rows, batch_first=True), "labels": pad(labels, batch_first=True, padding_value=IGNORED)}


def with_peft(name: str, train: list[Record], valid: list[Record]) -> tuple[float, float]:
    """The held-out loss before and after."""
    torch.manual_seed(0)
    tokenizer, base = AutoTokenizer.from_pretrained(name), AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    model = get_peft_model(base, LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear"))
    steps, held_out = (
        [batch_of(records[at : at + BATCH], tokenizer) for at in range(0, len(records), BATCH)]
        for records in (train, valid)
    )

    def held_out_loss() -> float:
        counts = [int((batch["labels"] != IGNORED).sum()) for batch in held_out]
        with torch.no_grad():
            losses = [model(**batch).loss.item() * count for batch, count in zip(held_out, counts, strict=True)]
        return float(sum(losses) / sum(counts))

    before = held_out_loss()
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, lr=RATE, weight_decay=0)
    for step, batch in enumerate(steps):
        optimizer.param_groups[0]["lr"] = RATE * (1 - step / len(steps))
        model(**batch, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return before, held_out_loss()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a JSON array of records with instruction, input and output")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--train", type=int, default=200, help="records to train on")
    parser.add_argument("--valid", type=int, default=60, help="records to hold out")
    parser.add_argument("--rotary", default="target/release/rotary")
    parser.add_argument("--against", action="append", metavar="FLAGS", help="such as '--dtype q4'; may be repeated")
    options = parser.parse_args()
    records = random.Random(0).sample(json.loads(options.data.read_text()), options.train + options.valid)
    train, valid = records[: options.train], records[options.train :]
    ours = with_rotary(options.rotary, options.model, train, valid, "--compute f32")
    if options.against:
        for flags in options.against:
            cheaper = with_rotary(options.rotary, options.model, train, valid, flags)
            print(f"held-out loss: {ours:.4f} in f32, {cheaper:.4f} with {flags} ({cheaper / ours:.3f}x)", flush=True)
        return
    before, theirs = with_peft(options.model, train, valid)
    print(f"held-out loss: {before:.4f} before, {ours:.4f} with rotary, {theirs:.4f} with PEFT ({ours / theirs:.3f}x)")


if __name__ == "__main__":
    main()
