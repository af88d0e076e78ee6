"""Scores a multiple-choice file with rotary and with lm-eval, and prints how far the two differ.

Each line of the file has `question`, a list of `choices`, and the index of the `answer`. rotary counts the end token
as part of a choice, so lm-eval's task has that token after each of its choices. It needs the package `lm_eval`.
"""

import argparse
import json
import subprocess
from pathlib import Path
from typing import Any

import torch
from lm_eval import simple_evaluate
from lm_eval.models.huggingface import HFLM


def run(*command: object) -> Any:
    return json.loads(subprocess.run([*map(str, command), "--json"], check=True, stdout=subprocess.PIPE).stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rotary", default="target/release/rotary")
    options = parser.parse_args()

    flags = ["-m", options.model, "--compute", "f32"]
    answers = run(options.rotary, "generate", *flags, "--prompts", options.data)["results"]
    accuracy = run(options.rotary, "evaluate", *flags, "--data", options.data)["score"]

    model = HFLM(options.model, dtype="float32", device="cpu", batch_size=8)
    task = {
        "task": "own",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(options.data)}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": lambda record: [choice + model.tokenizer.eos_token for choice in record["choices"]],
        "doc_to_target": "answer",
        "target_delimiter": "",
        "metric_list": [{"metric": "acc"}],
    }
    theirs = simple_evaluate(model, tasks=[task], apply_chat_template=model.tokenizer.chat_template is not None)
    differences = []
    for sample in theirs["samples"]["own"]:
        expected = torch.tensor([float(score) for score, _ in sample["filtered_resps"]]).log_softmax(0)
        found = torch.tensor(list(answers[sample["doc_id"]]["choices"].values()), dtype=torch.float64).log()
        differences.append(float((found - expected).abs().max()))
    print(f"accuracy: rotary {accuracy:.2%}, lm-eval {theirs['results']['own']['acc,none']:.2%}")
    print(f"largest difference in a choice's log-probability: {max(differences):.1e}")


if __name__ == "__main__":
    main()
