"""Runs one epoch of DPO with rotary and with TRL on ShareGPT preferences, and prints held-out losses and speeds.

The two share the pairs, their tokens and the settings. Each draws its own starting adapter and its own order. The time
is that of the epoch and one validation, with loading the model.

--search N times N steps of rotary and of each of TRL's settings instead, to find its best.
"""

import argparse
import json
import random
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import DPOConfig, DPOTrainer

PAIRS_PER_STEP, RATE, RANK, BETA, SEQ_LEN = 4, 1e-4, 8, 0.1, 256
ROLES = {"system": "system", "human": "user", "gpt": "assistant"}
Json = dict[str, Any]


class Outcome(NamedTuple):
    loss: float
    margin: float
    accuracy: float
    seconds: float


def as_texts(record: Json, tokenizer: Any) -> Json:
    """The prompt through the chat template. TRL then ends each answer with the end token, as rotary does."""
    turns = [{"role": ROLES[turn["from"]], "content": turn["value"]} for turn in record["conversations"]]
    prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
    return {"prompt": prompt, "chosen": record["chosen"]["value"], "rejected": record["rejected"]["value"]}


def shorten(record: Json, tokenizer: Any) -> bool:
    """Shortens both answers so that each side fits with its end token, and returns whether the prompt leaves room."""
    # A character that is cut in two may come back as several tokens.
    room = SEQ_LEN - len(tokenizer.encode(as_texts(record, tokenizer)["prompt"])) - 4
    for side in (record["chosen"], record["rejected"]):
        side["value"] = tokenizer.decode(tokenizer.encode(side["value"], add_special_tokens=False)[: max(room, 0)])
    return room > 0 and record["chosen"]["value"] != record["rejected"]["value"]


def with_rotary(program: str, model: str, train: list[Json], valid: list[Json], seed: int) -> Outcome:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "train.json").write_text(json.dumps(train))
        (folder / "valid.json").write_text(json.dumps(valid))
        files = ["--data", folder / "train.json", "--valid", folder / "valid.json", "--out", folder / "run"]
        rows = ["--epochs", 1, "--batch-size", 1, "--grad-accum", PAIRS_PER_STEP, "--seq-len", SEQ_LEN, "--seed", seed]
        rates = ["--lr", RATE, "--schedule", "linear", "--warmup-steps", 0, "--lora-rank", RANK, "--beta", BETA]
        quiet = ["--eval-every", 0, "--sample-answers", 0, "--compute", "f32", "--json"]
        command = [program, "finetune", "-m", model, "--objective", "dpo", *map(str, files + rows + rates + quiet)]
        began = time.perf_counter()
        report = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
        seconds = time.perf_counter() - began
    return Outcome(report["valid_loss"], report["valid_margin"], report["valid_accuracy"], seconds)


def trl_trainer(name: str, train: list[Json], valid: list[Json], folder: str, **settings: Any) -> Any:
    tokenizer = AutoTokenizer.from_pretrained(name)
    defaults = {"per_device_train_batch_size": 1, "bf16": False, "precompute_ref_log_probs": True}
    settings = defaults | settings
    config = DPOConfig(
        folder,
        use_cpu=True,
        beta=BETA,
        max_length=SEQ_LEN,
        learning_rate=RATE,
        lr_scheduler_type="linear",
        num_train_epochs=1,
        gradient_accumulation_steps=PAIRS_PER_STEP // settings["per_device_train_batch_size"],
        per_device_eval_batch_size=1,
        gradient_checkpointing=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **settings,
    )
    return DPOTrainer(
        AutoModelForCausalLM.from_pretrained(name, dtype="float32"),
        args=config,
        train_dataset=Dataset.from_list([as_texts(record, tokenizer) for record in train]),
        eval_dataset=Dataset.from_list([as_texts(record, tokenizer) for record in valid]),
        processing_class=tokenizer,
        peft_config=LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear", task_type="CAUSAL_LM"),
    )


def with_trl(name: str, train: list[Json], valid: list[Json], **settings: Any) -> Outcome:
    with tempfile.TemporaryDirectory() as scratch:
        began = time.perf_counter()
        trainer = trl_trainer(name, train, valid, scratch, **settings)
        trainer.train()
        trainer.evaluate()
        seconds = time.perf_counter() - began
    figures = trainer.state.log_history[-1]
    margin = figures["eval_rewards/margins"] / BETA
    return Outcome(figures["eval_loss"], margin, figures["eval_rewards/accuracies"], seconds)


def search(program: str, name: str, train: list[Json], valid: list[Json], seed: int) -> None:
    choices: list[Json] = []
    for ahead in [True, False]:
        for pairs in [1, PAIRS_PER_STEP]:
            choices.append({"precompute_ref_log_probs": ahead, "per_device_train_batch_size": pairs})
    # Without instructions for it, bf16 is several times slower.
    if "bf16" in Path("/proc/cpuinfo").read_text():
        choices.append({"bf16": True})
    ours = with_rotary(program, name, train, valid, seed).seconds
    print(f"rotary: {ours:.1f} s", flush=True)
    for settings in choices:
        theirs = with_trl(name, train, valid, seed=seed, **settings).seconds
        print(f"TRL with {settings}: {theirs:.1f} s, speed {theirs / ours:.2f}x", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a JSON array of records with conversations, chosen and rejected")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--valid", type=int, default=45, help="pairs to hold out")
    parser.add_argument("--rotary", default="target/release/rotary")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--search", type=int, metavar="N")
    options = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    records = json.loads(options.data.read_text())
    records = [record for record in records if shorten(record, tokenizer)]
    random.Random(0).shuffle(records)
    valid, train = records[: options.valid], records[options.valid :]
    if options.search:
        search(options.rotary, options.model, train[: options.search * PAIRS_PER_STEP], valid[:1], options.seed)
        return
    ours = with_rotary(options.rotary, options.model, train, valid, options.seed)
    print(f"{len(train)} pairs, and {len(valid)} held out\nrotary: {ours}", flush=True)
    theirs = with_trl(options.model, train, valid, seed=options.seed)
    print(f"TRL: {theirs}\nloss {ours.loss / theirs.loss:.3f}x, speed {theirs.seconds / ours.seconds:.2f}x")


if __name__ == "__main__":
    main()
