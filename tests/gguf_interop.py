"""Checks GGUF against llama.cpp itself: python tests/gguf_interop.py ROTARY LLAMA_BIN [MODEL_FLAGS ...]

LLAMA_BIN is the folder of llama-server. With no more flags, it exports a small random model of each
family, tokenizer and scaling. With flags such as `--adapter runs/captain`, it checks that model alone.
"""

import json
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

# isort: split
# PyTorch is imported first, so that it finds the C++ runtime that it was built with.
import gguf

Json = dict[str, Any]
Ask = Callable[[str, Json], Any]

ROTARY = Path(sys.argv[1]).resolve()
LLAMA_BIN = Path(sys.argv[2]).resolve()
HARBOUR = (Path(__file__).parent.parent / "examples/data/harbour.txt").read_text()
TOLERANCE = 0.03
AWKWARD = [
    " The keeper's boat, I'LL say, isn't here",
    "tabs\tand  spaces   \n\n  indented\r\nend ",
    "1234567 + 3.14 = x2; ½ ²",
    "Café é 日本語 Привет 🦀👩‍🚀",
    "a<|turn|>b <|end|> c<tool>d",
    "...!!!  ?\n/path/to --flag='x'",
]
SPECIAL = ["<unk>", "<s>", "</s>", "<|turn|>", "<|end|>", "<|stop|>"]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|stop|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
SIZES = {
    "vocab_size": 520,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "initializer_range": 0.12,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": None,
}
BIASES = {"attention_bias": True, "mlp_bias": True}
GEMMA = {"num_hidden_layers": 7, "head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 8}
GRANITE = {"embedding_multiplier": 3.0, "attention_multiplier": 0.2, "residual_multiplier": 0.4, "logits_scaling": 1.7}
LONG_ROPE = {"type": "longrope", "short_factor": [1.0, 1.1, 1.3, 1.7], "long_factor": [1.2, 2.0, 3.5, 6.0]}
PHI = {"partial_rotary_factor": 0.5, "rope_scaling": LONG_ROPE, "original_max_position_embeddings": 512}
GRANITE4 = {"layer_types": ["attention"] * 2, "num_local_experts": 0, "position_embedding_type": "rope"}
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 16, "rope_theta": 1e4}
MINISTRAL = {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3}}
QWEN35 = {
    "num_hidden_layers": 4,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
GEMMA4 = {
    "num_hidden_layers": 5,
    "layer_types": [f"{kind}_attention" for kind in ("sliding", "sliding", "full", "sliding", "full")],
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": 8,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 32,
    "vocab_size_per_layer_input": 520,
    "final_logit_softcapping": 5.0,
}
SCALE = "--rope-scale 4 --rope-scaling"
# The family, its tokenizer, changes to its config, and the flags of each export.
CASES: list[tuple[str, str, Json, list[str]]] = [
    ("llama", "llama-bpe", BIASES, ["", *(f"{SCALE} {kind}" for kind in ("linear", "ntk", "yarn", "llama3"))]),
    ("llama", "smollm", {"rope_scaling": {"type": "yarn", "factor": 2.0, "attention_factor": 1.3}}, [""]),
    ("mistral", "sentencepiece", {"sliding_window": None, "head_dim": 8}, [""]),
    ("qwen2", "qwen2", {"tie_word_embeddings": True}, ["", f"{SCALE} yarn"]),
    ("qwen3", "qwen2", {"head_dim": 32}, [""]),
    ("smollm3", "llama-bpe", {"num_hidden_layers": 5}, [""]),
    ("phi3", "sentencepiece", PHI | {"max_position_embeddings": 2048}, [""]),
    ("gemma3_text", "no-prefix", GEMMA, ["", f"{SCALE} linear", f"{SCALE} yarn"]),
    ("olmo2", "dbrx", {"tie_word_embeddings": True}, [""]),
    ("granite", "gpt-2", GRANITE | BIASES, ["", f"{SCALE} llama3"]),
    ("granitemoehybrid", "dbrx", GRANITE | GRANITE4 | {"shared_intermediate_size": 160}, [""]),
    ("ministral3", "llama-bpe", MINISTRAL | {"head_dim": 32}, ["", f"{SCALE} yarn", f"{SCALE} linear"]),
    ("lfm2", "llama-bpe", {"num_hidden_layers": 3, "full_attn_idxs": [1]}, ["", f"{SCALE} yarn"]),
    ("qwen3_5_text", "qwen35", QWEN35, ["", f"{SCALE} yarn"]),
    ("gemma4_text", "no-prefix", GEMMA4, ["", f"{SCALE} linear"]),
]


def byte_level(kind: str) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE(ignore_merges=kind == "llama-bpe"))
    steps = [pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=kind in ("gpt-2", "smollm"))]
    if kind == "smollm":
        steps.insert(0, pre_tokenizers.Digits(individual_digits=True))
    elif kind != "gpt-2":
        pattern = WORDS.replace("DIGITS", r"\p{N}" if kind.startswith("qwen") else r"\p{N}{1,3}")
        if kind == "qwen35":
            pattern = pattern.replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(r"\s\p{L}", r"\s\p{L}\p{M}")
        steps.insert(0, pre_tokenizers.Split(Regex(pattern), "isolated"))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=500, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([HARBOUR, *AWKWARD[:3] * 50], trainer)
    return tokenizer


