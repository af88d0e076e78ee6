"""One measurement of OpenVINO GenAI, ONNX Runtime GenAI or CTranslate2 on int8 weights, printed as JSON.

    int8_peer.py PROGRAM SETTING prefill|decode CHECKPOINT CONVERTED TOKENS THREADS

CONVERTED is a folder that the program's own converter fills from CHECKPOINT, unless it exists.
"""

import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy

# Writes this many tokens after a prompt.
Generate = Callable[[list[int], int], object]


def convert(program: str, checkpoint: str, out: Path) -> None:
    unfinished = str(out.with_name(f"{out.name}.part"))
    commands = {
        "openvino": [
            *["optimum.commands.optimum_cli", "export", "openvino", "-m", checkpoint],
            *["--task", "text-generation-with-past", "--weight-format", "int8", unfinished],
        ],
        "onnxruntime": [
            *["onnxruntime_genai.models.builder", "-i", checkpoint, "-o", unfinished, "-c", f"{unfinished}.cache"],
            *["-p", "int8", "-e", "cpu", "--extra_options", "accuracy_level=4", "block_size=64", "prune_lm_head=true"],
        ],
        "ctranslate2": [
            *["ctranslate2.converters.transformers", "--model", checkpoint, "--output_dir", unfinished],
            *["--quantization", "int8", "--force"],
        ],
    }
    # PyTorch is imported first, so that it finds the C++ runtime that it was built with.
    launch = "import runpy, sys, torch; runpy.run_module(sys.argv.pop(1), run_name='__main__')"
    subprocess.run([sys.executable, "-c", launch, *commands[program]], check=True, stdout=sys.stderr)
    Path(unfinished).rename(out)


def openvino(folder: Path, precision: str, threads: int) -> Generate:
    """With f32, OpenVINO quantizes the activations too. With bf16 it can use AMX."""
    import openvino
    import openvino_genai

    pipeline = openvino_genai.LLMPipeline(
        folder, "CPU", INFERENCE_NUM_THREADS=threads, INFERENCE_PRECISION_HINT=precision
    )
    return lambda prompt, count: pipeline.generate(
        openvino.Tensor(numpy.array([prompt], dtype=numpy.int64)), max_new_tokens=count, ignore_eos=True
    )


def onnxruntime(folder: Path, _: str, threads: int) -> Generate:
    import onnxruntime_genai

    config = onnxruntime_genai.Config(str(folder))
    config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}}))
    model = onnxruntime_genai.Model(config)

    def generate(prompt: list[int], count: int) -> None:
        settings = onnxruntime_genai.GeneratorParams(model)
        settings.set_search_options(min_length=len(prompt) + count, max_length=len(prompt) + count)
        generator = onnxruntime_genai.Generator(model, settings)
        generator.append_tokens(prompt)
        for _ in range(count):
            generator.generate_next_token()

    return generate


def ctranslate2(folder: Path, compute_type: str, threads: int) -> Generate:
    import ctranslate2

    generator = ctranslate2.Generator(str(folder), compute_type=compute_type, intra_threads=threads)
    vocabulary = json.loads((folder / "vocabulary.json").read_text())
    return lambda prompt, count: generator.generate_batch(
        [[vocabulary[token] for token in prompt]], min_length=count, max_length=count, include_prompt_in_result=False
    )


def measure(generate: Generate, job: str, tokens: int) -> float:
    def seconds(first: int, length: int, count: int) -> float:
        began = time.perf_counter()
        generate(list(range(first, first + length)), count)
        return time.perf_counter() - began

    # Each prompt starts differently, so that no prefix cache serves it.
    seconds(100, 32, 2)
    if job == "prefill":
        return tokens / statistics.median(seconds(first, tokens, 1) for first in (200, 300, 400))
    return tokens / (seconds(200, 4, tokens + 1) - seconds(300, 4, 1))


if __name__ == "__main__":
    program, setting, job, checkpoint, converted, tokens, threads = sys.argv[1:]
    if not Path(converted).exists():
        convert(program, checkpoint, Path(converted))
    load = {"openvino": openvino, "onnxruntime": onnxruntime, "ctranslate2": ctranslate2}[program]
    print(json.dumps({"value": measure(load(Path(converted), setting, int(threads)), job, int(tokens))}))
