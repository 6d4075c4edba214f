#include <algorithm>
#include <cstdlib>
#include <span>
#include <utility>

#include "library/boundary.h"
#include "library/event_stream.h"
#include "library/loaded_model.h"
#include "server/api/completions.h"
#include "server/json_body.h"
#include "strait/strait.h"
#include "text/unicode.h"

struct strait_model {
  std::shared_ptr<strait::library::LoadedModel> loaded;
};

struct strait_request : strait::library::EventStream {
  using EventStream::EventStream;
};

namespace strait::library {
namespace {

template <class T>
T* required(T* pointer, std::string_view name) {
  if (pointer == nullptr) fail("{} is null; pass a valid pointer", name);
  return pointer;
}

template <class T>
std::span<const T> list_at(const T* first, size_t count, std::string_view name) {
  return {count == 0 ? first : required(first, name), count};
}

// Called first, so that a caller may free the result whatever happens next.
template <class T>
void clear_result(T* place, std::string_view name) {
  *required(place, name) = {};
}

// For strait_free(), and with a 0 after the last element.
template <class T>
T* hand_over(std::span<const T> elements) {
  auto* copy = static_cast<T*>(std::calloc(elements.size() + 1, sizeof(T)));
  if (copy == nullptr) throw std::bad_alloc();
  std::ranges::copy(elements, copy);
  return copy;
}

Json read_text(const char* text, std::string_view name) {
  const std::string_view view = required(text, name);
  require_utf8(view, name);
  return view;
}

Json read_messages(std::span<const strait_message> messages) {
  Json list = Json::array();
  for (const strait_message& message : messages) {
    const std::string name = fmt::format("messages[{}]", list.size());
    Json& object = list.emplace_back();
    object["role"] = read_text(message.role, name + ".role");
    object["content"] = read_text(message.content, name + ".content");
  }
  return list;
}

// The server's adapter reads the fields, with `input` under `key` unless that is null.
strait_request* submit(strait_model* model, decltype(server::Route::handle) adapter,
                       const char* fields, const char* key, Json input) {
  const std::shared_ptr<LoadedModel>& loaded = required(model, "model")->loaded;
  Json body = fields == nullptr || *fields == '\0' ? Json::object() : server::parse_body(fields);
  if (!input.is_null()) {
    if (body.contains(key)) fail("{} is both an argument and a field; keep one", key);
    body[key] = std::move(input);
  }
  const server::Outcome outcome = adapter({std::move(body)}, loaded->api());
  return new strait_request(loaded, std::get<server::Exchange>(outcome).query);
}

}  // namespace

// Functions of C linkage are the same in every namespace.
extern "C" {

const char* strait_last_error() { return last_error(); }

const char* strait_version() { return STRAIT_VERSION; }

strait_status strait_load(const char* name, const char* const* flags, strait_model** model) {
  return guarded([&] {
    clear_result(model, "model");
    std::vector<std::string> words;
    while (flags != nullptr && *flags != nullptr) words.emplace_back(*flags++);
    const LoadArguments arguments = read_load_flags(required(name, "name"), std::move(words));
    *model = new strait_model{std::make_shared<LoadedModel>(arguments)};
    return STRAIT_OK;
  });
}

void strait_model_free(strait_model* model) { delete model; }

int32_t strait_context_length(const strait_model* model) {
  return model != nullptr ? model->loaded->api().context : 0;
}

strait_status strait_tokenize(const strait_model* model, const char* text, size_t size,
                              bool add_special_tokens, int32_t** tokens, size_t* count) {
  return guarded([&] {
    clear_result(tokens, "tokens");
    clear_result(count, "count");
    const Tokenizer& tokenizer = required(model, "model")->loaded->tokenizer();
    const std::vector<int32_t> ids =
        tokenizer.encode({list_at(text, size, "text").data(), size}, add_special_tokens);
    *tokens = hand_over<int32_t>(ids);
    *count = ids.size();
    return STRAIT_OK;
  });
}

strait_status strait_detokenize(const strait_model* model, const int32_t* tokens, size_t count,
                                char** text, size_t* size) {
  return guarded([&] {
    clear_result(text, "text");
    clear_result(size, "size");
    const Tokenizer& tokenizer = required(model, "model")->loaded->tokenizer();
    const std::span<const int32_t> ids = list_at(tokens, count, "tokens");
    for (const int32_t id : ids) {
      if (id < 0 || id >= tokenizer.size()) {
        fail("{} is not in the vocabulary; use ids from 0 to {}", id, tokenizer.size() - 1);
      }
    }
    const std::string decoded = tokenizer.decode(ids, /*skip_special=*/false);
    *text = hand_over<char>(decoded);
    *size = decoded.size();
    return STRAIT_OK;
  });
}

void strait_free(void* memory) { std::free(memory); }

strait_status strait_chat(strait_model* model, const strait_message* messages, size_t count,
                          const char* fields, strait_request** request) {
  return guarded([&] {
    clear_result(request, "request");
    *request = submit(model, server::handle_chat, fields, "messages",
                      count > 0 ? read_messages(list_at(messages, count, "messages")) : Json());
    return STRAIT_OK;
  });
}

strait_status strait_complete(strait_model* model, const char* prompt, const char* fields,
                              strait_request** request) {
  return guarded([&] {
    clear_result(request, "request");
    *request = submit(model, server::handle_completion, fields, "prompt",
                      prompt != nullptr ? read_text(prompt, "prompt") : Json());
    return STRAIT_OK;
  });
}

strait_status strait_next(strait_request* request, int32_t timeout_ms, const strait_event** event) {
  return guarded([&] {
    clear_result(event, "event");
    std::optional<EventStream::Clock::time_point> deadline;
    if (timeout_ms >= 0)
      deadline = EventStream::Clock::now() + std::chrono::milliseconds(timeout_ms);
    return required(request, "request")->next(deadline, *event);
  });
}

void strait_cancel(strait_request* request) {
  if (request != nullptr) request->cancel();
}

void strait_request_free(strait_request* request) { delete request; }

}  // extern "C"
}  // namespace strait::library
