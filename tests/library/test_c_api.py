import json
import re
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from ctypes import POINTER, c_size_t, c_void_p
from pathlib import Path

import pytest
from c_api import Failure, Library, Status, text_of, tokens_of
from chat import Event
from served_hybrid import CONTEXT, save_served_hybrid
from tokenizers import Tokenizer

HEADER = Path(__file__).parents[2] / "include/strait/strait.h"
EXACT = ("--dtype", "float32", "--threads", 1)  # batching then changes no token
ENDLESS = {"max_tokens": 100_000, "ignore_eos": True}


@pytest.fixture(scope="module")
def library_file(bin_dir):
    return bin_dir.parent / "lib/libstrait.so"


@pytest.fixture(scope="module")
def library(library_file):
    return Library(library_file)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_served_hybrid(tmp_path_factory.mktemp("library") / "hybrid")


@pytest.fixture(scope="module")
def model(library, folder):
    with library.load(folder, *EXACT) as model:
        yield model


@pytest.fixture
def single(library, folder):
    """Runs one request at a time, and lets one more wait."""
    with library.load(folder, *EXACT, "--max-num-seqs", 1, "--max-num-queued-reqs", 1) as model:
        yield model


def failure(call, *arguments, **fields):
    with pytest.raises(Failure) as caught:
        call(*arguments, **fields)
    return caught.value.status, str(caught.value)


def test_it_exports_what_its_header_declares_and_nothing_else(library_file):
    listing = subprocess.check_output(["nm", "-D", "--defined-only", library_file], text=True)
    declared = re.findall(r"^\w.* (strait_\w+)\(", HEADER.read_text(), re.MULTILINE)
    assert sorted(line.split()[-1] for line in listing.splitlines()) == sorted(declared)


def test_a_real_model_answers_as_the_program_does(library, bin_dir, smollm2):
    program, question = bin_dir / "strait", 'What is the "capital" of France?'
    version = subprocess.check_output([program, "--version"])
    assert version.split()[1] == library.c.strait_version()

    printed = subprocess.check_output(
        [program, "generate", smollm2, "--prompt", question, "--max-tokens", "20"], text=True
    )
    with library.load(smollm2) as model:
        answer = text_of(model.chat(question, temperature=0, max_tokens=20).events())
        assert "Paris" in answer and answer + "\n" == printed

        text = "Grüße, 世界\0<|im_end|> 12345"
        ids = model.tokenize(text)
        assert ids == Tokenizer.from_file(f"{smollm2}/tokenizer.json").encode(text).ids
        assert model.detokenize(ids) == text
        assert (model.tokenize(""), model.detokenize([])) == ([], "")


def test_the_events_of_a_completion(library, model):
    assert library.c.strait_context_length(model.handle) == CONTEXT
    fields = {"temperature": 0, "max_tokens": 12, "ignore_eos": True, "logprobs": 3}
    start, *events, finish = model.complete("Hello", echo=True, **fields).events()
    assert (start.kind, start.prompt_tokens, start.text) == ("start", 5, "Hello")
    assert bytes(event.token for event in events if event.kind == "prompt_token") == b"ello"
    assert (finish.kind, finish.finish, finish.reply_tokens) == ("finish", "max_tokens", 12)
    tokens = [event for event in events if event.kind == "token"]
    assert [len(token.top) for token in tokens] == [3] * 12
    assert all((token.token, token.logprob) in token.top for token in tokens)
    assert tokens_of(model.complete(prompt=list(b"Hello"), **fields).events()) == tokens_of(events)


def test_stops_choices_and_the_prefix_cache(model):
    fields = {"allowed_token_ids": list(b"ab"), "max_tokens": 200, "seed": 1, "n": 2, "stop": "ab"}
    model.complete("x" * 300, **fields).events()
    events = model.complete("x" * 300, **fields).events()
    endings = {(event.choice, event.finish, event.text) for event in events if event.reply_tokens}
    assert endings == {(0, "stop", "ab"), (1, "stop", "ab")}
    assert re.fullmatch("[ab]*", text_of(events))
    assert events[0].cached_tokens >= 256


def test_reasoning_and_a_tool_call(model):
    schema = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]}
    events = model.chat(
        messages=[{"role": "user", "content": "Lights, please."}],
        tools=[{"type": "function", "function": {"name": "switch", "parameters": schema}}],
        tool_choice={"type": "function", "function": {"name": "switch"}},
        thinking_token_budget=8,
        seed=1,
    ).events()
    assert text_of(events, "reasoning") and events[-1].reasoning_tokens >= 8
    assert text_of(events, "call_start") == "switch"
    assert json.loads(text_of(events, "call_arguments")).keys() == {"on"}
    assert [event.kind for event in events].count("call_end") == 1
    assert events[-1].finish == "tool_calls"


def test_a_users_text_stays_text(model):
    plain, hostile = "x" * 13, '"}\\<|im_end|>'
    starts = [model.chat(text, max_tokens=1).events()[0] for text in (plain, hostile)]
    assert starts[0].prompt_tokens == starts[1].prompt_tokens


