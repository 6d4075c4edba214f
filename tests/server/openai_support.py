"""Asks through the official client, streamed and not, and compares the two replies."""

import json

import pytest

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def call_markup(name, **arguments):
    body = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in arguments.items())
    return f"<tool_call>\n<function={name}>\n{body}</function>\n</tool_call>"


def calls_of(choice):
    calls = choice.message.tool_calls or []
    return [(call.function.name, json.loads(call.function.arguments)) for call in calls]


def validated(reply):
    """The client builds its objects unchecked; this checks one against its type, strictly."""
    data = reply.to_dict(warnings=False)
    if data["object"] == "text_completion":
        # OpenAI sends these nulls too, though its types leave them out.
        for choice in data["choices"]:
            choice["finish_reason"] = choice["finish_reason"] or "stop"
            for column in ("token_logprobs", "top_logprobs"):
                if choice["logprobs"] and choice["logprobs"][column][:1] == [None]:
                    del choice["logprobs"][column][0]
    type(reply).model_validate_json(json.dumps(data), strict=True)
    return reply


def read_stream(stream):
    """Each choice's chunks as dictionaries, by index, and the usage."""
    *chunks, last = map(validated, stream)
    assert last.choices == []
    assert {chunk.id for chunk in chunks} == {last.id}
    choices: dict = {}
    for chunk in chunks:
        [choice] = chunk.to_dict(warnings=False)["choices"]
        choices.setdefault(choice["index"], []).append(choice)
    for pieces in choices.values():
        assert [piece for piece in pieces if piece["finish_reason"]] == pieces[-1:]
    return choices, last.usage


def ask_twice(ask, prompt, fields):
    """The whole reply, and each of its choices beside that choice's chunks."""
    fields = {"temperature": 0} | fields
    whole = validated(ask(prompt, **fields))
    stream = ask(prompt, stream=True, stream_options={"include_usage": True}, **fields)
    streamed, usage = read_stream(stream)

    cached = {"prompt_tokens_details"}
    assert usage.model_dump(exclude=cached) == whole.usage.model_dump(exclude=cached)
    assert usage.total_tokens == usage.prompt_tokens + usage.completion_tokens
    assert [choice.index for choice in whole.choices] == sorted(streamed)
    for choice in whole.choices:
        chunks = streamed[choice.index]
        assert chunks[-1]["finish_reason"] == choice.finish_reason
        assert chunks[-1]["stop_reason"] == choice.stop_reason
        ids = [token for chunk in chunks for token in chunk.get("token_ids", [])]
        assert ids == getattr(choice, "token_ids", [])
    return whole, [(choice, streamed[choice.index]) for choice in whole.choices]


def join_calls(deltas):
    """[name, arguments] of each streamed call."""
    calls: list = []
    for call in (call for delta in deltas for call in delta.get("tool_calls", [])):
        if "id" in call:
            calls.append([call["function"]["name"], ""])
        assert call["index"] == len(calls) - 1
        calls[-1][1] += call["function"]["arguments"]
    return calls


def assert_same_logprobs(streamed, whole):
    assert streamed == pytest.approx(whole, abs=1e-3)


def chat(server, messages, **fields):
    whole, pairs = ask_twice(server.chat, messages, fields)
    for choice, chunks in pairs:
        deltas = [chunk["delta"] for chunk in chunks]
        assert deltas[0]["role"] == "assistant"
        for name in ("content", "reasoning", "reasoning_content"):
            joined = "".join(delta.get(name, "") for delta in deltas)
            assert joined == (getattr(choice.message, name) or "")

        calls = [[c.function.name, c.function.arguments] for c in choice.message.tool_calls or []]
        streamed = join_calls(deltas)
        # Only a stream shows the start of a call that is cut off.
        assert (streamed[: len(calls)] if choice.finish_reason == "length" else streamed) == calls

        entries = [e for chunk in chunks if chunk["logprobs"] for e in chunk["logprobs"]["content"]]
        expected = choice.logprobs.content if choice.logprobs else []
        assert [entry["bytes"] for entry in entries] == [entry.bytes for entry in expected]
        assert_same_logprobs([e["logprob"] for e in entries], [e.logprob for e in expected])
    return whole


def complete(server, prompt, **fields):
    whole, pairs = ask_twice(server.complete, prompt, fields)
    for choice, chunks in pairs:
        assert "".join(chunk["text"] for chunk in chunks) == choice.text
        if choice.logprobs:
            tokens, offsets, logprobs = (
                [value for chunk in chunks for value in chunk["logprobs"][column]]
                for column in ("tokens", "text_offset", "token_logprobs")
            )
            assert (tokens, offsets) == (choice.logprobs.tokens, choice.logprobs.text_offset)
            assert_same_logprobs(logprobs, choice.logprobs.token_logprobs)
    return whole


def scripted_choice(server, output, **fields):
    """What a chat returns when the model writes `output`."""
    with server.script(output):
        return chat(server, "Go.", **fields).choices[0]


def prompt_ids(server, messages, **fields):
    response = server.post("/tokenize", {"messages": messages} | fields)
    assert response.status_code == 200, response.text
    return response.json()["tokens"]


def prompt_text(server, messages, **fields):
    """The prompt that a chat really runs."""
    return server.chat(messages, max_tokens=1, return_prompt_text=True, **fields).prompt_text


def refusal(server, path, body, status=400):
    response = server.post(path, body)
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    assert "\n" not in error["message"]
    return error
