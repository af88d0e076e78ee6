"""One llama.cpp measurement, printed as JSON. It calls the C API, so no Python runs inside a timed step."""

import ctypes
import json
import sys
import time
from typing import Any

import llama_cpp as api

SEQUENCES = 8
WARM_UP = 4
# The tokens that `decode-after` writes after its prompt.
AFTER_PROMPT = 128


def feed(context: Any, tokens: list[int]) -> None:
    for start in range(0, len(tokens), 2048):
        part = tokens[start : start + 2048]
        array = (api.llama_token * len(part))(*part)
        if api.llama_decode(context, api.llama_batch_get_one(array, len(part))) != 0:
            raise RuntimeError("llama_decode failed")
    api.llama_get_logits(context)


def decode_batch(context: Any, steps: int) -> float:
    """Tokens per second for SEQUENCES sequences together, with the logits of each."""
    batch = api.llama_batch_init(SEQUENCES, 0, 1)
    batch.n_tokens = SEQUENCES
    began = 0.0
    for step in range(-WARM_UP, steps):
        if step == 0:
            began = time.perf_counter()
        for row in range(SEQUENCES):
            batch.token[row] = 200 + step + row
            batch.pos[row] = WARM_UP + step
            batch.n_seq_id[row] = 1
            batch.seq_id[row][0] = row
            batch.logits[row] = True
        if api.llama_decode(context, batch) != 0:
            raise RuntimeError("llama_decode failed")
        api.llama_get_logits(context)
    return SEQUENCES * steps / (time.perf_counter() - began)


def measure(job: str, path: str, flash: bool, tokens: int, threads: int) -> float:
    """Tokens per second for `decode`, `decode-after`, `batch` and `prefill`, and seconds for `start`."""
    began = time.perf_counter()
    api.llama_backend_init()
    model = api.llama_model_load_from_file(path.encode(), api.llama_model_default_params())
    settings = api.llama_context_default_params()
    settings.n_ctx, settings.n_threads, settings.n_threads_batch = tokens + 64, threads, threads
    settings.flash_attn_type = int(flash)
    if job == "decode-after":
        settings.n_ctx += AFTER_PROMPT
    if job == "batch":
        settings.n_seq_max = SEQUENCES
        settings.n_ctx *= SEQUENCES
        return decode_batch(api.llama_init_from_model(model, settings), tokens)
    context = api.llama_init_from_model(model, settings)
    feed(context, list(range(100, 104)))
    if job == "start":
        return time.perf_counter() - began
    if job == "decode-after":
        feed(context, list(range(100, 100 + tokens)))
        tokens = AFTER_PROMPT
    if job == "prefill":
        feed(context, list(range(100, 150)))
        api.llama_memory_clear(api.llama_get_memory(context), ctypes.c_bool(True))
    began = time.perf_counter()
    for part in [list(range(100, 100 + tokens))] if job == "prefill" else [[100 + i] for i in range(tokens)]:
        feed(context, part)
    return tokens / (time.perf_counter() - began)


if __name__ == "__main__":
    job, path, attention, tokens, threads = sys.argv[1:]
    print(json.dumps({"value": measure(job, path, attention == "flash", int(tokens), int(threads))}))
