"""Talks to the Messages and Responses APIs, and holds replies to the official clients' types."""

import json
import re
import typing
import uuid
from dataclasses import dataclass
from functools import cache

WRITE_SCHEMA = {
    "type": "object",
    "properties": {"path": {"type": "string"}, "text": {"type": "string"}},
    "required": ["path"],
}
WAIT_SCHEMA = {"type": "object", "properties": {"seconds": {"type": "integer"}}}
FUNCTIONS = [
    {"name": "write", "description": "Writes a file.", "parameters": WRITE_SCHEMA},
    {"name": "wait", "description": "Waits.", "parameters": WAIT_SCHEMA},
]
CHAT_TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]


def say(role, content):
    return {"role": role, "content": content}


def xml_call(name, **arguments):
    values = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in arguments.items())
    return f"<tool_call>\n<function={name}>\n{values}</function>\n</tool_call>"


def thought(answer, reasoning="Hm."):
    return f"{reasoning}\n</think>\n\n{answer}"


def chat_turn(content, *calls, **fields):
    """An assistant's message on the chat API. Each call is a name and its arguments."""
    tool_calls = [
        {"id": "c", "type": "function", "function": {"name": name, "arguments": json.dumps(values)}}
        for name, values in calls
    ]
    return say("assistant", content) | ({"tool_calls": tool_calls} if calls else {}) | fields


def chat_result(text):
    return say("tool", text) | {"tool_call_id": "c"}


@cache
def _classes_by_type(union):
    members = typing.get_args(typing.get_args(union)[0])
    return {typing.get_args(kind.model_fields["type"].annotation)[0]: kind for kind in members}


def _validate(kind, data):
    kind.model_validate_json(json.dumps(data), strict=True)


@dataclass
class Reply:
    """What both APIs say, in one form. A call's part is its name and arguments."""

    parts: list
    ending: str
    prompt_tokens: int
    cached_tokens: int
    reply_tokens: int
    reasoning_tokens: int
    body: dict

    @property
    def calls(self):
        return [part for part in self.parts if part[0] not in ("reasoning", "answer")]


class Api:
    path: str

    def body(self, server, messages="Hi", **fields):
        raise NotImplementedError

    def post(self, server, *messages, **fields):
        return server.post(self.path, self.body(server, *messages, **fields))

    def refusal(self, server, *messages, status=400, **fields):
        response = self.post(server, *messages, **fields)
        assert response.status_code == status, response.text
        return response.json()["error"]["message"]

    def events(self, server, *messages, **fields):
        named = server.events(self.path, self.body(server, *messages, **fields))
        assert all(name == data["type"] for name, data in named)
        events = [data for _, data in named]
        self.check_stream(events)
        return events

    def ask(self, server, *messages, **fields):
        response = self.post(server, *messages, **fields)
        assert response.status_code == 200, response.text
        return self.read(response.json())

    def check_stream(self, events):
        raise NotImplementedError

    def read(self, body):
        raise NotImplementedError


class Messages(Api):
    path = "/v1/messages"
    cut_off = "max_tokens"
    tools = [
        {"name": f["name"], "description": f["description"], "input_schema": f["parameters"]}
        for f in FUNCTIONS
    ]

    def body(self, server, messages="Hi", limit=8000, effort=..., **fields):
        if isinstance(messages, str):
            messages = [say("user", messages)]
        if effort is not ...:
            fields["output_config"] = {"effort": effort}
        return {"model": server.model, "messages": messages, "max_tokens": limit} | fields

    def choice(self, choice, parallel=True):
        kind = {"auto": "auto", "none": "none", "required": "any"}.get(choice)
        named = {"type": kind} if kind else {"type": "tool", "name": choice}
        return {"tool_choice": named | {"disable_parallel_tool_use": not parallel}}

    def budget(self, tokens):
        return {"thinking": {"type": "enabled", "budget_tokens": tokens}}

    def schema(self, schema):
        return {"output_config": {"format": {"type": "json_schema", "schema": schema}}}

    def echo(self, reply, results):
        """The messages that follow a reply in the next request."""
        calls = [block for block in reply.body["content"] if block["type"] == "tool_use"]
        blocks = [
            {"type": "tool_result", "tool_use_id": call["id"], "content": result}
            for call, result in zip(calls, results, strict=True)
        ]
        return [say("assistant", reply.body["content"]), say("user", blocks)]

    def accumulate(self, server, *messages, **fields):
        with server.anthropic.messages.stream(**self.body(server, *messages, **fields)) as stream:
            return self.read(stream.get_final_message().to_dict(warnings=False))

    def argument_deltas(self, events):
        deltas = [event["delta"] for event in events if event["type"] == "content_block_delta"]
        return [delta["partial_json"] for delta in deltas if delta["type"] == "input_json_delta"]

    def check_stream(self, events):
        from anthropic.types import RawMessageStreamEvent

        names = ""
        opened = -1
        for event in events:
            if event["type"] not in ("ping", "error"):
                _validate(_classes_by_type(RawMessageStreamEvent)[event["type"]], event)
            opened += event["type"] == "content_block_start"
            assert event.get("index", opened) == opened
            if event["type"] != "ping":
                inner = event.get("content_block") or event.get("delta") or {}
                names += inner.get("type", event["type"]) + " "
        blocks = (
            "(thinking (thinking_delta )+(signature_delta content_block_stop |(?=error)))?"
            "(text (text_delta )+(content_block_stop |(?=error))"
            "|tool_use (input_json_delta )*(content_block_stop )?)*"
        )
        ending = "(message_delta message_stop |error )"
        assert re.fullmatch(f"(message_start {blocks})?{ending}", names), names

    def read(self, body):
        from anthropic.types import Message

        _validate(Message, body)
        parts = []
        for block in body["content"]:
            if block["type"] == "thinking":
                assert block["signature"]
                parts.append(("reasoning", block["thinking"]))
            elif block["type"] == "text":
                parts.append(("answer", block["text"]))
            else:
                parts.append((block["name"], block["input"]))
        usage = body["usage"]
        cached = usage["cache_read_input_tokens"]
        thinking = usage["output_tokens_details"]["thinking_tokens"]
        counts = (usage["input_tokens"] + cached, cached, usage["output_tokens"], thinking)
        return Reply(parts, body["stop_reason"], *counts, body)


