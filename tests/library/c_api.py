"""Calls the whole C API, on top of the declarations of the Python example."""

import json
from ctypes import (
    POINTER,
    Structure,
    c_bool,
    c_char_p,
    c_int32,
    c_size_t,
    c_void_p,
    string_at,
)
from enum import IntEnum
from types import SimpleNamespace

from chat import Event, open_library

Status = IntEnum(
    "Status",
    "INTERNAL OUT_OF_MEMORY QUEUE_FULL PROMPT_TOO_LONG INVALID OK DONE TIMEOUT CANCELLED",
    start=-5,
)
KINDS = "start prompt_token token reasoning answer call_start call_arguments call_end finish"
FINISHES = "none stop tool_calls max_tokens context_full repetition"
PATIENCE_MS = 120_000


class Message(Structure):
    _fields_ = [("role", c_char_p), ("content", c_char_p)]


class Failure(Exception):
    def __init__(self, status, message):
        super().__init__(message)
        self.status = status


def to_bytes(text):
    return text if text is None or isinstance(text, bytes) else str(text).encode()


class Library:
    def __init__(self, path):
        self.c = c = open_library(str(path))
        size, result = POINTER(c_size_t), POINTER(c_void_p)
        c.strait_version.restype = c_char_p
        c.strait_tokenize.argtypes = [c_void_p, c_char_p, c_size_t, c_bool, result, size]
        c.strait_detokenize.argtypes = [c_void_p, c_void_p, c_size_t, result, size]
        c.strait_complete.argtypes = [c_void_p, c_char_p, c_char_p, result]
        for function in c.strait_context_length, c.strait_cancel, c.strait_free:
            function.argtypes = [c_void_p]

    def call(self, name, *arguments):
        status = Status(getattr(self.c, "strait_" + name)(*arguments))
        if status < 0:
            raise Failure(status, self.c.strait_last_error().decode())
        return status

    def load(self, name, *flags):
        handle = c_void_p()
        words = (c_char_p * (len(flags) + 1))(*map(to_bytes, flags))
        self.call("load", to_bytes(name), words, handle)
        return Model(self, handle)


class Model:
    def __init__(self, library, handle):
        self.library, self.handle = library, handle

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.library.c.strait_model_free(self.handle)

    def tokenize(self, text):
        tokens, count, data = c_void_p(), c_size_t(), to_bytes(text)
        self.library.call("tokenize", self.handle, data, len(data), True, tokens, count)
        ids = list(memoryview(string_at(tokens, 4 * count.value)).cast("i"))
        self.library.c.strait_free(tokens)
        return ids

    def detokenize(self, ids):
        text, size, tokens = c_void_p(), c_size_t(), (c_int32 * len(ids))(*ids)
        self.library.call("detokenize", self.handle, tokens, len(ids), text, size)
        data = string_at(text, size.value + 1)
        self.library.c.strait_free(text)
        assert data[-1] == 0
        return data[:-1].decode()

    def chat(self, *turns, **fields):
        """Each turn is the text of a user's message."""
        messages = (Message * len(turns))(*(Message(b"user", to_bytes(turn)) for turn in turns))
        return self.submit("chat", messages, len(turns), json.dumps(fields).encode())

    def complete(self, text=None, **fields):
        return self.submit("complete", to_bytes(text), json.dumps(fields).encode())

    def submit(self, name, *arguments):
        handle = c_void_p()
        self.library.call(name, self.handle, *arguments, handle)
        return Request(self.library, handle)


class Request:
    def __init__(self, library, handle):
        self.library, self.handle = library, handle

    def __del__(self):
        self.library.c.strait_request_free(self.handle)

    def cancel(self):
        self.library.c.strait_cancel(self.handle)

    def next(self, timeout_ms=PATIENCE_MS):
        """An event, or else the status."""
        pointer = POINTER(Event)()
        status = self.library.call("next", self.handle, timeout_ms, pointer)
        assert bool(pointer) == (status == Status.OK)
        return pointer[0] if pointer else status

    def drain(self, timeout_ms=PATIENCE_MS):
        """The events, which are copied only after the last has come, and the status after them."""
        events = []
        while isinstance(event := self.next(timeout_ms), Event):
            events.append(event)
        return [copy_event(event) for event in events], event

    def events(self):
        events, status = self.drain()
        assert status == Status.DONE
        return events


def copy_event(event):
    copy = SimpleNamespace(**{name: getattr(event, name) for name, *_ in Event._fields_})
    copy.kind, copy.finish = KINDS.split()[event.kind], FINISHES.split()[event.finish]
    copy.text = string_at(event.text, event.text_size).decode()
    copy.top = [(entry.token, entry.logprob) for entry in event.top[: event.top_count]]
    return copy


def text_of(events, kind="answer"):
    return "".join(event.text for event in events if event.kind == kind)


def tokens_of(events, choice=0):
    return [event.token for event in events if event.kind == "token" and event.choice == choice]
