"""Checks that transformers and PEFT open what rotary writes, and score it alike: python tests/interop.py ROTARY

Run `cargo test` first, which leaves the folders that the library wrote.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from peft import PeftModel
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

FIXTURES = Path(__file__).parent / "fixtures"
ROTARY = Path(sys.argv[1]).resolve()
TEXT = "the user says yes to the sea, and then the salt says no: é 日本\n" * 2
CHAT = [{"role": "user", "content": "say yes"}]
STEPS = "--steps 3 --lr 0.01 --valid-fraction 0"
# What rotary runs, and the base if the result is an adapter.
CASES = [
    (f"train --config small.toml --data text.txt {STEPS} --chat-template plain", None),
    (f"train --config small.toml --data text.txt {STEPS} --tokenizer bpe:270 --rope-base 500 --save-dtype f16", None),
    (f"train --config small.toml --data chats.jsonl {STEPS} --tokenizer chat --seq-len 64", None),
    (f"finetune -m chat --data chats.jsonl {STEPS} --full", None),
    (f"finetune -m qwen3 --data chats.jsonl {STEPS} --full --seq-len 64 --rope-scaling yarn --rope-scale 4", None),
    (f"finetune -m chat --data chats.jsonl {STEPS}", "chat"),
    (f"finetune -m phi3 --data text.txt {STEPS} --rslora --lora-rank 4 --lora-targets qkv_proj,gate_up_proj", "phi3"),
    ("merge --adapter out-5 --save-dtype bf16", None),
    ("merge --adapter out-6 --rope-scaling ntk --rope-scale 2", None),
    *((f"merge -m qwen3 --rope-scaling {kind} --rope-scale 4", None) for kind in ("linear", "dynamic", "llama3")),
    (f"finetune -m gemma3 --data chats.jsonl {STEPS} --seq-len 64", "gemma3"),
    (f"finetune -m gemma3 --data text.txt {STEPS} --full --rope-scaling yarn --rope-scale 4", None),
    (f"finetune -m olmo2 --data text.txt {STEPS} --full", None),
    (f"finetune -m granite --data text.txt {STEPS} --recompute", "granite"),
    (f"finetune -m qwen3 --data chats.jsonl {STEPS} --lora-tokens 3,4 --recompute --seq-len 64", "qwen3"),
    (f"finetune -m granite4 --data text.txt {STEPS} --full", None),
    (f"finetune -m lfm2 --data chats.jsonl {STEPS} --full --seq-len 64 --rope-scaling yarn --rope-scale 4", None),
    (f"finetune -m ministral3 --data text.txt {STEPS} --full --rope-scaling yarn --rope-scale 8", None),
    (f"finetune -m ministral3 --data chats.jsonl {STEPS} --lora-tokens 3,4 --seq-len 64", "ministral3"),
    (f"finetune -m qwen3_5 --data text.txt {STEPS} --full --recompute --rope-scaling yarn --rope-scale 4", None),
    (f"finetune -m qwen3_5 --data chats.jsonl {STEPS} --lora-targets in_proj_qkv,v_proj --seq-len 64", "qwen3_5"),
    (f"finetune -m gemma4 --data text.txt {STEPS} --full --rope-base 900 --save-dtype bf16", None),
    (f"finetune -m gemma4 --data chats.jsonl {STEPS} --recompute --seq-len 64", "gemma4"),
]


def rotary(folder: Path, line: str, *more: str) -> Any:
    command = [str(ROTARY), *line.split(), *more, "--json", "--backend", "flex"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def open_model(folder: Path | str) -> Any:
    """With its towers, if it has any. No tensor may be missing or left over."""
    is_wrapped = hasattr(AutoConfig.from_pretrained(folder), "text_config")
    auto = AutoModelForImageTextToText if is_wrapped else AutoModelForCausalLM
    model, info = auto.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(info.values()), info
    return model


def prepare(folder: Path) -> None:
    """Some families, each with enough rows for the byte-level tokenizer."""
    families = ("qwen3", "phi3", "gemma3", "olmo2", "granite", "granite4", "lfm2", "ministral3", "qwen3_5", "gemma4")
    for name in ("chat", *families):
        model = open_model(FIXTURES / "models" / name)
        model.resize_token_embeddings(290, mean_resizing=False)
        model.save_pretrained(folder / name)
        shutil.copytree(FIXTURES / "tokenizers/byte-level", folder / name, dirs_exist_ok=True)
    shutil.copy(FIXTURES / "chats.jsonl", folder)
    (folder / "text.txt").write_text(TEXT)
    (folder / "small.toml").write_text("[model]\nlayers = 2\nwidth = 24\nheads = 4\nkey_heads = 2\ninit_std = 0.2\n")


@torch.no_grad()
def check(folder: Path, out: str, base: str | None) -> float:
    model = open_model(folder / (base or out))
    model = PeftModel.from_pretrained(model, folder / out) if base else model
    tokenizer, flags = (
        AutoTokenizer.from_pretrained(folder / (base or out)),
        f"--adapter {out}" if base else f"-m {out}",
    )
    ids = torch.tensor([tokenizer.encode(TEXT, truncation=False, padding=False)])
    expected = model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]
    found = rotary(folder, f"perplexity {flags} --data text.txt --seq-len 999 --per-token")["logprobs"]
    torch.testing.assert_close(torch.tensor(found), expected, atol=2e-3, rtol=0)
    if tokenizer.chat_template:
        prompt = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
        assert rotary(folder, f"generate {flags} -n 1 -p", "say yes")["prompt_tokens"] == prompt
    return float((torch.tensor(found) - expected).abs().max())


@torch.no_grad()
def check_library_output(folder: Path) -> None:
    """A folder that the Rust tests saved through the library, and left with their log-probabilities."""
    adapter = folder / "adapter_config.json"
    base = json.loads(adapter.read_text())["base_model_name_or_path"] if adapter.exists() else folder
    ids = torch.tensor([json.loads((FIXTURES / "tokens.json").read_text())])
    found = torch.tensor(json.loads((folder / "logprobs.json").read_text()))
    model = open_model(base)
    model = PeftModel.from_pretrained(model, folder) if adapter.exists() else model
    expected = model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]
    torch.testing.assert_close(found, expected, atol=2e-3, rtol=0, msg=lambda text: f"{folder.name}: {text}")


def main() -> None:
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    left = ROTARY.parent.parent / "tmp/interop"
    for saved in left.iterdir():
        check_library_output(saved)
    grown = AutoTokenizer.from_pretrained(left / "added-tokens")
    assert grown.encode("<new 39>", add_special_tokens=False) == [len(grown) - 1]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        prepare(folder)
        for index, (line, base) in enumerate(CASES):
            rotary(folder, f"{line} --out out-{index}")
            print(f"{check(folder, f'out-{index}', base):.1e}  {line}", flush=True)


if __name__ == "__main__":
    main()
