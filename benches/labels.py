"""Cross-validates `rotary finetune` as a classifier, beside logistic regression on TF-IDF and on sentence embeddings.

The data is a CSV file with the columns `text` and `label`. Every row is scored once, by a model that was fitted to
the other folds. It needs scikit-learn, and prints a Markdown table.
"""

import argparse
import csv
import json
import shlex
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold
from sklearn.pipeline import make_pipeline
from transformers import AutoModel, AutoTokenizer

ROOT = Path(__file__).resolve().parent.parent
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
# scikit-learn's default of 1 regularizes too much for features of unit length.
INVERSE_PENALTY = 30

Rows = list[dict[str, str]]
# From training rows and test rows to how many of the latter are right.
Method = Callable[[Rows, Rows], int]


def column(rows: Rows, name: str) -> list[str]:
    return [row[name] for row in rows]


def regression(features: Callable[[list[str]], Any], steps: list[Any], train: Rows, test: Rows) -> int:
    model = make_pipeline(*steps, LogisticRegression(C=INVERSE_PENALTY, max_iter=1000))
    model.fit(features(column(train, "text")), column(train, "label"))
    return int((model.predict(features(column(test, "text"))) == column(test, "label")).sum())


@torch.no_grad()
def embeddings(texts: list[str]) -> Any:
    tokens = AutoTokenizer.from_pretrained(ENCODER)(texts, padding=True, truncation=True, return_tensors="pt")
    hidden = AutoModel.from_pretrained(ENCODER)(**tokens).last_hidden_state
    return torch.nn.functional.normalize((hidden * tokens["attention_mask"][..., None]).sum(1)).numpy()


def finetune(program: Path, flags: list[str], train: Rows, test: Rows) -> int:
    def rotary(*arguments: object) -> Any:
        command = [str(word) for word in (program, *arguments, "--json")]
        return json.loads(subprocess.run(command, check=True, capture_output=True).stdout)

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for name, rows in (("train.csv", train), ("test.csv", test)):
            with (folder / name).open("w", newline="", encoding="utf-8") as file:
                csv.writer(file).writerows([("text", "label"), *((row["text"], row["label"]) for row in rows)])
        data = ["--data", folder / "train.csv", "--columns", "prompt=text,completion=label"]
        rotary("finetune", *data, "--out", folder / "run", "--no-evaluate", *flags)
        scored = ["--data", folder / "test.csv", "--include-trained", "--no-base"]
        return round(len(test) * float(rotary("evaluate", "--adapter", folder / "run", *scored)["exact_match"]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("runs", nargs="*", help="the flags of each fine-tune as one word, such as '-m MODEL --lr 1e-3'")
    parser.add_argument("--folds", type=int, default=5)
    parser.add_argument("--first", type=int, help="score only this many of the folds")
    parser.add_argument("--seed", type=int, default=0, help="decides the folds")
    parser.add_argument("--no-baselines", action="store_true")
    parser.add_argument("--rotary", type=Path, default=ROOT / "target/release/rotary")
    options = parser.parse_intermixed_args()

    with options.data.open(newline="", encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    splitter = StratifiedKFold(options.folds, shuffle=True, random_state=options.seed)
    folds = list(splitter.split(rows, column(rows, "label")))[: options.first]
    methods: dict[str, Method] = {}
    if not options.no_baselines:
        words = TfidfVectorizer(sublinear_tf=True)
        letters = TfidfVectorizer(sublinear_tf=True, analyzer="char_wb", ngram_range=(2, 5))
        methods["TF-IDF of words"] = partial(regression, list, [words])
        methods["TF-IDF of character n-grams"] = partial(regression, list, [letters])
        methods[ENCODER] = partial(regression, embeddings, [])
    methods |= {run: partial(finetune, options.rotary, shlex.split(run)) for run in options.runs}

    print("| Method | Accuracy | Right in each fold | Seconds a fold |\n|---|---|---|---|")
    for name, method in methods.items():
        began = time.perf_counter()
        right = [method([rows[i] for i in train], [rows[i] for i in test]) for train, test in folds]
        seconds = (time.perf_counter() - began) / len(folds)
        accuracy = sum(right) / sum(len(test) for _, test in folds)
        print(f"| {name} | {accuracy:.1%} | {', '.join(map(str, right))} | {seconds:.1f} |", flush=True)


if __name__ == "__main__":
    main()
