"""Loss and recall from one pass over a long prompt, for lengths at which a pass for each trial takes too long.

Twelve keys with different names are spread evenly through a text. `rotary serve` scores that text, and is then asked
for each key by itself, from its prefix cache. Flags that this script does not know go to rotary.
"""

import argparse
import json
import random
import re
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import HTTPConnection
from pathlib import Path
from statistics import mean
from threading import Thread
from typing import Any

from huggingface_hub import snapshot_download
from peers.compare import ROOT
from tokenizers import Tokenizer

NAMES = [
    *("lighthouse", "volcano", "penguin", "saddle", "magnet", "cactus"),
    *("trumpet", "glacier", "walnut", "helmet", "dolphin", "lantern"),
]
# What the keys, a question and its answer take.
RESERVED_TOKENS = 16 * (len(NAMES) + 2)
LIKELIEST = 20


def cue(name: str) -> str:
    return f" The code is {name}#"


def hide_keys(text: str, generator: random.Random) -> tuple[str, dict[str, str]]:
    """The text with the keys in it, and each name's key in the order of the text."""
    numbers = generator.sample(range(10_000, 100_000), len(NAMES))
    keys = dict(zip(generator.sample(NAMES, len(NAMES)), map(str, numbers), strict=True))
    sentences = re.split(r"(?<=\.)(?=\s)", text)
    count = len(sentences)
    for index, (name, key) in reversed(list(enumerate(keys.items()))):
        sentences.insert(int(count * (index + 0.5) / len(keys)), f"{cue(name)}{key}.")
    return "".join(sentences), keys


@contextmanager
def serving(options: argparse.Namespace, source: Path, flags: list[str]) -> Iterator[int]:
    """The port of a server, whose model has any `--rule` in its config."""
    with tempfile.TemporaryDirectory() as folder:
        config = json.loads((source / "config.json").read_text())
        if options.rule is not None:
            config["rotary_self_extend"] = {"version": 2} | options.rule
        (Path(folder) / "config.json").write_text(json.dumps(config))
        for file in source.iterdir():
            if file.name != "config.json":
                (Path(folder) / file.name).symlink_to(file)
        command = [options.rotary, "serve", "-m", folder, "--port", "0", *flags]
        command += ["--max-request-tokens", str(options.length)]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
            try:
                lines = []
                for line in server.stderr or []:
                    if line.startswith("serving"):
                        # A full pipe would stop the server.
                        Thread(target=list, args=[server.stderr], daemon=True).start()
                        yield int(line.rsplit(":", 1)[1].split("/")[0])
                        return
                    lines.append(line)
                raise SystemExit("".join(lines))
            finally:
                server.terminate()


def log_probs(port: int, prompt: list[int], **fields: object) -> Any:
    connection = HTTPConnection("127.0.0.1", port)
    connection.request("POST", "/v1/completions", json.dumps({"prompt": prompt, "max_tokens": 1} | fields))
    reply = json.load(connection.getresponse())
    connection.close()
    if "error" in reply:
        raise SystemExit(reply["error"]["message"])
    return reply["choices"][0]["logprobs"]


def ask(port: int, tokenizer: Tokenizer, prompt: list[int], key: str) -> tuple[bool, float]:
    """Whether greedy decoding gives the key, and its loss. An unlisted token costs what the last listed one does."""
    found, loss = True, 0.0
    tokens = tokenizer.encode(key, add_special_tokens=False).ids
    for index, token in enumerate(tokens):
        likeliest = log_probs(port, prompt + tokens[:index], logprobs=LIKELIEST)["top_logprobs"][0]
        own = likeliest.get(tokenizer.decode([token]), min(likeliest.values()))
        found &= own == max(likeliest.values())
        loss -= own
    return found, loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a name on the hub")
    parser.add_argument("--length", type=int, default=8192, help="tokens in a prompt and its answer")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0], help="each gives one prompt")
    parser.add_argument("--rule", type=json.loads, help="the fields of a SelfExtend, as JSON")
    parser.add_argument("--rotary", type=lambda path: Path(path).resolve(), default=ROOT / "target/release/rotary")
    options, flags = parser.parse_known_args()
    source = Path(snapshot_download(options.model, allow_patterns=["*.json", "*.safetensors"]))
    trained = json.loads((source / "config.json").read_text())["max_position_embeddings"]
    tokenizer = Tokenizer.from_file(str(source / "tokenizer.json"))
    ids = tokenizer.encode(options.text.read_text(encoding="utf-8")).ids
    if not RESERVED_TOKENS < options.length <= len(ids):
        parser.error(f"--length must be above {RESERVED_TOKENS} and at most the text's {len(ids)} tokens")

    with serving(options, source, flags) as port:
        for seed in options.seeds:
            text, keys = hide_keys(tokenizer.decode(ids[: options.length - RESERVED_TOKENS]), random.Random(seed))
            prompt = tokenizer.encode(text).ids
            scores = log_probs(port, prompt, echo=True, logprobs=0)["token_logprobs"]
            scores = scores[: len(prompt)]
            parts = {f"up to {trained}": scores[1:trained]}
            parts |= {f"beyond {times * trained}": scores[times * trained :] for times in (1, 4, 8)}
            losses = ", ".join(f"{name} {-mean(part):.4f}" for name, part in parts.items() if part)
            answers = []
            for name, key in keys.items():
                question = tokenizer.encode(f"\n{cue(name)}", add_special_tokens=False).ids
                answers.append(ask(port, tokenizer, prompt + question, key))
            marks = "".join("x" if found else "." for found, _ in answers)
            recall = (
                f"{marks.count('x')} of {len(marks)} keys found ({marks}) at {mean(a[1] for a in answers):.2f} nats"
            )
            print(f"seed {seed}: loss {losses}; {recall}", flush=True)


if __name__ == "__main__":
    main()
