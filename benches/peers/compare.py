"""Measures rotary beside its peers, and prints a Markdown table of ratios.

Each measurement is a process of its own. Ours are the program's real verbs. The sides take turns, each setting's
figure is its median over the rounds, and a row shows one peer's best setting, with the range of the rounds' ratios.
A peer's setting that is far behind its best in the first round sits out the rest.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import groupby, product
from pathlib import Path
from typing import Any, NamedTuple

HERE = Path(__file__).parent
ROOT = HERE.parent.parent
WORDS = ["the", "sea", "and", "a", "small", "boat", "on", "it", "with", "two", "old", "men", "who", "fish"]
# What holds the peers to an older instruction set. llama.cpp and ONNX Runtime have no such switch.
HELD_TO = {
    "avx512": {"MKL_ENABLE_INSTRUCTIONS": "AVX512_E1", "ONEDNN_MAX_CPU_ISA": "AVX512_CORE_VNNI"},
    "avx2": {
        "ATEN_CPU_CAPABILITY": "avx2",
        "MKL_ENABLE_INSTRUCTIONS": "AVX2",
        "ONEDNN_MAX_CPU_ISA": "AVX2",
        "CT2_FORCE_CPU_ISA": "AVX2",
    },
}
INT8_PEERS = {"openvino": ["bf16", "f32"], "onnxruntime": ["int8"], "ctranslate2": ["int8_float32"]}

Q8 = ("--dtype", "q8")
Q4 = ("--dtype", "q4")
# The share of a peer's best speed under which a setting sits out.
FAR_BEHIND = 0.7


class Reading(NamedTuple):
    value: float
    mebibytes: float


Side = Callable[[], Reading]


@dataclass
class Job:
    """Each of our settings is a row, named by its flags."""

    ours: dict[str, Side]
    peers: dict[str, Side]
    unit: str = "tok/s"
    memory: bool = False


def environment(program: object) -> dict[str, str]:
    """A build with libtorch needs that on its library path, and Python must keep its own libraries."""
    if "LIBTORCH" not in os.environ or program in (sys.executable, "cargo"):
        return dict(os.environ)
    folders = [str(Path(os.environ["LIBTORCH"]) / "lib"), os.environ.get("LD_LIBRARY_PATH")]
    return os.environ | {"LD_LIBRARY_PATH": os.pathsep.join(filter(None, folders))}


def run(*command: object) -> tuple[Any, float]:
    """The command's JSON and its peak memory in MiB."""
    with tempfile.TemporaryFile() as errors:
        line = [str(word) for word in command]
        child = subprocess.Popen(line, stdout=subprocess.PIPE, stderr=errors, cwd=ROOT, env=environment(command[0]))
        output = child.stdout.read() if child.stdout else b""
        _, status, usage = os.wait4(child.pid, 0)
        if status != 0:
            errors.seek(0)
            sys.exit(f"{command} failed:\n{errors.read().decode()[-2000:]}")
    return json.loads(output.splitlines()[-1]), usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def field(name: str, *command: object) -> Reading:
    result, memory = run(*command)
    return Reading(result[name], memory)


def twice_at_once(side: Side) -> Reading:
    """The total of two runs that compete for the same cores."""
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda _: side(), range(2))
    return Reading(first.value + second.value, first.mebibytes + second.mebibytes)


def with_flags(side: Callable[..., Reading], *settings: tuple[str, ...]) -> dict[str, Side]:
    return {" ".join(flags): partial(side, *flags) for flags in settings}


def words(count: int, seed: int = 0) -> str:
    """Text of one token per word."""
    return " ".join(random.Random(seed).choices(WORDS, k=count))


