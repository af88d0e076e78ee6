"""Measures `rotary serve` on loopback, speculative decoding and schemas, and prints a Markdown table of ratios.

The sides of a row take turns, and a figure is the median of the rounds. Flags that this script does not know go to
rotary, such as `--dtype q8`.
"""

import argparse
import itertools
import json
import random
import socket
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from statistics import median
from typing import Any

import jsonschema
import psutil
from peers.compare import ROOT, Bench, words

Json = dict[str, Any]
Side = Callable[[], float]

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 40},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "rank": {"enum": ["deckhand", "mate", "captain"]},
        "ports": {"type": "array", "items": {"type": "string", "maxLength": 30}, "minItems": 1, "maxItems": 3},
    },
    "required": ["name", "age", "rank", "ports"],
    "additionalProperties": False,
}
NOTICE = (
    "The harbour office will be closed on Monday the third of March, while the roof is repared. Boats that arive on "
    "that day should tie up at the outer pontoon and call the duty officer on channel twelve. Fuel is still availible "
    "from the barge between eight and four, but it can only be paid for by card. The showers and the laundry stay open "
    "as usual. We are sorry for the trouble, and we expect to be back at our desks on Tuesday morning."
)
QUOTING = f"Correct the spelling in this notice, and change nothing else:\n\n{NOTICE}"
FREE = "Write a short story about a lighthouse keeper who finds a message in a bottle."


@contextmanager
def serving(bench: Bench, *flags: object) -> Iterator[tuple[int, psutil.Process]]:
    """The server's port and its process."""
    command = [bench.options.rotary, "serve", "-m", bench.folder, "--port", 0, "--threads", bench.options.threads]
    with subprocess.Popen([str(word) for word in [*command, *flags]], stderr=subprocess.PIPE, text=True) as server:
        try:
            line = next(line for line in server.stderr or [] if line.startswith("serving"))
            yield int(line.rsplit(":", 1)[1].split("/")[0]), psutil.Process(server.pid)
        finally:
            server.terminate()


def post(port: int, body: Json | bytes) -> tuple[int, Json]:
    connection = HTTPConnection("127.0.0.1", port, timeout=300)
    path = "/v1/chat/completions" if isinstance(body, dict) and "messages" in body else "/v1/completions"
    connection.request("POST", path, body if isinstance(body, bytes) else json.dumps(body))
    response = connection.getresponse()
    reply = json.load(response)
    connection.close()
    return response.status, reply


def tokens_per_second(port: int, bodies: list[Json], clients: int) -> float:
    began = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        replies = list(pool.map(partial(post, port), bodies))
    return float(sum(reply["usage"]["completion_tokens"] for _, reply in replies) / (time.perf_counter() - began))


def take_turns(sides: dict[str, Side], rounds: int) -> dict[str, list[float]]:
    readings: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(rounds):
        for name, side in sides.items():
            readings[name].append(side())
    return readings


def show(readings: dict[str, list[float]], ours: str, other: str) -> None:
    ratios = [a / b for a, b in zip(readings[ours], readings[other], strict=True)]
    figures = f"{ours} | {median(readings[ours]):.4g} | {other} | {median(readings[other]):.4g}"
    print(f"| {figures} | {median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f}) |", flush=True)


def clients(bench: Bench, rounds: int, flags: list[str]) -> None:
    """Tokens a second as clients see them. llama.cpp's figure is its batched decoding alone, with no HTTP."""
    bodies = [{"prompt": words(4 + row, row), "max_tokens": 128, "ignore_eos": True} for row in range(8)]
    peers = bench.llama("batch", 128, ("Q8_0",) if "q8" in flags else ("F16", "BF16"))

    def value(peer: str) -> float:
        return float(peers[peer]().value)

    with serving(bench, "--no-speculate", *flags) as (port, _):
        post(port, bodies[0])
        sides: dict[str, Side] = {
            "1 client": partial(tokens_per_second, port, bodies[:1], 1),
            "8 clients": partial(tokens_per_second, port, bodies, 8),
        }
        readings = take_turns(sides | {peer: partial(value, peer) for peer in peers}, rounds)
    show(readings, "8 clients", "1 client")
    show(readings, "8 clients", max(peers, key=lambda peer: median(readings[peer])))


def prefix(bench: Bench, rounds: int, flags: list[str]) -> None:
    """Milliseconds to the first token, for 2,000 tokens and then a question of 20."""
    seeds = itertools.count()
    start = ""

    def wait(is_new: bool) -> float:
        nonlocal start
        start = words(2000, next(seeds)) if is_new else start
        began = time.perf_counter()
        post(port, {"prompt": f"{start} {words(20, next(seeds))}", "max_tokens": 1})
        return 1000 * (time.perf_counter() - began)

    with serving(bench, *flags) as (port, _):
        readings = take_turns({"new prefix": partial(wait, True), "repeated": partial(wait, False)}, rounds)
    show(readings, "new prefix", "repeated")