def sentencepiece(prefix: bool) -> Tokenizer:
    """As transformers converts one: every way to join two tokens is a merge."""
    learned = Tokenizer(models.BPE())
    learned.pre_tokenizer = pre_tokenizers.Metaspace()
    learned.train_from_iterator(HARBOUR.splitlines(), trainers.BpeTrainer(vocab_size=230, show_progress=False))
    pieces = sorted(learned.get_vocab(), key=learned.token_to_id)
    pairs = [(piece[:at], piece[at:]) for piece in pieces for at in range(len(piece) - 1, 0, -1)]
    merges = [pair for pair in pairs if set(pair) <= set(pieces)]
    pieces = [*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    tokenizer = Tokenizer(models.BPE({piece: id for id, piece in enumerate(pieces)}, merges, byte_fallback=True))
    tokenizer.add_special_tokens(SPECIAL)
    steps = [normalizers.Prepend("▁")] if prefix else []
    tokenizer.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    return tokenizer


@torch.no_grad()
def make_model(folder: Path, family: str, kind: str, changes: Json) -> None:
    is_sentencepiece = kind in ("sentencepiece", "no-prefix")
    tokenizer = sentencepiece(kind == "sentencepiece") if is_sentencepiece else byte_level(kind)
    tokenizer.add_tokens([transformers.AddedToken("<tool>", normalized=False)])
    if is_sentencepiece or kind == "llama-bpe":
        tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    wrapped = PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )
    wrapped.save_pretrained(folder)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SIZES | changes))
    for name, values in model.state_dict().items():
        if values.ndim == 1:
            values += 0.2 * torch.randn_like(values)
        # Slow decays let a delta net's state matter. Gemma 4's unscaled scores would magnify the rounding to f16.
        if "A_log" in name:
            values -= 4
        elif family == "gemma4_text" and "q_norm" in name:
            values *= 0.25
    model.save_pretrained(folder)


def rotary(*arguments: object) -> Any:
    command = [str(word) for word in (ROTARY, *arguments, "--json", "--backend", "flex")]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@contextmanager