class Bench:
    def __init__(self, options: argparse.Namespace, scratch: Path) -> None:
        self.options, self.scratch = options, scratch
        found, _ = run(options.rotary, "inspect", "-m", options.model, "--json")
        self.folder = Path(found["folder"])

    def rotary(self, verb: str, *flags: object) -> tuple[Any, float]:
        model = [] if "-m" in flags else ["-m", self.folder]
        common = [*model, "--threads", self.options.threads, "--json"]
        simd = ["--simd", self.options.simd] if self.options.simd else []
        return run(self.options.rotary, verb, *common, *simd, *flags)

    def generate(self, prompts: list[str], new: int, *flags: object) -> tuple[list[Any], float]:
        with tempfile.TemporaryDirectory(dir=self.scratch) as folder:
            path = Path(folder) / "prompts.jsonl"
            path.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
            plain = ["--raw", "--ignore-eos", "--no-speculate"]
            result, memory = self.rotary("generate", *plain, "--prompts", path, "-n", new, *flags)
        return result["results"], memory

    def decode(self, *flags: object, rows: int = 1, tokens: int = 256, after: int = 4) -> Reading:
        results, memory = self.generate([words(after + row) for row in range(rows)], tokens + 1, *flags)
        return Reading(results[-1]["decode_tokens_per_second"], memory)

    def prefill(self, tokens: int, *flags: object) -> Reading:
        """As for PyTorch: a short prompt to warm up, and then the median of three, or one long one."""
        prompts = [words(32)] + [words(tokens, seed) for seed in range(1, 4 if tokens <= 1024 else 2)]
        results, memory = self.generate(prompts, 1, "--batch-size", 1, *flags)
        return Reading(statistics.median(result["prefill_tokens_per_second"] for result in results[1:]), memory)

    def start(self) -> Reading:
        began = time.perf_counter()
        _, memory = self.rotary("generate", "--raw", "-p", words(4), "-n", 1)
        return Reading(1000 * (time.perf_counter() - began), memory)

    def train(self, *flags: object, tokens: int = 256) -> Reading:
        with tempfile.TemporaryDirectory(dir=self.scratch) as folder:
            data, out = Path(folder) / "text.txt", Path(folder) / "run"
            data.write_text(words(tokens * 12 + 1))
            shape = ["--batch-size", 2, "--seq-len", tokens, "--steps", 6, "--valid-fraction", 0]
            _, memory = self.rotary("finetune", "--data", data, "--out", out, *shape, *flags)
            steps = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
        return Reading(statistics.median(step["tokens_per_second"] for step in steps[2:]), memory)

    def gguf(self, kind: str) -> Path:
        path = (self.options.keep or self.scratch) / f"{Path(self.options.model).name}-{kind}.gguf"
        if not path.exists():
            convert = [sys.executable, HERE / "to_gguf.py", self.folder, path, kind]
            subprocess.run(convert, check=True, stderr=subprocess.DEVNULL)
        return path

    def on_gguf(self, side: Callable[..., Reading], kind: str) -> Reading:
        return side("-m", self.gguf(kind))

    def llama_once(self, job: str, kind: str, attention: str, tokens: int) -> Reading:
        script, path = HERE / "llama_peer.py", self.gguf(kind)
        value, memory = field("value", sys.executable, script, job, path, attention, tokens, self.options.threads)
        return Reading(1000 * value if job == "start" else value, memory)

    def llama(self, job: str, tokens: int, kinds: tuple[str, ...] = ("F16", "BF16")) -> dict[str, Side]:
        settings = [(kind, attention) for kind in kinds for attention in ("flash", "plain")]
        return {f"llama.cpp {k}, {a}": partial(self.llama_once, job, k, a, tokens) for k, a in settings}

    def torch(self, job: str, tokens: int, *cheaper: str) -> dict[str, Side]:
        """In f32, and in the `cheaper` types unless it is held to an instruction set that emulates them."""
        settings = ["float32", *([] if self.options.simd else cheaper)]
        if job in ("lora", "full") and self.options.compile:
            settings.append(f"{settings[-1]}, compiled")
        sides: dict[str, Side] = {}
        for setting in settings:
            command = [sys.executable, HERE / "torch_peer.py", job, self.folder, setting, tokens, self.options.threads]
            command.append(self.options.torch_device)
            sides[f"{'PEFT' if job == 'lora' else 'PyTorch'} {setting}"] = partial(field, "value", *command)
        return sides

    def int8_peer(self, program: str, job: str, tokens: int) -> dict[str, Side]:
        converted = (self.options.keep or self.scratch) / f"{Path(self.options.model).name}-{program}"
        sides: dict[str, Side] = {}
        for setting in INT8_PEERS[program]:
            if not (self.options.simd and setting == "bf16"):
                command = [sys.executable, HERE / "int8_peer.py", program, setting, job, self.folder, converted, tokens]
                sides[f"{program} {setting}"] = partial(field, "value", *command, self.options.threads)
        return sides

    def jobs(self) -> dict[str, Job]:
        rope = ["cargo", "bench", "--quiet", "--bench", "rope"]
        candle = ["cargo", "run", "--quiet", "--release", "--manifest-path", "benches/candle/Cargo.toml"]
        # A difference of a few percent shows only over many rounds, so they are short.
        short = partial(self.decode, tokens=48)
        floats = [(), ("--compute", "f32")] if self.options.f32 else [()]
        jobs = {
            "decode": Job({"": self.decode}, self.llama("decode", 256), memory=True),
            "decode-q8": Job({"": partial(self.decode, *Q8)}, self.llama("decode", 256, ("Q8_0",))),
            "decode-q4": Job({"": partial(self.decode, *Q4)}, self.llama("decode", 256, ("Q4_0",))),
            "decode-after-7800": Job(
                with_flags(partial(self.decode, tokens=128, after=7800), (), ("--cache-dtype", "q8")),
                self.llama("decode-after", 7800),
                memory=True,
            ),
            "prefill-16384": Job(
                with_flags(partial(self.prefill, 16384), ("--compute", "int8")),
                {"rotary, --compute f32": partial(self.prefill, 16384, "--compute", "f32")},
            ),
            "decode-torch": Job({"": self.decode}, self.torch("decode", 256, "bfloat16")),
            "decode-8-prompts": Job({"": partial(self.decode, rows=8)}, {"rotary, 1 prompt": self.decode}),
            "decode-top-p": Job({"": partial(short, "--top-p", 0.9, "--seed", 1)}, {"rotary, greedy": short}),
            "first-token": Job({"": self.start}, self.llama("start", 256), "ms"),
            "full": Job(
                with_flags(partial(self.train, "--full"), *floats), self.torch("full", 256, "autocast"), memory=True
            ),
            "lora": Job(with_flags(self.train, *floats), self.torch("lora", 256, "autocast", "bfloat16"), memory=True),
        }
        for tokens in (512, 4096):
            ours = partial(self.prefill, tokens)
            torch = self.torch("prefill", tokens, "bfloat16")
            jobs[f"prefill-{tokens}"] = Job(with_flags(ours, *floats), self.llama("prefill", tokens) | torch)
            jobs[f"prefill-{tokens}-torch"] = Job(with_flags(ours, *floats), torch)
            jobs[f"prefill-{tokens}-q8"] = Job(
                {"": partial(ours, *Q8)}, self.llama("prefill", tokens, ("Q8_0",)) | torch
            )
            jobs[f"prefill-{tokens}-q4"] = Job(
                {"": partial(ours, *Q4)}, self.llama("prefill", tokens, ("Q4_0",)) | torch
            )
        for name, side, tokens in [
            ("decode", partial(self.decode, *Q8, tokens=64), 64),
            ("prefill", partial(self.prefill, 512, *Q8), 512),
        ]:
            peers = self.llama(name, tokens, ("Q8_0",)) | self.torch(name, tokens, "bfloat16")
            for program in INT8_PEERS:
                peers |= self.int8_peer(program, name, tokens)
            jobs[f"{name}-int8"] = Job({"": side}, peers, memory=True)
        for kind in ("Q8_0", "Q4_K_M"):
            for name, side, tokens in [
                ("decode", partial(self.decode, tokens=128), 128),
                ("prefill", partial(self.prefill, 512), 512),
            ]:
                ours = partial(self.on_gguf, side, kind)
                jobs[f"{name}-{kind}"] = Job({"": ours}, self.llama(name, tokens, (kind,)), memory=True)
        for name, alone in {"decode": self.decode, "lora": self.train}.items():
            jobs[f"{name}-two-runs"] = Job({"": partial(twice_at_once, alone)}, {"rotary, one run": alone})
        for name in ("interleaved", "half_split"):
            peer: dict[str, Side] = {"candle-nn": partial(field, name, *candle)}
            jobs[f"rope-{name}".replace("_", "-")] = Job({"": partial(field, name, *rope)}, peer, "ms")
        burn: dict[str, Side] = {"Burn": partial(field, "burn", *rope)}
        jobs["rope-burn"] = Job({"": partial(field, "interleaved", *rope)}, burn, "ms")
        return jobs


