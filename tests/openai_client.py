"""Drives `rotary serve` with the official client, on loopback: python tests/openai_client.py ROTARY

The expected texts and log-probabilities are transformers', from the fixtures.
"""

import json
import shutil
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import openai
import pydantic

ROTARY = Path(sys.argv[1]).resolve()
FIXTURES = Path(__file__).parent / "fixtures"
ANSWERS = [json.loads(line) for line in (FIXTURES / "answers.jsonl").read_text().splitlines()]
CASE = ANSWERS[0]
ASK = {"model": "small", "messages": [{"role": "user", "content": CASE["prompt"]}], "max_tokens": 12}
KEY = "sesame"
# The model is stored in bf16, and transformers ran it in f32.
IN_F32 = ["--compute", "f32"]


class Tide(pydantic.BaseModel):
    port: Literal["Brest", "São Luís"]
    metres: int = pydantic.Field(ge=0, le=15)


@contextmanager
def serving(*flags: object) -> Iterator[openai.OpenAI]:
    command = [ROTARY, "serve", "--name", "small", "--port", 0, "--api-key", KEY, *flags]
    with subprocess.Popen(list(map(str, command)), stderr=subprocess.PIPE, text=True) as server:
        try:
            address = next(line.split()[-1] for line in server.stderr if line.startswith("serving"))
            direct = openai.DefaultHttpxClient(trust_env=False)
            yield openai.OpenAI(base_url=address, api_key=KEY, max_retries=0, http_client=direct)
        finally:
            server.terminate()
    assert server.returncode == 0


def assert_close(found: list[float], expected: list[float]) -> None:
    assert all(abs(a - b) < 2e-4 for a, b in zip(found, expected, strict=True)), (found, expected)


def assert_raises(kind: type[Exception], words: str, call: Callable[[], object]) -> None:
    try:
        call()
    except kind as error:
        assert words in str(error), error
    else:
        raise AssertionError(f"expected {kind.__name__}")


def check_chat(client: openai.OpenAI) -> None:
    reply = client.chat.completions.create(**ASK, logprobs=True, top_logprobs=3)
    type(reply).model_validate(reply.model_dump())
    choice = reply.choices[0]
    assert (choice.message.role, choice.message.content, choice.finish_reason) == ("assistant", CASE["text"], "length")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(CASE["prompt_tokens"]), 12)
    assert_close([token.logprob for token in choice.logprobs.content], CASE["logprobs"])
    for token in choice.logprobs.content:
        assert len(token.top_logprobs) == 3 and token.top_logprobs[0].logprob == token.logprob

    chunks = list(client.chat.completions.create(**ASK, stream=True, stream_options={"include_usage": True}))
    for chunk in chunks:
        type(chunk).model_validate(chunk.model_dump())
    opening, *pieces, last = chunks
    assert (opening.choices[0].delta.role, opening.choices[0].delta.content) == ("assistant", None)
    assert "".join(chunk.choices[0].delta.content for chunk in pieces) == CASE["text"]
    assert [chunk.choices[0].finish_reason for chunk in pieces] == [None] * (len(pieces) - 1) + ["length"]
    assert last.choices == [] and last.usage.total_tokens == reply.usage.total_tokens


def check_sampling(client: openai.OpenAI) -> None:
    def texts(**settings: Any) -> list[str]:
        reply = client.chat.completions.create(**ASK | {"max_tokens": 40, "temperature": 1} | settings)
        return [choice.message.content for choice in reply.choices]

    first, second = texts(seed=7, n=2)
    assert first != second and texts(seed=7) == [first] and texts(seed=8) == [second]
    stop = first[8:11]
    assert texts(seed=7, stop=["never", stop]) == [first.split(stop)[0]]
    assert texts(top_p=1e-6, max_tokens=12) == [CASE["text"]]

    penalized = next(case for case in ANSWERS if case["repeat_penalty"] == 1.5 and case["prompt"] == CASE["prompt"])
    assert texts(temperature=0, max_tokens=12, extra_body={"repetition_penalty": 1.5}) == [penalized["text"]]
    assert texts(temperature=0, logit_bias={"4": 100}) == [""]
    assert texts(temperature=0, frequency_penalty=2, presence_penalty=2) != texts(temperature=0)


