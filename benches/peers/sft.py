"""Times the bakery example from the start of the process to the saved adapter, beside TRL's SFTTrainer.

Both train a LoRA of rank 8 on the same rows. rotary runs with no flag for speed or length. TRL gets the same learning
rate, about as many records a step, and each of `--epochs` in turn. One program, rotary in f32, then scores every
adapter on the test rows, so the fair comparison is with the first run of TRL that reaches rotary's loss.
"""

import argparse
import csv
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ORDERS = Path(__file__).parents[2] / "examples/data/orders"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SYSTEM = "Write the order as JSON."
ANSWER = '{"item": "{Item}", "quantity": {Quantity}, "day": "{Day}"}'
FORMAT = ["--system", SYSTEM, "--columns", "prompt=Message", "--completion-format", ANSWER]


def train_with_trl(out: str, epochs: float, dtype: str) -> None:
    import torch
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM
    from trl import SFTConfig, SFTTrainer

    records = []
    with (ORDERS / "train.csv").open(encoding="utf-8", newline="") as file:
        for row in csv.DictReader(file):
            answer = json.dumps({"item": row["Item"], "quantity": int(row["Quantity"]), "day": row["Day"]})
            prompt = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": row["Message"]}]
            records.append({"prompt": prompt, "completion": [{"role": "assistant", "content": answer}]})
    settings = SFTConfig(
        output_dir=out,
        num_train_epochs=epochs,
        per_device_train_batch_size=4,
        learning_rate=5e-4,
        lr_scheduler_type="cosine",
        warmup_steps=5,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        save_strategy="no",
        report_to="none",
    )
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=getattr(torch, dtype))
    lora = LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
    trainer = SFTTrainer(model, settings, train_dataset=Dataset.from_list(records), peft_config=lora)
    trainer.train()
    trainer.save_model(out)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rotary", default="target/release/rotary")
    parser.add_argument("--epochs", type=float, nargs="+", default=[1, 2], help="of TRL's runs")
    parser.add_argument("--dtype", default="bfloat16", help="of TRL's base; float32 is faster without bf16 matmuls")
    parser.add_argument("--trl-into", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.trl_into:
        return train_with_trl(options.trl_into, options.epochs[0], options.dtype)

    data = ["--data", ORDERS / "train.csv", *FORMAT, "--valid-fraction", "0.05", "--no-evaluate"]
    commands = {"rotary": [options.rotary, "finetune", "-m", MODEL, *data, "--out"]}
    for epochs in options.epochs:
        settings = ["--epochs", str(epochs), "--dtype", options.dtype]
        commands[f"TRL, {epochs:g} epochs"] = [sys.executable, __file__, *settings, "--trl-into"]
    for name, command in commands.items():
        with tempfile.TemporaryDirectory() as scratch:
            out = Path(scratch) / "adapter"
            began = time.perf_counter()
            subprocess.run([*command, out], check=True, stdout=sys.stderr)
            seconds = time.perf_counter() - began
            score = [options.rotary, "perplexity", "--adapter", out, "--data", ORDERS / "test.csv", *FORMAT, "--json"]
            loss = json.loads(subprocess.run(score, check=True, stdout=subprocess.PIPE).stdout)["loss"]
        print(f"{name}: {seconds:.1f} s, test loss {loss:.4f}", flush=True)


if __name__ == "__main__":
    main()