class Responses(Api):
    path = "/v1/responses"
    cut_off = "incomplete"
    tools = [{"type": "function"} | function for function in FUNCTIONS]

    def body(self, server, messages="Hi", limit=8000, effort=..., **fields):
        if effort is not ...:
            fields["reasoning"] = {"effort": effort}
        return {"model": server.model, "input": messages, "max_output_tokens": limit} | fields

    def choice(self, choice, parallel=True):
        named = {"type": "function", "name": choice}
        plain = choice in ("auto", "none", "required")
        return {"tool_choice": choice if plain else named, "parallel_tool_calls": parallel}

    def budget(self, tokens):
        return {"thinking_token_budget": tokens}

    def schema(self, schema):
        return {"text": {"format": {"type": "json_schema", "name": "form", "schema": schema}}}

    def echo(self, reply, results):
        calls = [item for item in reply.body["output"] if "call_id" in item]
        return reply.body["output"] + [
            {"type": call["type"] + "_output", "call_id": call["call_id"], "output": result}
            for call, result in zip(calls, results, strict=True)
        ]

    def accumulate(self, server, *messages, **fields):
        with server.openai.responses.stream(**self.body(server, *messages, **fields)) as stream:
            return self.read(stream.get_final_response().to_dict(warnings=False))

    def argument_deltas(self, events):
        return [e["delta"] for e in events if e["type"] == "response.function_call_arguments.delta"]

    def check_stream(self, events):
        from openai.types.responses import ResponseStreamEvent

        for event in events:
            _validate(_classes_by_type(ResponseStreamEvent)[event["type"]], event)
        assert [event["sequence_number"] for event in events] == list(range(len(events)))
        names = "".join(event["type"].removeprefix("response.") + " " for event in events)
        in_part = r"(?P<part>\w+_part).added ((?P<text>\w+).delta )+"
        in_part += "((?P=text).done (?P=part).done output_item.done |(?=failed))"
        in_call = r"(\w+.delta )*(\w+_(arguments|input).done output_item.done )?"
        items = f"(output_item.added ({in_part}|{in_call}))*"
        names = re.sub("(?<!created )in_progress ", "", names)
        assert re.fullmatch(f"created in_progress {items}(completed|incomplete|failed) ", names)

        for index, item in enumerate(events[-1]["response"]["output"]):
            own = [event for event in events if event.get("output_index") == index]
            assert {event.get("item_id") or event["item"]["id"] for event in own} == {item["id"]}
            assert "".join(event.get("delta", "") for event in own) == self.text_of(item)
            assert own[-1].get("item") == item or item["status"] == "incomplete"

    def text_of(self, item):
        parts = item.get("content", []) + item.get("summary", [])
        return item.get("arguments") or item.get("input") or "".join(p["text"] for p in parts)

    def read(self, body):
        from openai.types.responses import Response

        _validate(Response, body)
        parts = []
        for item in body["output"]:
            text = self.text_of(item)
            if "call_id" not in item:
                parts.append(("reasoning" if item["type"] == "reasoning" else "answer", text))
            elif item["status"] == "completed":
                parts.append((item["name"], text if "input" in item else json.loads(text)))
        usage = body["usage"]
        assert usage["total_tokens"] == usage["input_tokens"] + usage["output_tokens"]
        cached = usage["input_tokens_details"]["cached_tokens"]
        reasoning = usage["output_tokens_details"]["reasoning_tokens"]
        counts = (usage["input_tokens"], cached, usage["output_tokens"], reasoning)
        return Reply(parts, body["status"], *counts, body)


MESSAGES, RESPONSES = Messages(), Responses()


def assert_same_prompt(server, chat, api, *messages, **fields):
    """Checks a request's prompt against that of the chat request with the fields in `chat`.

    Neither API shows its prompt, but the prefix cache tells: it must have as many tokens as the
    chat's, and reuse all but the last few, which are the reply's header.
    """
    salt = {"cache_salt": uuid.uuid4().hex}
    chat = {"max_tokens": 1} | chat | salt
    # A hybrid model learns from a repeat where to save its state.
    server.post("/v1/chat/completions", chat)
    again = server.post("/v1/chat/completions", chat)
    assert again.status_code == 200, again.text
    usage = again.json()["usage"]
    reply = api.ask(server, *messages, limit=1, **fields, **salt)
    assert reply.prompt_tokens == usage["prompt_tokens"]
    assert reply.cached_tokens > reply.prompt_tokens - 20
