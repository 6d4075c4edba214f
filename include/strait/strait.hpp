// The C API for C++17: objects free themselves and errors are thrown. strait.h has the contracts.

#ifndef STRAIT_STRAIT_HPP
#define STRAIT_STRAIT_HPP

#include <strait/strait.h>

#include <chrono>
#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace strait {
inline namespace v0 {

class Error : public std::runtime_error {
 public:
  explicit Error(strait_status status) : std::runtime_error(strait_last_error()), status_(status) {}
  strait_status status() const { return status_; }

 private:
  strait_status status_;
};

namespace detail {

inline strait_status check(strait_status status) {
  if (status < 0) throw Error(status);
  return status;
}

// The C API would take the text only up to there.
inline const char* c_text(const std::string& text) {
  if (text.find('\0') != std::string::npos) {
    throw std::invalid_argument("a text holds a 0 byte; pass it in the JSON fields, as \\u0000");
  }
  return text.c_str();
}

struct Free {
  void operator()(strait_model* model) const { strait_model_free(model); }
  void operator()(strait_request* request) const { strait_request_free(request); }
  void operator()(void* memory) const { strait_free(memory); }
};

}  // namespace detail

using Event = strait_event;

inline std::string_view text(const Event& event) { return {event.text, event.text_size}; }

struct Message {
  std::string role;
  std::string content;
};

class Request {
 public:
  explicit Request(strait_request* owned) : request_(owned) {}

  // Null once the request is done or cancelled.
  const Event* next() {
    const Event* event = nullptr;
    detail::check(strait_next(request_.get(), -1, &event));
    return event;
  }

  // Sets `event` if it gives STRAIT_OK.
  strait_status next(const Event*& event, std::chrono::duration<int32_t, std::milli> timeout) {
    return detail::check(strait_next(request_.get(), timeout.count(), &event));
  }

  // Waits for the end, and gives what had not been read of the first reply's answer.
  std::string answer() {
    std::string joined;
    while (const Event* event = next()) {
      if (event->kind == STRAIT_EVENT_ANSWER && event->choice == 0) joined += text(*event);
    }
    return joined;
  }

  void cancel() { strait_cancel(request_.get()); }

 private:
  std::unique_ptr<strait_request, detail::Free> request_;
};

class Model {
 public:
  explicit Model(const std::string& name, const std::vector<std::string>& flags = {}) {
    std::vector<const char*> words;
    words.reserve(flags.size() + 1);
    for (const std::string& flag : flags) words.push_back(detail::c_text(flag));
    words.push_back(nullptr);
    strait_model* model = nullptr;
    detail::check(strait_load(detail::c_text(name), words.data(), &model));
    model_.reset(model);
  }

  int32_t context_length() const { return strait_context_length(model_.get()); }

  std::vector<int32_t> tokenize(std::string_view text, bool add_special_tokens = true) const {
    int32_t* tokens = nullptr;
    size_t count = 0;
    detail::check(strait_tokenize(model_.get(), text.data(), text.size(), add_special_tokens,
                                  &tokens, &count));
    const std::unique_ptr<void, detail::Free> owner(tokens);
    return std::vector<int32_t>(tokens, tokens + count);
  }

  std::string detokenize(const std::vector<int32_t>& tokens) const {
    char* text = nullptr;
    size_t size = 0;
    detail::check(strait_detokenize(model_.get(), tokens.data(), tokens.size(), &text, &size));
    const std::unique_ptr<void, detail::Free> owner(text);
    return std::string(text, size);
  }

  Request chat(const std::vector<Message>& messages, const std::string& fields = "{}") {
    std::vector<strait_message> views;
    views.reserve(messages.size());
    for (const Message& message : messages) {
      views.push_back({detail::c_text(message.role), detail::c_text(message.content)});
    }
    strait_request* request = nullptr;
    detail::check(
        strait_chat(model_.get(), views.data(), views.size(), detail::c_text(fields), &request));
    return Request(request);
  }

  // If `prompt` is empty, the fields have it.
  Request complete(const std::string& prompt, const std::string& fields = "{}") {
    strait_request* request = nullptr;
    detail::check(strait_complete(model_.get(), prompt.empty() ? nullptr : detail::c_text(prompt),
                                  detail::c_text(fields), &request));
    return Request(request);
  }

 private:
  std::unique_ptr<strait_model, detail::Free> model_;
};

}  // namespace v0
}  // namespace strait

#endif  // STRAIT_STRAIT_HPP