def check_completions(client: openai.OpenAI) -> None:
    whole = CASE["prompt_tokens"] + CASE["tokens"]
    reply = client.completions.create(
        model="small", prompt=[whole[:-1], whole[:5]], max_tokens=1, echo=True, logprobs=1
    )
    listed = reply.choices[0].logprobs
    assert [len(choice.logprobs.tokens) for choice in reply.choices] == [len(whole), 6]
    assert listed.token_logprobs[0] is None and listed.top_logprobs[0] is None
    assert_close(listed.token_logprobs[-12:], CASE["logprobs"])
    assert [max(top.values()) for top in listed.top_logprobs[-12:]] == listed.token_logprobs[-12:]

    ask = {"model": "small", "prompt": "the sea é", "max_tokens": 9}
    text = client.completions.create(**ask).choices[0].text
    echoed = client.completions.create(**ask, echo=True, logprobs=0).choices[0]
    assert echoed.text == ask["prompt"] + text and echoed.logprobs.text_offset[-9] == len(ask["prompt"])
    assert "".join(chunk.choices[0].text for chunk in client.completions.create(**ask, stream=True)) == text


def check_schemas(client: openai.OpenAI) -> None:
    ask = ASK | {"max_tokens": 400, "temperature": 1, "seed": 0}
    reply = client.chat.completions.parse(**ask, n=10, response_format=Tide)
    assert len({choice.message.parsed.metres for choice in reply.choices}) > 1
    reply = client.chat.completions.create(**ASK, response_format={"type": "json_object"})
    assert reply.choices[0].message.content.startswith("{")


def check_tools(client: openai.OpenAI) -> None:
    tools = [openai.pydantic_function_tool(Tide), {"type": "function", "function": {"name": "wave"}}]
    ask = ASK | {"max_tokens": 400, "tools": tools}
    named = {"type": "function", "function": {"name": "Tide"}}
    choice = client.chat.completions.create(**ask, tool_choice=named).choices[0]
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", None, "Tide")
    Tide.model_validate_json(call.function.arguments)

    with client.chat.completions.stream(**ask | {"tools": tools[:1]}, tool_choice="required") as stream:
        [streamed] = stream.get_final_completion().choices[0].message.tool_calls
    assert isinstance(streamed.function.parsed_arguments, Tide)

    turns = [*ASK["messages"], choice.message, {"role": "tool", "tool_call_id": call.id, "content": "06:40"}]
    later = client.chat.completions.create(**ASK | {"messages": turns}, tools=tools[1:])
    assert later.choices[0].message.tool_calls is None and later.usage.completion_tokens > 0


def check_streamed_tool_loop(client: openai.OpenAI) -> None:
    """The helper's own message goes back as the next request's turn."""
    ask = ASK | {"max_tokens": 400, "tools": [openai.pydantic_function_tool(Tide)], "tool_choice": "required"}
    ask["stream_options"] = {"include_usage": True}
    lengths = []
    for _ in range(2):
        with client.chat.completions.stream(**ask, n=3, logprobs=True) as stream:
            reply = stream.get_final_completion()
        assert [choice.finish_reason for choice in reply.choices] == ["tool_calls"] * 3
        # No token is listed twice, and the end tokens are not listed.
        assert sum(len(choice.logprobs.content) + 1 for choice in reply.choices) == reply.usage.completion_tokens
        message = reply.choices[0].message
        [call] = message.tool_calls
        assert isinstance(call.function.parsed_arguments, Tide)
        ask["messages"] = [*ask["messages"], message, {"role": "tool", "tool_call_id": call.id, "content": "06:40"}]
        lengths.append(reply.usage.prompt_tokens)
    assert lengths[1] > lengths[0]


