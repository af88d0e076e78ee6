"""Holds rotary's prompts and targets against transformers, for the published chat templates that `trl` ships.

    pip install --no-deps trl==1.20.0
    python tests/templates.py target/release/rotary [--all]

Each template gets a tiny model whose tokenizer has the template's special tokens. For every answer of every
conversation below, the tokens before its targets must be transformers' prompt. The targets must be what transformers
renders next, through the token that ends the turn. Where its finished turn does not go on from its own prompt there is
no such text, and the targets must hold the answer and end with that token.
"""

import copy
import json
import re
import subprocess
import sys
import tempfile
from collections import Counter
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

Json = dict[str, Any]

ROTARY = Path(sys.argv[1]).resolve()
FOLDER = Path(str(distribution("trl").locate_file("trl/chat_templates")))
# The templates of models whose `model_type` rotary reads, and of their close kin.
OURS = re.compile(
    r"llama|mistral|qwen|smollm|phi|gemma(3|4|_training|$)|lfm2|olmo|granite|deepseek_r1_distill|nemotron"
)
MARKER = re.compile(
    r"<\|[\w▁]+\|>|<\uff5c[\w▁]+\uff5c>|<(?:start|end)_of_turn>|<\|\w+>|<\w+\|>|<\|\"\|>|\[/?[A-Z_]{4,}\]"
)
EOS = "</s>"


def turn(role: str, content: str, **more: Any) -> Json:
    return {"role": role, "content": content, **more}


ARGUMENTS = {"port": "Saint-Malo é", "days": 2, "exact": True, "depths": [1.5, None], "where": {"x": "it's"}}
PROPERTIES = {"port": {"type": "string", "description": "A name"}, "days": {"type": "integer", "enum": [1, 2]}}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["port"]}
TOOL = {"type": "function", "function": {"name": "tides", "description": "High <water>", "parameters": PARAMETERS}}
CALL = {"id": "abc123xyz", "type": "function", "function": {"name": "tides", "arguments": ARGUMENTS}}
ONE = [turn("user", "Sky?"), turn("assistant", "Blue.")]
THOUGHT = "<think>\nIt scatters.\n</think>\n\nBlue."
RECORDS: dict[str, Json] = {
    "one answer": {"messages": ONE},
    "system, three answers": {
        "messages": [
            turn("system", "Be brief."),
            *ONE,
            turn("user", " Blood?\n"),
            turn("assistant", "Red, é 日本"),
            turn("user", "Grass?"),
            turn("assistant", "Green."),
        ]
    },
    "inline reasoning": {"messages": [ONE[0], turn("assistant", THOUGHT), *ONE]},
    "reasoning_content": {"messages": [ONE[0], turn("assistant", "Blue.", reasoning_content="It scatters."), *ONE]},
    "no thinking": {"messages": [*ONE, *ONE], "chat_template_kwargs": {"enable_thinking": False}},
    "thinking": {
        "messages": [ONE[0], turn("assistant", "Blue.", reasoning_content="It scatters.")],
        "chat_template_kwargs": {"enable_thinking": True},
    },
    "tools": {
        "tools": [TOOL],
        "messages": [
            turn("user", "High tide?"),
            turn("assistant", "", tool_calls=[CALL]),
            turn("tool", '{"at": "06:40"}', tool_call_id="abc123xyz"),
            turn("assistant", "At dawn."),
            *ONE,
        ],
    },
}


def write_model(folder: Path, template: str) -> Any:
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    special = ["<s>", EOS, *sorted(set(MARKER.findall(template)))]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=900, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator([template, json.dumps(RECORDS), *["a\n\n"] * 99], trainer)
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token=EOS, chat_template=template
    )
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = LlamaConfig(vocab_size=len(tokenizer), bos_token_id=0, eos_token_id=1, **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return tokenizer


def as_expected(template: str, message: Json) -> Json:
    """A turn in the form that a family documents, where its template does not take the usual one."""
    has_own_tags = "<channel|>" in template or "[/THINK]" in template
    if has_own_tags and message["content"] == THOUGHT:
        message = turn("assistant", "Blue.", reasoning_content="It scatters.")
    if "[/THINK]" in template and "reasoning_content" not in template and "reasoning_content" in message:
        return turn("assistant", "[THINK]It scatters.[/THINK]Blue.")
    if "List of tools: " in template and "tool_calls" not in template and "tool_calls" in message:
        arguments = 'port="Saint-Malo é", days=2, exact=True, depths=[1.5, null], where={"x": "it\'s"}'
        return turn("assistant", f"<|tool_call_start|>[tides({arguments})]<|tool_call_end|>")
    return copy.deepcopy(message)


def render(tokenizer: Any, record: Json, count: int, prompt: bool) -> str:
    options = {"tools": record.get("tools"), **record.get("chat_template_kwargs", {})}
    messages = [as_expected(tokenizer.chat_template, message) for message in record["messages"][:count]]
    return str(tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=prompt, **options))