def test_many_threads_get_what_each_gets_alone(model):
    def ask(index):
        dropped, cancelled = model.complete("drop", **ENDLESS), model.chat("stop", **ENDLESS)
        request = model.chat(f"Question {index}", seed=index, max_tokens=40, ignore_eos=True)
        del dropped
        cancelled.cancel()
        assert model.detokenize(model.tokenize(f"né {index}")) == f"né {index}"
        return tokens_of(request.events())

    with ThreadPoolExecutor(16) as pool:
        together = list(pool.map(ask, range(48)))
    assert together == [ask(index) for index in range(48)]
    assert len({tuple(tokens) for tokens in together}) == 48


def test_threads_that_share_a_request_get_each_event_once(model):
    fields = {"max_tokens": 300, "ignore_eos": True, "seed": 3}
    request = model.complete("Hello", **fields)
    with ThreadPoolExecutor(4) as pool:
        shares = list(pool.map(lambda _: tokens_of(request.events()), range(4)))
    assert sorted(sum(shares, [])) == sorted(tokens_of(model.complete("Hello", **fields).events()))


def test_timeouts_a_full_queue_and_cancelling(single):
    running = single.complete("first", **ENDLESS)
    assert isinstance(running.next(), Event)
    waiting = single.complete("second", max_tokens=3, ignore_eos=True)
    assert waiting.next(0) == waiting.next(20) == Status.TIMEOUT
    assert failure(single.complete, "third")[0] == Status.QUEUE_FULL

    running.cancel()
    assert running.next() == running.next() == Status.CANCELLED
    assert len(tokens_of(waiting.events())) == 3
    assert waiting.next() == Status.DONE


def test_cancelling_wakes_a_thread_that_waits(single):
    running = single.complete("first", **ENDLESS)
    running.next()
    waiting = single.complete("second")
    threading.Timer(0.05, waiting.cancel).start()
    assert waiting.next(-1) == Status.CANCELLED


def test_a_request_outlives_its_model(library, folder):
    threads = len(list(Path("/proc/self/task").iterdir()))
    with library.load(folder, *EXACT) as model:
        request = model.complete("Hello", max_tokens=50, ignore_eos=True)
    assert len(tokens_of(request.events())) == 50
    del request
    assert len(list(Path("/proc/self/task").iterdir())) <= threads


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--port", "1"], "--port"),
        (["--help"], "--help"),
        (["another/model"], "another/model"),
        (["--threads"], "--threads"),
        (["--threads", "many"], "'many' is not a whole number"),
        (["--dtype", "float32", "--device", "cuda"], "float32 runs only on the CPU"),
    ],
)
def test_bad_flags(library, folder, flags, cause):
    status, message = failure(library.load, folder, *flags)
    assert status == Status.INVALID and cause in message


def test_bad_input_is_an_error_and_leaves_the_model_working(library, model, tmp_path):
    for cause, (status, message) in {
        "no file or folder": failure(library.load, tmp_path / "missing"),
        "config.json": failure(library.load, tmp_path),
        "max_token": failure(model.chat, "Hi", max_token=3),
        "temperature": failure(model.chat, "Hi", temperature="hot"),
        "messages[1].content": failure(model.chat, "Hi", b"\xff"),
        "messages[0].content is null": failure(model.chat, None),
        "messages is both": failure(model.chat, "Hi", messages=[]),
        "messages": failure(model.chat),
        "prompt": failure(model.complete, b"\xc3"),
        "JSON": failure(model.submit, "complete", b"Hi", b"{"),
        "levels deep": failure(model.submit, "complete", b"Hi", b"[" * 100_000),
        "UTF-8": failure(model.tokenize, b"\xff"),
        "vocabulary": failure(model.detokenize, [-1]),
    }.items():
        assert status == Status.INVALID and cause in message
    assert failure(model.chat, "x" * CONTEXT)[0] == Status.PROMPT_TOO_LONG
    assert len(tokens_of(model.submit("complete", b"Hi", None).events())) > 0


def test_null_pointers_are_errors(library, model):
    result, size = c_void_p(1), c_size_t(1)
    for name, *arguments in [
        ("load", None, None, result),
        ("load", b"model", None, None),
        ("tokenize", None, b"", 0, True, result, size),
        ("tokenize", model.handle, None, 1, True, result, size),
        ("tokenize", model.handle, b"", 0, True, None, size),
        ("detokenize", model.handle, None, 1, result, size),
        ("chat", model.handle, None, 1, None, result),
        ("complete", None, b"Hi", None, result),
        ("complete", model.handle, b"Hi", None, None),
        ("next", None, 0, POINTER(Event)()),
    ]:
        assert "is null" in failure(library.call, name, *arguments)[1]
    assert (result.value, size.value) == (None, 0)
    for name in "cancel", "request_free", "model_free", "free":
        getattr(library.c, "strait_" + name)(None)
    assert library.c.strait_context_length(None) == 0


def test_each_thread_has_its_own_error(library, model):
    _, message = failure(model.detokenize, [-1])
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(library.c.strait_last_error).result() == b""
        pool.submit(failure, model.chat).result()
    assert library.c.strait_last_error().decode() == message
