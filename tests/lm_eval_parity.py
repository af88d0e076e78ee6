"""Scores two small tasks with lm-eval, through `rotary serve` and through transformers, and compares each record.

python tests/lm_eval_parity.py ROTARY [MODEL]
"""

import csv
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch  # noqa: F401  It is imported first, so that it finds the C++ runtime that it was built with.

# isort: split
import lm_eval
from lm_eval.tasks import TaskManager

ROTARY = sys.argv[1]
MODEL = sys.argv[2] if sys.argv[2:] else "HuggingFaceTB/SmolLM2-135M"
MESSAGES = Path(__file__).parent.parent / "examples/data/messages.tsv"


def write_tasks(folder: Path) -> None:
    with MESSAGES.open(newline="") as file:
        rows = list(csv.reader(file, delimiter="\t"))[::3]
    labels = sorted({label for label, _ in rows})
    data = folder / "data.jsonl"
    data.write_text("".join(json.dumps({"text": text, "label": labels.index(label)}) + "\n" for label, text in rows))
    common = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}},
        "test_split": "test",
        "doc_to_text": "Message: {{text}}\nTopic:",
    }
    choose = {"output_type": "multiple_choice", "doc_to_choice": labels, "doc_to_target": "label"}
    write = {
        "output_type": "generate_until",
        "doc_to_target": "{{label}}",
        "generation_kwargs": {"until": ["\n"], "max_gen_toks": 8, "do_sample": False},
    }
    for name, task in {"choose": choose, "write": write}.items():
        (folder / f"{name}.yaml").write_text(json.dumps({"task": name} | common | task))


def evaluate(folder: Path, kind: str, settings: dict[str, object]) -> Any:
    tasks = TaskManager(include_path=str(folder), include_defaults=False)
    return lm_eval.simple_evaluate(kind, settings, ["choose", "write"], task_manager=tasks, device="cpu", batch_size=8)


def responses(results: Any, task: str) -> list[Any]:
    return [response for sample in results["samples"][task] for response in sample["filtered_resps"]]


def main() -> None:
    command = [ROTARY, "serve", "-m", MODEL, "--port", "0", "--compute", "f32"]
    with (
        tempfile.TemporaryDirectory() as scratch,
        subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server,
    ):
        try:
            address = next(line.split()[-1] for line in server.stderr if line.startswith("serving"))
            write_tasks(Path(scratch))
            ours = evaluate(Path(scratch), "local-completions", {"model": MODEL, "base_url": f"{address}/completions"})
        finally:
            server.terminate()
        theirs = evaluate(Path(scratch), "hf", {"pretrained": MODEL, "dtype": "float32"})

    pairs = list(zip(responses(ours, "choose"), responses(theirs, "choose"), strict=True))
    worst = max(abs(a[0] - b[0]) for a, b in pairs)
    accuracies = [results["results"]["choose"]["acc,none"] for results in (ours, theirs)]
    print(f"accuracy {accuracies}; {len(pairs)} log-likelihoods differ by at most {worst:.1e}")
    assert worst < 2e-3 and accuracies[0] == accuracies[1] and all(a[1] == b[1] for a, b in pairs)
    assert responses(ours, "write") == responses(theirs, "write")
    print(f"{len(responses(ours, 'write'))} generated answers are the same")


if __name__ == "__main__":
    main()