def stops(tokenizer: Any) -> list[str]:
    """The tokenizer's end token, and the first special token after an answer."""
    ending = render(tokenizer, {"messages": ONE}, 2, False).rpartition("Blue.")[2]
    found = re.search(f"{MARKER.pattern}|{EOS}", ending)
    # Gemma 4 stops for a tool's result with a token of its own.
    for_result = ["<|tool_response>"] if "<|tool_response>" in tokenizer.chat_template else []
    return [EOS, *([found.group()] if found else []), *for_result]


def answers_of(examples: list[Json]) -> list[tuple[list[int], list[int]]]:
    """The tokens before each run of targets, and that run."""
    found = []
    for example in examples:
        marks = "".join("1" if target else "0" for target in example["targets"])
        for run in re.finditer("1+", marks):
            found.append((example["tokens"][: run.start()], example["tokens"][run.start() : run.end()]))
    return found


def check(folder: Path, tokenizer: Any, record: Json) -> str:
    """Returns how the record was found to agree."""
    (folder / "data.jsonl").write_text(json.dumps(record))
    flags = "finetune -m . --data data.jsonl --out out --seq-len 8192 --valid-fraction 0 --dry-run --json --threads 1"
    done = subprocess.run([str(ROTARY), *flags.split()], cwd=folder, capture_output=True, text=True, check=False)
    places = [index for index, message in enumerate(record["messages"]) if message["role"] == "assistant"]
    try:
        texts = [(render(tokenizer, record, at, True), render(tokenizer, record, at + 1, False)) for at in places]
    except Exception:
        assert done.returncode == 1, "transformers refuses it, and rotary does not"
        return "refused by both"
    if "leaves out this answer's reasoning" in done.stderr:
        prompt, finished = texts[0]
        assert "It scatters." not in finished or prompt.rstrip().endswith(("</think>", "<channel|>")), done.stderr
        return "refused, as the template drops reasoning"
    if "leaves out the text of a turn" in done.stderr:
        said = [message["content"].rpartition("</think>")[2].strip() for message in record["messages"]]
        assert not all(part in texts[-1][0] + texts[-1][1] for part in said), done.stderr
        return "refused, as the template drops a turn"
    if "leaves out" in done.stderr and done.returncode == 1:
        assert not all(part in texts[-1][1] for part in ("High <water>", "Saint-Malo", "06:40")), done.stderr
        return "refused, as the template drops tools"
    assert done.returncode == 0, done.stderr

    answers = answers_of(json.loads(done.stdout)["examples"])
    assert len(answers) == len(places), f"{len(answers)} answers, not {len(places)}"
    ends = stops(tokenizer)
    verdict = "exact"
    for at, (prompt, finished), (before, targets) in zip(places, texts, answers, strict=True):
        expected = tokenizer.encode(prompt, add_special_tokens=False)
        assert before == expected, f"the prompt is\n{tokenizer.decode(before)!r}, not\n{prompt!r}"
        written = tokenizer.decode(targets)
        message = record["messages"][at]
        wanted = ["Saint-Malo"] if "tool_calls" in message else [message["content"].rpartition("\n")[2]]
        if "It scatters." in str(message):
            wanted.append("It scatters.")
        assert all(part in written for part in wanted), f"{written!r} lacks some of {wanted}"
        assert written.endswith(tuple(ends)), f"{written!r} does not stop"
        assert sum(written.count(end) for end in set(ends)) == 1, f"{written!r} stops early"

        rest = re.match(f"(?s).*?({'|'.join(map(re.escape, ends))})", finished.removeprefix(prompt))
        if finished.startswith(prompt) and rest and all(part in rest.group() for part in wanted):
            assert written == rest.group(), f"the targets are {written!r}, not {rest.group()!r}"
        else:
            verdict = "exact prompts, and targets that the template does not render"
    return verdict


def main() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    paths = [path for path in sorted(FOLDER.glob("*.jinja")) if "--all" in sys.argv or OURS.match(path.stem)]
    verdicts: Counter[str] = Counter()
    for path in paths:
        with tempfile.TemporaryDirectory() as scratch:
            tokenizer = write_model(Path(scratch), path.read_text())
            for name, record in RECORDS.items():
                try:
                    verdicts[check(Path(scratch), tokenizer, record)] += 1
                except AssertionError as error:
                    verdicts["WRONG"] += 1
                    print(f"{path.stem}, {name}: {error}", flush=True)
    print(f"{len(paths)} templates: {dict(verdicts)}")
    sys.exit(bool(verdicts["WRONG"]))


if __name__ == "__main__":
    main()
