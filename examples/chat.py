"""Streams the answer to one question, with nothing but ctypes.

python chat.py PREFIX/lib/libstrait.so HuggingFaceTB/SmolLM2-135M-Instruct "Why is the sky blue?"
"""

import json
import os
import sys
from collections.abc import Iterator
from ctypes import (
    CDLL,
    POINTER,
    Structure,
    c_char_p,
    c_float,
    c_int,
    c_int32,
    c_size_t,
    c_void_p,
    string_at,
)

OK, TIMEOUT = 0, 2
EVENT_ANSWER = 4


class Logprob(Structure):
    _fields_ = [("token", c_int32), ("logprob", c_float)]


class Event(Structure):
    _fields_ = [
        ("kind", c_int),
        ("choice", c_int32),
        ("text", c_void_p),
        ("text_size", c_size_t),
        ("token", c_int32),
        ("logprob", c_float),
        ("top", POINTER(Logprob)),
        ("top_count", c_size_t),
        ("prompt_tokens", c_int32),
        ("cached_tokens", c_int32),
        ("reply_tokens", c_int32),
        ("reasoning_tokens", c_int32),
        ("finish", c_int),
    ]


def open_library(path: str) -> CDLL:
    """ctypes releases the GIL in each call, so Python's threads can wait side by side."""
    strait = CDLL(path)
    handle = c_void_p
    strait.strait_last_error.restype = c_char_p
    strait.strait_load.argtypes = [c_char_p, POINTER(c_char_p), POINTER(handle)]
    strait.strait_chat.argtypes = [handle, c_void_p, c_size_t, c_char_p, POINTER(handle)]
    strait.strait_next.argtypes = [handle, c_int32, POINTER(POINTER(Event))]
    for function in strait.strait_request_free, strait.strait_model_free:
        function.argtypes, function.restype = [handle], None
    return strait


def check(strait: CDLL, status: int) -> int:
    if status < 0:
        raise RuntimeError(strait.strait_last_error().decode(errors="replace"))
    return status


def stream_answer(strait: CDLL, model: c_void_p, **fields: object) -> Iterator[str]:
    """Takes the fields of /v1/chat/completions. Closing the iterator cancels the reply."""
    request, event = c_void_p(), POINTER(Event)()
    check(strait, strait.strait_chat(model, None, 0, json.dumps(fields).encode(), request))
    try:
        # Python notices Ctrl-C only between calls, so each waits for 100 ms at most.
        while (status := check(strait, strait.strait_next(request, 100, event))) in (OK, TIMEOUT):
            if status == OK and event[0].kind == EVENT_ANSWER:
                yield string_at(event[0].text, event[0].text_size).decode()
    finally:
        strait.strait_request_free(request)


def main(library: str, name: str, question: str) -> None:
    strait, model = open_library(library), c_void_p()
    check(strait, strait.strait_load(os.fsencode(name), None, model))
    try:
        messages = [{"role": "user", "content": question}]
        for text in stream_answer(strait, model, messages=messages, temperature=0, max_tokens=256):
            print(text, end="", flush=True)
        print()
    finally:
        strait.strait_model_free(model)


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    main(*sys.argv[1:])
