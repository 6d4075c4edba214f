"""What a request reuses of the ones before it, and that reuse changes no result."""

import json
import random
from dataclasses import dataclass
from os.path import commonprefix

import pytest

HEADER = "<|im_start|>assistant\n"
CALL = (
    "<tool_call>\n<function=look_up>\n"
    "<parameter=word>\nfjord\n</parameter>\n</function>\n</tool_call>"
)


def prose(tokens, seed=0):
    return "".join(random.Random(seed).choices("abcdefghij ", k=tokens - 2)).join("Az")


def tool(name):
    parameters = {"type": "object", "properties": {"word": {"type": "string"}}}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def user(text):
    return {"role": "user", "content": text}


def system(text):
    return {"role": "system", "content": text}


def cached_tokens(response):
    return response.usage.prompt_tokens_details.cached_tokens


@dataclass
class Turn:
    prompt: list
    reply: list
    cached: int
    message: dict

    @property
    def computed(self):
        """The reply's last token is sampled and never run."""
        return len(self.prompt) + len(self.reply) - 1

    def with_result(self, **changes):
        [call] = self.message["tool_calls"]
        result = {"role": "tool", "tool_call_id": call["id"], "content": "A narrow inlet."}
        return [self.message | changes, result]


class Client:
    """Has a cache of its own on a shared server, and checks each turn against a cold one."""

    def __init__(self, server, salt, thinking):
        self.server, self.salt, self.thinking = server, salt, thinking
        self.variables = {"enable_thinking": thinking}
        self.turns = 0

    def ask(self, messages, answer="It is a strait, and a narrow one at that.", **fields):
        self.turns += 1
        reasoning = f"Turn {self.turns} needs some thought.\n</think>\n\n" if self.thinking else ""
        body = {
            "messages": messages,
            "chat_template_kwargs": self.variables,
            "return_token_ids": True,
            "logprobs": True,
        }

        def send(salt):
            response = self.server.post(
                "/v1/chat/completions", body | fields | {"cache_salt": salt}
            )
            assert response.status_code == 200, response.text
            return response.json()

        def logprobs(response):
            return [token["logprob"] for token in response["choices"][0]["logprobs"]["content"]]

        with self.server.script(reasoning + answer):
            warm = send(self.salt)
            cached = warm["usage"]["prompt_tokens_details"]["cached_tokens"]
            if cached:
                cold = send(f"{self.salt} {self.turns}")
                assert logprobs(warm) == pytest.approx(logprobs(cold), abs=1e-3)
        [choice] = warm["choices"]
        return Turn(warm["prompt_token_ids"], choice["token_ids"], cached, choice["message"])

    def place(self, turn, text, last=False):
        """The tokens of a turn's prompt before the first, or last, `text` in it."""
        prompt = self.server.decode(turn.prompt)
        return len(
            self.server.encode(prompt[: prompt.rindex(text) if last else prompt.index(text)])
        )


@pytest.fixture(params=[True, False], ids=["thinking", "no_thinking"])
def client(request, templated):
    return Client(templated, request.node.name, request.param)


QUESTION = [user(prose(2000))]
TOOLS = [tool("look_up")]


def test_a_tool_loop_computes_only_what_is_new_until_the_next_query(client):
    client.variables["preserve_thinking"] = False
    first = client.ask(QUESTION, CALL, tools=TOOLS)
    assert first.cached == 0
    history = QUESTION + first.with_result()
    second = client.ask(history, CALL, tools=TOOLS)
    assert second.cached == first.computed
    history += second.with_result()
    third = client.ask(history, tools=TOOLS)
    assert third.cached == second.computed

    # The template now drops the think blocks of the whole loop.
    fourth = client.ask([*history, third.message, user("And a sound?")], tools=TOOLS)
    assert fourth.cached == client.place(first, HEADER) + len(client.server.encode(HEADER))


def test_a_new_turn_with_thinking_preserved(client):
    client.variables["preserve_thinking"] = True
    first = client.ask(QUESTION)
    ignored = client.server.template.startswith("qwen3.5")
    expected = client.place(first, "<think>", last=True) if ignored else first.computed
    assert client.ask([*QUESTION, first.message, user("Why?")]).cached == expected


def test_a_new_turn_without_thinking_preserved(client):
    client.variables["preserve_thinking"] = False
    history = list(QUESTION)
    turn = client.ask(history)
    for question in ["Why?", "Where?"]:
        header_end = client.place(turn, "<think>", last=True)
        history += [turn.message, user(question)]
        turn = client.ask(history)
        assert turn.cached == header_end