def speed(reading: Reading, job: Job) -> float:
    return 1 / reading.value if job.unit == "ms" else reading.value


def median(readings: list[Reading]) -> Reading:
    return Reading(*map(statistics.median, zip(*readings, strict=True)))


def programs(job: Job) -> list[list[str]]:
    """The settings of each peer, whose name is their first word."""
    return [list(settings) for _, settings in groupby(job.peers, key=lambda setting: setting.split()[0])]


def take_turns(name: str, job: Job, rounds: int) -> dict[str, list[Reading]]:
    """The readings of each side that ran in every round."""
    sides = job.ours | job.peers
    readings = {side: [measure()] for side, measure in sides.items()}
    print(name, {side: round(first.value, 1) for side, [first] in readings.items()}, file=sys.stderr)
    for program in programs(job):
        fastest = max(speed(readings[peer][0], job) for peer in program)
        for peer in program:
            if speed(readings[peer][0], job) < FAR_BEHIND * fastest:
                del readings[peer]
    for _ in range(rounds - 1):
        for side, earlier in readings.items():
            earlier.append(sides[side]())
    return readings


def rows(name: str, job: Job, rounds: int) -> Iterator[str]:
    readings = take_turns(name, job, rounds)
    for flags, program in product(job.ours, programs(job)):
        best = max(readings.keys() & program, key=lambda peer: speed(median(readings[peer]), job))
        peer = median(readings[best])
        ours = median(readings[flags])
        ratios = [speed(a, job) / speed(b, job) for a, b in zip(readings[flags], readings[best], strict=True)]
        memory = f"{ours.mebibytes:.0f} / {peer.mebibytes:.0f} MiB = {ours.mebibytes / peer.mebibytes:.2f}x"
        cells = [
            f"{name} {flags}".strip(),
            f"{ours.value:.1f} {job.unit}",
            f"{peer.value:.1f} ({best})",
            f"{speed(ours, job) / speed(peer, job):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})",
            memory if job.memory else "",
        ]
        yield f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", help="rows to measure (default: all)")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--rotary", type=lambda path: Path(path).resolve(), default=ROOT / "target/release/rotary")
    parser.add_argument("--simd", choices=HELD_TO, help="hold rotary, and the peers that allow it, to these")
    parser.add_argument("--f32", action="store_true", help="also time rotary with --compute f32")
    parser.add_argument("--no-compile", dest="compile", action="store_false", help="leave out torch.compile")
    parser.add_argument("--keep", type=lambda path: Path(path).resolve(), help="a folder for the peers' model files")
    parser.set_defaults(torch_device="cpu")
    options = parser.parse_args()
    os.environ["RAYON_NUM_THREADS"] = str(options.threads)
    os.environ.update(HELD_TO.get(options.simd, {}))
    with tempfile.TemporaryDirectory() as scratch:
        jobs = Bench(options, Path(scratch)).jobs()
        if unknown := set(options.jobs) - set(jobs):
            parser.error(f"no job {', '.join(unknown)}; there are {', '.join(jobs)}")
        print("| Job | rotary | Best peer setting | Speed ratio | Peak memory |\n|---|---|---|---|---|")
        for name in options.jobs or jobs:
            print(*rows(name, jobs[name], options.rounds), sep="\n", flush=True)


if __name__ == "__main__":
    main()
