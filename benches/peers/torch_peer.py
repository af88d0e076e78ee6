"""One transformers or PEFT measurement in tokens per second, printed as JSON. It uses SDPA and fused AdamW.

The type is float32, bfloat16 for the weights too, or autocast for f32 weights with bf16 matmuls. After it,
", compiled" asks for torch.compile, on each block and on the loss.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from transformers import AutoModelForCausalLM


def median_seconds(work: Callable[[], object], count: int) -> float:
    seconds = []
    for _ in range(count):
        began = time.perf_counter()
        work()
        if torch.accelerator.is_available():
            torch.accelerator.synchronize()
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds)


def infer(model: Any, job: str, tokens: int) -> float:
    ids = torch.arange(100, 100 + tokens, device=model.device)[None] % model.config.vocab_size
    with torch.inference_mode():
        model(ids[:, :32], logits_to_keep=1)
        if job == "prefill":
            return tokens / median_seconds(lambda: model(ids, logits_to_keep=1), 3 if tokens <= 1024 else 1)
        cache = model(ids[:, :4], logits_to_keep=1).past_key_values
        steps = [ids[:, i : i + 1] for i in range(tokens)]
        return tokens / median_seconds(lambda: [model(step, past_key_values=cache) for step in steps], 1)


def train(model: Any, job: str, tokens: int, autocast: bool, compiled: bool) -> float:
    blocks = model.model.layers
    if compiled:
        model.loss_function = torch.compile(model.loss_function)
    if job == "lora":
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    if compiled:
        for block in blocks:
            block.compile()
    model.train()
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, lr=1e-5, fused=True)
    ids = torch.randint(model.config.vocab_size, (2, tokens), device=model.device)

    def step() -> None:
        with torch.autocast(model.device.type, torch.bfloat16, enabled=autocast):
            loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    median_seconds(step, 2)
    return 2 * tokens / median_seconds(step, 4)


if __name__ == "__main__":
    job, folder, setting, tokens, threads, device = sys.argv[1:]
    dtype, _, compiled = setting.partition(", ")
    torch.set_num_threads(int(threads))
    stored = torch.bfloat16 if dtype == "bfloat16" else torch.float32
    loaded = AutoModelForCausalLM.from_pretrained(folder, dtype=stored, attn_implementation="sdpa").to(device)
    if job in ("full", "lora"):
        value = train(loaded, job, int(tokens), autocast=dtype == "autocast", compiled=bool(compiled))
    else:
        value = infer(loaded, job, int(tokens))
    print(json.dumps({"value": value}))