def schema(bench: Bench, rounds: int, flags: list[str]) -> None:
    """Validates 100 sampled answers. For the speed, the free answers are as long as those that fit the schema."""
    ask = {"messages": [{"role": "user", "content": "Invent a sailor, as JSON."}], "temperature": 1}
    held = ask | {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}
    with serving(bench, "--no-speculate", *flags) as (port, _):
        choices = [post(port, held | {"seed": seed, "n": 50})[1]["choices"] for seed in (0, 50)]
        texts = [choice["message"]["content"] for choice in itertools.chain(*choices)]
        for text in texts:
            jsonschema.validate(json.loads(text), SCHEMA)
        print(f"{len(texts)} of 100 answers fit, and {len(set(texts))} differ")
        bodies = [held | {"seed": seed} for seed in range(2)]
        lengths = [post(port, body)[1]["usage"]["completion_tokens"] for body in bodies]
        free = [ask | {"seed": 0, "max_tokens": length, "ignore_eos": True} for length in lengths]
        sides: dict[str, Side] = {
            "with a schema": partial(tokens_per_second, port, bodies, 1),
            "without": partial(tokens_per_second, port, free, 1),
        }
        show(take_turns(sides, 4 * rounds), "with a schema", "without")


def speculation(prompt: str, own: list[str], bench: Bench, rounds: int, flags: list[str]) -> None:
    """Decoding speed with speculation and without. The answers must be the same."""
    answers = []

    def speed(*more: str) -> float:
        answer, _ = bench.rotary("generate", "-p", prompt, "--no-stdin", "-n", 100, "--seed", 1, *flags, *more)
        answers.append(answer)
        return float(answer["decode_tokens_per_second"])

    sides: dict[str, Side] = {"speculative": partial(speed, *own), "--no-speculate": partial(speed, "--no-speculate")}
    readings = take_turns(sides, rounds)
    assert all(answer["tokens"] == answers[0]["tokens"] for answer in answers)
    first = answers[0]
    print(f"{len(first['tokens'])} tokens; {first['accepted_tokens']} of {first['guessed_tokens']} drafted were kept")
    show(readings, *sides)


def rejected_drafts(bench: Bench, rounds: int, flags: list[str]) -> None:
    """A few words in random order suggest a draft at every token. A small cost shows only over many rounds."""
    speculation(words(100), [], bench, 10 * rounds, ["--raw", "--ignore-eos", "--temperature", "1", *flags])


def soak(bench: Bench, _rounds: int, flags: list[str]) -> None:
    """2,000 requests from 32 clients, three in ten of them bad. Each good answer must be the one that it gets alone."""
    good = [{"prompt": words(5 + 3 * seed, seed), "max_tokens": 4} for seed in range(12)]
    memory = []

    def drop(half_sent: bool) -> None:
        body = json.dumps({"prompt": "the sea", "max_tokens": 4000, "ignore_eos": True, "stream": True})
        request = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n{body}"
        with socket.create_connection(("127.0.0.1", port)) as connection:
            connection.sendall(request[: -20 if half_sent else None].encode())
            while not half_sent and b"data:" not in (received := connection.recv(4096)):
                assert received

    def one(number: int) -> str:
        if number % 250 == 249:
            memory.append(server.memory_info().rss >> 20)
        kind = random.Random(number).choices(["good", "malformed", "oversized", "dropped"], [7, 1, 1, 1])[0]
        if kind == "good":
            status, reply = post(port, good[number % len(good)])
            assert status == 200 and reply["choices"] == expected[number % len(good)], reply
        elif kind == "malformed":
            assert post(port, b'{"prompt": [1, "')[0] == 400
        elif kind == "oversized":
            assert post(port, b" " * (5 << 20))[0] == 413
        else:
            drop(half_sent=number % 2 == 0)
        return kind

    with serving(bench, *flags) as (port, server), ThreadPoolExecutor(32) as pool:
        expected = [post(port, body)[1]["choices"] for body in good]
        print(dict(Counter(pool.map(one, range(2000)))), "MiB after each 250:", memory)


JOBS: dict[str, tuple[str, Callable[[Bench, int, list[str]], None]]] = {
    "clients": (SMALL, clients),
    "prefix": (SMALL, prefix),
    "schema": (SMALL, schema),
    "quoting": (LARGE, partial(speculation, QUOTING, [])),
    "rejected-drafts": (SMALL, rejected_drafts),
    "draft": (LARGE, partial(speculation, FREE, ["--draft", SMALL])),
    "soak": (SMALL, soak),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=JOBS)
    parser.add_argument("--model", help="in place of each job's own")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--rotary", type=lambda path: Path(path).resolve(), default=ROOT / "target/release/rotary")
    parser.add_argument("--keep", type=lambda path: Path(path).resolve(), help="a folder for llama.cpp's files")
    parser.set_defaults(simd=None, compile=False, f32=False)
    options, flags = parser.parse_known_args()
    chosen = options.model
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.jobs:
            model, job = JOBS[name]
            options.model = chosen or model
            print(f"{name}, on {options.model}:", flush=True)
            job(Bench(options, Path(scratch)), options.rounds, flags)


if __name__ == "__main__":
    main()
