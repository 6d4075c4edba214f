// Strait's C API. Any thread may call any function, on any object, at any time, except that an
// object must be freed only once nothing else uses it. Texts are UTF-8, and arguments are copied.

#ifndef STRAIT_STRAIT_H
#define STRAIT_STRAIT_H

// NOLINTBEGIN(modernize-*): this is C.
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct strait_model strait_model;
typedef struct strait_request strait_request;

// Errors are negative. On anything but STRAIT_OK, a function's results are null or 0.
typedef enum strait_status {
  STRAIT_OK = 0,
  STRAIT_DONE = 1,       // the request has no more events
  STRAIT_TIMEOUT = 2,    // it has none yet
  STRAIT_CANCELLED = 3,  // it will have no more

  STRAIT_INVALID = -1,  // an argument, or the model that it names, cannot be used
  STRAIT_PROMPT_TOO_LONG = -2,
  STRAIT_QUEUE_FULL = -3,  // try again later
  STRAIT_OUT_OF_MEMORY = -4,
  STRAIT_INTERNAL = -5
} strait_status;

// The cause and remedy of this thread's last error. Never null, and valid until its next one.
const char* strait_last_error(void);

// Such as "0.1.0".
const char* strait_version(void);

// Loads a folder, a GGUF file or ORG/NAME[:TAG] from the hub, and starts its engine. `flags` is
// null or a list that ends with null, such as {"--device", "cpu", NULL}: those of `strait serve`
// for the model, the engine and replies.
strait_status strait_load(const char* name, const char* const* flags, strait_model** model);

// Its requests go on, and its memory is released with the last of them. Null is ignored.
void strait_model_free(strait_model* model);

// The most tokens that a prompt and its reply may have together. 0 for null.
int32_t strait_context_length(const strait_model* model);

// Control tokens in the text count. `add_special_tokens` puts the model's BOS token first, if it
// has one. Release `*tokens` with strait_free().
strait_status strait_tokenize(const strait_model* model, const char* text, size_t size,
                              bool add_special_tokens, int32_t** tokens, size_t* count);

// `*text` has `*size` bytes and then a 0. Release it with strait_free().
strait_status strait_detokenize(const strait_model* model, const int32_t* tokens, size_t count,
                                char** text, size_t* size);

void strait_free(void* memory);

typedef struct strait_message {
  const char* role;     // "system", "user" or "assistant"
  const char* content;  // plain text, in which control tokens do not count
} strait_message;

// Queues a chat, and returns without waiting for the reply. `fields` is null or a JSON object with
// any fields of /v1/chat/completions, such as {"max_tokens": 64}. If `count` is 0, it has the
// messages too, which may then hold tool calls and their results.
strait_status strait_chat(strait_model* model, const strait_message* messages, size_t count,
                          const char* fields, strait_request** request);

// Likewise for a text to continue, with the fields of /v1/completions. If `prompt` is null, they
// have it, and it may then be tokens or a list of prompts.
strait_status strait_complete(strait_model* model, const char* prompt, const char* fields,
                              strait_request** request);

// A reply is a START, any PROMPT_TOKENs, then TOKENs, each followed by the text that it completes,
// and last a FINISH. Ignore kinds that you do not know.
typedef enum strait_event_kind {
  STRAIT_EVENT_START = 0,           // prompt_tokens, cached_tokens; with "echo", text is the prompt
  STRAIT_EVENT_PROMPT_TOKEN = 1,    // token, logprob, top; only with "prompt_logprobs"
  STRAIT_EVENT_TOKEN = 2,           // token, logprob, top
  STRAIT_EVENT_REASONING = 3,       // text
  STRAIT_EVENT_ANSWER = 4,          // text
  STRAIT_EVENT_CALL_START = 5,      // text is the tool's name
  STRAIT_EVENT_CALL_ARGUMENTS = 6,  // text; the pieces join into a JSON object
  STRAIT_EVENT_CALL_END = 7,        // missing if the call is cut off or broken
  STRAIT_EVENT_FINISH = 8           // finish, reply_tokens, reasoning_tokens; text is a stop string
} strait_event_kind;

typedef enum strait_finish {
  STRAIT_FINISH_NONE = 0,
  STRAIT_FINISH_STOP = 1,  // an end token or a stop string
  STRAIT_FINISH_TOOL_CALLS = 2,
  STRAIT_FINISH_MAX_TOKENS = 3,
  STRAIT_FINISH_CONTEXT_FULL = 4,
  STRAIT_FINISH_REPETITION = 5
} strait_finish;

typedef struct strait_logprob {
  int32_t token;
  float logprob;
} strait_logprob;

// Fields that a kind does not name are 0 or empty. Later versions may add some at the end.
typedef struct strait_event {
  strait_event_kind kind;
  int32_t choice;    // which reply, if the request has several; their events interleave
  const char* text;  // never null: text_size bytes of whole characters, then a 0
  size_t text_size;
  int32_t token;
  float logprob;
  const strait_logprob* top;  // the likeliest tokens, as many as were asked for
  size_t top_count;
  int32_t prompt_tokens;
  int32_t cached_tokens;  // among them
  int32_t reply_tokens;
  int32_t reasoning_tokens;  // among them
  strait_finish finish;
} strait_event;

// Waits up to `timeout_ms` for the next event, or without limit if that is negative. The event
// stays valid until the request is freed.
strait_status strait_next(strait_request* request, int32_t timeout_ms, const strait_event** event);

// Stops the replies. From now on strait_next() gives STRAIT_CANCELLED, also where it is waiting.
// Null is ignored.
void strait_cancel(strait_request* request);

// Cancels what is left. Null is ignored.
void strait_request_free(strait_request* request);

#ifdef __cplusplus
}
#endif
// NOLINTEND(modernize-*)

#endif  // STRAIT_STRAIT_H
