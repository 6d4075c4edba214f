#include "engine/text_model.h"

#include <algorithm>
#include <random>
#include <utility>

#include "base/error.h"
#include "checkpoint/gguf/container.h"
#include "checkpoint/gguf/tokenizer.h"
#include "engine/sampling_choice.h"

namespace strait {
namespace {

ChatTemplate load_chat_template(const ModelFiles& files) {
  if (!files.gguf) return ChatTemplate::load(files.path);
  const gguf::Metadata& keys = files.gguf->keys();
  const std::optional<std::string> source = gguf::read_chat_template(keys);
  if (!source) fail("{} has no chat template; use an instruction-tuned model", keys.file_name());
  return ChatTemplate(*source, gguf::read_named_tokens(keys));
}

}  // namespace

Tokenizer load_tokenizer(const ModelFiles& files) {
  if (files.gguf) return Tokenizer(gguf::read_tokenizer_spec(files.gguf->keys()));
  if (!std::filesystem::is_directory(files.path)) {
    fail("text needs a tokenizer and {} is only a config; name the model's folder",
         files.path.string());
  }
  return Tokenizer::load(files.path);
}

TextModel::TextModel(const ModelFiles& files)
    : files_(files), tokenizer_(load_tokenizer(files)), defaults_(files.generation_config()) {
  // Qwen's configs may name only the end of a document, and not the end of a turn.
  add_end_token("<|im_end|>");
  if (!files.gguf) return;
  for (const std::string_view text : gguf::kEndTokens) add_end_token(text);
}

void TextModel::add_end_token(std::string_view text) {
  if (const std::optional<int32_t> id = tokenizer_.find(text)) defaults_.stop_tokens.push_back(*id);
}

const ChatTemplate& TextModel::chat_template() {
  if (!template_) {
    template_ = load_chat_template(files_);
    const ChatTemplate::NamedTokens& named = template_->named_tokens();
    if (const auto end = named.find("eos_token"); end != named.end()) add_end_token(end->second);
  }
  return *template_;
}

bool TextModel::has_chat_template() const {
  return files_.gguf ? gguf::read_chat_template(files_.gguf->keys()).has_value()
                     : ChatTemplate::exists(files_.path);
}

Request TextModel::make_request(std::vector<int32_t> prompt, const ReplyOptions& options) const {
  Request request{.prompt = std::move(prompt),
                  .sampling = choose_sampling(options.generation, defaults_),
                  .max_tokens = options.generation.max_new_tokens.value_or(
                      defaults_.max_new_tokens.value_or(INT32_MAX)),
                  .end_tokens = defaults_.stop_tokens};
  request.sampling.seed = options.seed ? *options.seed : std::random_device()();
  request.sampling.token_limit = tokenizer_.size();
  return request;
}

TextRequest TextModel::continue_text(std::string_view text, const ReplyOptions& options) const {
  return {make_request(tokenizer_.encode(text), options),
          Reply(tokenizer_, options.stops, std::nullopt)};
}

TextRequest TextModel::answer(std::span<const ChatMessage> messages, const ReplyOptions& options) {
  ChatPrompt prompt = chat_template().encode(tokenizer_, messages, options.thinking);
  return {make_request(std::move(prompt.ids), options),
          Reply(tokenizer_, options.stops, ReasoningSplitter(prompt.in_reasoning))};
}

TextRequest TextModel::take_turn(std::span<const ChatMessage> messages,
                                 const ReplyOptions& options) {
  TextRequest turn = answer(messages, options);

  // Templates rewrite an assistant's turn once another follows, each in its own way. Rendering a
  // made-up next turn shows where the rewriting starts.
  std::vector<ChatMessage> later(messages.begin(), messages.end());
  later.push_back({"assistant", "a"});
  later.push_back({"user", "b"});
  const std::vector<int32_t> next = chat_template().encode(tokenizer_, later, options.thinking).ids;
  const std::vector<int32_t>& prompt = turn.request.prompt;
  turn.request.fork_points = {
      static_cast<int>(std::ranges::mismatch(prompt, next).in1 - prompt.begin())};
  return turn;
}

}  // namespace strait
