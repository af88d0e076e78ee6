"""Compares rotary with transformers (f32) on published models: python tests/parity.py ROTARY TEXT MODEL..."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

PROMPTS = ["Why is the sea salty?", "Write a line about a 🦀 in 日本.", "def fibonacci(n):"]
TOKENS, NEW = 1500, 64


def rotary(program: str, *flags: object) -> Any:
    return json.loads(subprocess.run([program, *map(str, flags), "--json"], check=True, capture_output=True).stdout)


@torch.no_grad()
def compare(program: str, text: Path, name: str) -> None:
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
        AutoTokenizer.from_pretrained(name),
    )
    ids = torch.tensor([tokenizer.encode(text.read_text(encoding="utf-8-sig")[: 20 * TOKENS])[:TOKENS]])
    expected = model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]
    window = ["--data", text, "--seq-len", TOKENS, "--max-windows", 1, "--per-token"]
    errors = [(torch.tensor(rotary(program, "perplexity", "-m", name, *window)["logprobs"]) - expected).abs().max()]
    for prompt in PROMPTS:
        inputs = tokenizer(prompt)
        if tokenizer.chat_template:
            inputs = tokenizer.apply_chat_template([{"role": "user", "content": prompt}], add_generation_prompt=True)
        ids = torch.tensor([inputs["input_ids"]])
        theirs = model.generate(
            ids, do_sample=False, max_new_tokens=NEW, output_logits=True, return_dict_in_generate=True
        )
        new = theirs.sequences[0, ids.shape[1] :]
        ours = rotary(program, "generate", "-m", name, "-p", prompt, "-n", NEW, "--temperature", 0, "--compute", "f32")
        assert (ours["prompt_tokens"], ours["tokens"]) == (ids[0].tolist(), new.tolist()), prompt
        assert ours["text"] == tokenizer.decode(new, skip_special_tokens=True)
        expected = torch.cat(theirs.logits).log_softmax(-1).gather(1, new[:, None])[:, 0]
        errors.append((torch.tensor(ours["logprobs"]) - expected).abs().max())
    print(f"{name}: the same greedy text, and log-probabilities within {max(errors):.1e}")
    assert max(errors) < 2e-3


if __name__ == "__main__":
    for model_name in sys.argv[3:]:
        compare(sys.argv[1], Path(sys.argv[2]), model_name)
