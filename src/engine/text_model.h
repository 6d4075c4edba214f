#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/generation_config.h"
#include "engine/model_files.h"
#include "engine/query.h"
#include "engine/reply.h"
#include "engine/request.h"
#include "engine/text_options.h"
#include "text/chat_template.h"
#include "text/tokenizer.h"

namespace strait {

// What a user asks of one reply. The model's defaults fill in the rest.
struct ReplyOptions {
  GenerationConfig generation;
  std::optional<uint64_t> seed;
  std::vector<std::string> stops;
  std::optional<bool> thinking;
};

// A request for the engine, and what reads its events.
struct TextRequest {
  Request request;
  Reply reply;
};

struct EncodedPrompt {
  std::vector<int32_t> ids;
};

// The text side of a model: its tokenizer, chat template and defaults. Any number of threads may
// use one.
class TextModel {
 public:
  // `files` outlives it.
  explicit TextModel(const ModelFiles& files);
  TextModel(const ModelFiles& files, const TextOptions& options);

  const Tokenizer& tokenizer() const { return tokenizer_; }

  // The tokens that a query with this prompt would run, however many. Throws a Refusal if the
  // prompt is invalid.
  EncodedPrompt encode(Prompt prompt) const;

  // What a query that says nothing of sampling gets, such as "temperature 0.6, top_k 20".
  std::string describe_defaults() const;

  // Continues the text as it stands.
  TextRequest continue_text(std::string_view text, const ReplyOptions& options) const;
  // Answers the last message.
  TextRequest answer(std::span<const ChatMessage> messages, const ReplyOptions& options);
  // The same, leaving the cache ready for the next turn.
  TextRequest take_turn(std::span<const ChatMessage> messages, const ReplyOptions& options);

  // Loaded on first use, since a base model has none.
  const ChatTemplate& chat_template();
  bool has_chat_template() const;

 private:
  Request make_request(std::vector<int32_t> prompt, const ReplyOptions& options) const;
  void add_end_token(std::string_view text);

  const ModelFiles& files_;
  Tokenizer tokenizer_;
  GenerationConfig defaults_;
  std::optional<ChatTemplate> template_;
};

Tokenizer load_tokenizer(const ModelFiles& files);

}  // namespace strait