def test_a_client_that_drops_the_reasoning(client):
    first = client.ask(QUESTION, CALL, tools=TOOLS)
    history = QUESTION + first.with_result(reasoning=None, reasoning_content=None)
    # The prompt's last newline becomes half of a blank line.
    expected = len(first.prompt) - 1 if client.thinking else first.computed
    assert client.ask(history, tools=TOOLS).cached == expected


def test_an_echo_that_differs(client):
    first = client.ask(QUESTION, CALL, tools=TOOLS)
    history = QUESTION + first.with_result()
    history[1]["tool_calls"][0]["function"]["arguments"] = json.dumps({"word": "Fjord"})
    assert client.ask(history, tools=TOOLS).cached == len(first.prompt)


def test_regenerating_and_editing(client):
    history = [*QUESTION, {"role": "assistant", "content": prose(200, 1)}]
    first = client.ask([*history, user("First " + prose(100))])
    again = client.ask([*history, user("First " + prose(100))])
    assert client.place(first, HEADER, last=True) <= again.cached < len(first.prompt)
    edited = client.ask([*history, user("Second " + prose(100))])
    assert edited.cached == client.place(first, "First ")


def test_a_new_chat_with_the_same_tools(client):
    first = client.ask([system("One " + prose(300)), *QUESTION], tools=TOOLS)
    same_system = client.ask([system("One " + prose(300)), user("Hello")], tools=TOOLS)
    assert same_system.cached == client.place(first, "<|im_start|>user")

    # The saved state stands before the block's closing punctuation, which may join what follows.
    other_system = client.ask([system("Two " + prose(300)), user("Hello")], tools=TOOLS)
    rest = first.prompt[other_system.cached : client.place(first, "One A")]
    assert client.server.decode(rest) in (">\n\n", "</tool_call>\n\n", "\n\n")


def test_another_list_of_tools(client):
    first = client.ask(QUESTION, tools=TOOLS)
    second = client.ask(QUESTION, tools=[tool("define"), *TOOLS])
    assert second.cached <= len(commonprefix([first.prompt, second.prompt]))


@pytest.mark.parametrize("flags", [(), ("--no-speculative",)])
def test_a_short_system_text_is_reused_to_its_last_token(start_server, flags):
    server = start_server("--served-model-name", "hybrid", *flags, scripted=True)
    text = prose(300, seed=2)
    expected = len(server.encode(f"<|im_start|>system\n{text}<|im_end|>\n"))
    questions = ["What?", "Is it so?", "Name one."]
    responses = [server.chat([system(text), user(q)], max_tokens=4) for q in questions]
    assert [cached_tokens(response) for response in responses] == [0, expected, expected]


def test_side_requests_leave_a_long_chat_cached(start_server):
    server = start_server("--max-num-seqs", 1, scripted=True)
    history = [user(prose(4000))]
    with server.script("So.\n</think>\n\nYes."):
        first = server.chat(history)
        for seed in range(1, 4):
            server.chat([system(prose(100, seed)), user("Give a title to " + prose(100, seed))])
        history += [{"role": "assistant", "content": "Yes."}, user("Go on.")]
        second = server.chat(history)
    assert cached_tokens(second) == first.usage.prompt_tokens - len(["<think>", "\n"])


def test_salts_keep_caches_apart(hybrid_server):
    def cached(**salt):
        return cached_tokens(hybrid_server.chat(prose(500, seed=3), max_tokens=1, **salt))

    assert [cached(cache_salt="a"), cached(cache_salt="b"), cached()] == [0, 0, 0]
    assert min(cached(cache_salt="a"), cached(cache_salt="b"), cached()) > 500


def test_the_replies_to_one_prompt_compute_it_once(hybrid_server):
    before = hybrid_server.metrics()
    response = hybrid_server.chat(prose(1000, seed=4), n=4, max_tokens=2)
    hits = hybrid_server.metrics()["prefix_cache_hits_total"] - before["prefix_cache_hits_total"]
    assert hits == 3 * (response.usage.prompt_tokens - 1)


def test_a_real_model_reuses_its_last_turn(smollm2_server):
    history = [user("What is the capital of Norway? Answer in a few words.")]
    first = smollm2_server.chat(history, temperature=0, max_tokens=8)
    history += [{"role": "assistant", "content": first.choices[0].message.content}, user("Sure?")]
    second = smollm2_server.chat(history, max_tokens=1)
    assert cached_tokens(second) == first.usage.total_tokens - 1