def llama_server(model: Path) -> Iterator[Ask]:
    """llama.cpp on the loopback, with an f32 cache."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(path: str, body: Json) -> Any:
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"http://127.0.0.1:{port}/{path}", json.dumps(body).encode(), headers)
        return json.load(opener.open(request))

    flags = f"--host 127.0.0.1 --port {port} -c 512 -np 1 -ngl 0 -fa off -ctk f32 -ctv f32 --jinja"
    # The server aborts where its prompt cache would have to rewind a recurrent state.
    flags += " --no-cache-prompt"
    log = model.with_suffix(".log")
    with log.open("w") as output:
        server = subprocess.Popen(
            [LLAMA_BIN / "llama-server", "-m", model, *flags.split()], stdout=output, stderr=output
        )
    try:
        deadline = time.monotonic() + 120
        while True:
            assert server.poll() is None and time.monotonic() < deadline, log.read_text(errors="replace")
            try:
                ask("tokenize", {"content": "a"})
                break
            except OSError:
                time.sleep(0.05)
        yield ask
    finally:
        server.kill()
        server.wait()


def llama_log_prob(ask: Ask, context: list[int], token: int) -> float:
    # The server holds back a token that is part of a character, so it is made to choose a whole one.
    whole = ask("tokenize", {"content": "a"})["tokens"][0]
    settings = {"n_predict": 1, "n_probs": 2000, "logit_bias": [[whole, 100]], "temperature": 0}
    found = ask("completion", {"prompt": context, **settings})["completion_probabilities"][0]["top_logprobs"]
    return next((entry["logprob"] for entry in found if entry["id"] == token), float("nan"))


def check_tokens(ask: Ask, folder: Path, sources: list[list[object]]) -> None:
    prompts = folder / "prompts.jsonl"
    prompts.write_text("".join(json.dumps({"prompt": text}) + "\n" for text in AWKWARD))
    expected = [ask("tokenize", {"content": text, "add_special": True})["tokens"] for text in AWKWARD]
    for flags in sources:
        results = rotary("generate", *flags, "--prompts", prompts, "--raw", "-n", 1)["results"]
        assert [result["prompt_tokens"] for result in results] == expected, (flags, results, expected)


def check_scores(ask: Ask, folder: Path, sources: list[list[object]]) -> float:
    text = folder / "text.txt"
    text.write_text(" ".join(HARBOUR.split()[:50]))
    ids = ask("tokenize", {"content": text.read_text(), "add_special": True})["tokens"]
    expected = torch.tensor([llama_log_prob(ask, ids[:at], ids[at]) for at in range(1, len(ids))])
    # A real model's rarest tokens are past the end of the server's list.
    listed = ~expected.isnan()
    assert listed.float().mean() > 0.8
    worst = 0.0
    for flags in sources:
        found = torch.tensor(rotary("perplexity", *flags, "--data", text, "--seq-len", 512, "--per-token")["logprobs"])
        torch.testing.assert_close(found[listed], expected[listed], atol=TOLERANCE, rtol=0)
        worst = max(worst, float((found - expected)[listed].abs().max()))
    return worst


def check_chat(ask: Ask, flags: list[object], is_trained: bool) -> None:
    """The same prompt, with no doubled start token. A trained model must also give the same answer, and stop."""
    question = "Why is the sea salty?"
    ours = rotary("generate", *flags, "-p", question, "--temperature", 0, "-n", 300 if is_trained else 1)
    messages = [{"role": "user", "content": question}]
    prompt = ask("apply-template", {"messages": messages})["prompt"]
    assert ask("tokenize", {"content": prompt, "add_special": True})["tokens"] == ours["prompt_tokens"], prompt
    if is_trained:
        theirs = ask("v1/chat/completions", {"messages": messages, "temperature": 0, "max_tokens": 300})["choices"][0]
        assert (theirs["message"]["content"], theirs["finish_reason"]) == (ours["text"], "stop"), (theirs, ours)
    else:
        for end in ("<|stop|>", "</s>"):
            forced = ask("completion", {"prompt": prompt, "n_predict": 5, "logit_bias": [[SPECIAL.index(end), 100]]})
            assert forced["stop_type"] == "eos", forced


def check_export(folder: Path, flags: list[object], is_trained: bool = False) -> float:
    """llama.cpp against the model that was exported, and against the file as we read it."""
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        out = Path(scratch) / "model.gguf"
        rotary("export", *flags, "--out", out)
        with llama_server(out) as ask:
            check_tokens(ask, folder, [flags, ["-m", out]])
            check_chat(ask, flags, is_trained)
            return check_scores(ask, folder, [flags, ["-m", out]])


def check_quantized_exports(folder: Path, model: Path) -> None:
    """The blocks are, byte for byte, those that the gguf package makes of the same weights."""
    exact = {name: tensor.numpy() for name, tensor in AutoModelForCausalLM.from_pretrained(model).state_dict().items()}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, 2)
    by_own_name = {names.get_name(name, try_suffixes=[".weight"]): values for name, values in exact.items()}
    for kind, matrix_types in [("bf16", {"BF16"}), ("q8_0", {"Q8_0"}), ("q4_0", {"Q4_0", "Q8_0"})]:
        out = folder / f"{kind}.gguf"
        rotary("export", "-m", model, "--out", out, "--type", kind)
        tensors = gguf.GGUFReader(out).tensors
        assert {tensor.tensor_type.name for tensor in tensors} == {"F32", *matrix_types}
        for tensor in tensors:
            expected = gguf.quantize(by_own_name[tensor.name], tensor.tensor_type)
            assert tensor.data.tobytes() == expected.tobytes(), (kind, tensor.name)
        with llama_server(out) as ask:
            check_tokens(ask, folder, [["-m", out]])


def check_remembered_format(folder: Path, model: Path) -> None:
    """llama.cpp adds the system turn and the prompt's format that the model was trained with."""
    remembered = {"version": 1, "system": 'Say "aye".', "prompt": "Sea: {Bearing}\nAnswer:"}
    (model / "rotary_data.json").write_text(json.dumps(remembered))
    out = folder / "formatted.gguf"
    rotary("export", "-m", model, "--out", out)
    with llama_server(out) as ask:
        check_chat(ask, ["-m", model], is_trained=False)


def check_trained_models(folder: Path) -> None:
    (folder / "harbour.txt").write_text(HARBOUR)
    (folder / "small.toml").write_text("[model]\nlayers = 2\nwidth = 32\nheads = 4\ninit_std = 0.1\n")
    for index, flags in enumerate([[], ["--tokenizer", "bpe:400"]]):
        run, out = folder / f"run-{index}", folder / f"run-{index}.gguf"
        data = ["--config", folder / "small.toml", "--data", folder / "harbour.txt", "--seq-len", 512]
        rotary("train", *data, *flags, "--steps", 1, "--batch-size", 1, "--valid-fraction", 0, "--out", run)
        rotary("export", "-m", run, "--out", out)
        with llama_server(out) as ask:
            check_tokens(ask, folder, [["-m", run], ["-m", out]])
            print(f"{check_scores(ask, folder, [['-m', run], ['-m', out]]):.1e}  train {' '.join(flags)}", flush=True)


def main() -> None:
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        if sys.argv[3:]:
            print(f"{check_export(folder, list(sys.argv[3:]), is_trained=True):.1e}")
            return
        for family, tokenizer, changes, exports in CASES:
            model = folder / f"{family}-{tokenizer}"
            make_model(model, family, tokenizer, changes)
            for flags in exports:
                worst = check_export(folder, ["-m", model, *flags.split()])
                print(f"{worst:.1e}  {family}, {tokenizer} {flags}", flush=True)
        check_quantized_exports(folder, folder / "qwen3-qwen2")
        check_remembered_format(folder, folder / "llama-llama-bpe")
        check_trained_models(folder)


if __name__ == "__main__":
    main()