def check_free_choice(client: openai.OpenAI, opening: int) -> None:
    """A bias on the token that opens a call stands in for a model that wants to make one."""
    ask = ASK | {"tools": [openai.pydantic_function_tool(Tide)], "parallel_tool_calls": False}
    spoken = client.chat.completions.create(**ask, logit_bias={str(opening): -100}).choices[0].message
    assert spoken.content and spoken.tool_calls is None
    reply = client.chat.completions.parse(**ask | {"max_tokens": 400}, logit_bias={str(opening): 100})
    [call] = reply.choices[0].message.tool_calls
    assert isinstance(call.function.parsed_arguments, Tide)


def check_models(client: openai.OpenAI, folder: Path) -> None:
    assert [model.id for model in client.models.list()] == ["tuned", "small"]
    assert client.models.retrieve("tuned").id == "tuned"
    flags = ["-m", folder, "--adapter", FIXTURES / "adapters/chat-lora", "-p", CASE["prompt"], "-n", "12", *IN_F32]
    alone = subprocess.run([ROTARY, "generate", *flags, "--no-stdin", "--json"], capture_output=True, check=True)
    expected = {"tuned": json.loads(alone.stdout)["logprobs"], "small": CASE["logprobs"]}
    assert expected["tuned"] != expected["small"]

    def check(name: str) -> None:
        reply = client.chat.completions.create(**ASK | {"model": name}, logprobs=True)
        assert reply.model == name
        assert_close([token.logprob for token in reply.choices[0].logprobs.content], expected[name])

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(check, ["tuned", "small"] * 8))


def check_errors(client: openai.OpenAI) -> None:
    create = client.chat.completions.create
    assert_raises(openai.NotFoundError, "no model", lambda: create(**ASK | {"model": "large"}))
    assert_raises(openai.BadRequestError, "context length", lambda: create(**ASK | {"max_tokens": 5000}, stream=True))
    assert_raises(openai.AuthenticationError, "API key", lambda: client.with_options(api_key="no").models.list())


def main() -> None:
    # The client frowns on /v1/completions.
    warnings.simplefilter("ignore", DeprecationWarning)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for part in ("models/chat", "tokenizers/byte-level"):
            shutil.copytree(FIXTURES / part, folder, dirs_exist_ok=True)
        model = ["-m", folder, *IN_F32, "--max-request-tokens", 2000]
        with serving(*model, "--adapter", f"tuned={FIXTURES / 'adapters/chat-lora'}") as client:
            for check in (check_chat, check_sampling, check_completions, check_schemas, check_errors):
                check(client)
            check_models(client, folder)

        # One template for each way of writing a call: tags that are spelled out, bare JSON, and tags that are tokens.
        with serving(*model, "--chat-template", "chatml") as client:
            check_tools(client)
            check_streamed_tool_loop(client)
        tokenizer = json.loads((folder / "tokenizer.json").read_text())
        (folder / "bare.jinja").write_text('Write {"name": .., "parameters": ..} {{ [tools, messages] | tojson }}')
        with serving(*model, "--chat-template", folder / "bare.jinja") as client:
            check_tools(client)
            check_free_choice(client, tokenizer["model"]["vocab"]["{"])
        added = tokenizer["added_tokens"]
        for special in (False, True):
            tags = [("<tool_call>", added[-1]["id"] + 1), ("</tool_call>", added[-1]["id"] + 2)]
            entries = [added[-1] | {"content": tag, "id": number, "special": special} for tag, number in tags]
            (folder / "tokenizer.json").write_text(json.dumps(tokenizer | {"added_tokens": added + entries}))
            with serving(*model, "--chat-template", "chatml") as client:
                check_tools(client)
                check_free_choice(client, entries[0]["id"])
    print("the openai client passes")


if __name__ == "__main__":
    main()
