#include "engine/text_model.h"

#include <algorithm>
#include <random>
#include <utility>

#include "base/error.h"
#include "engine/sampling_choice.h"

namespace strait {

Tokenizer load_tokenizer(const std::filesystem::path& folder) {
  if (!std::filesystem::is_directory(folder)) {
    fail("text needs a tokenizer and {} is only a config; name the model's folder",
         folder.string());
  }
  return Tokenizer::load(folder);
}

TextModel::TextModel(const std::filesystem::path& folder)
    : folder_(folder),
      tokenizer_(load_tokenizer(folder)),
      defaults_(read_generation_config(folder)) {
  // Qwen's configs may name only the end of a document, and not the end of a turn.
  add_end_token("<|im_end|>");
}

void TextModel::add_end_token(std::string_view text) {
  if (const std::optional<int32_t> id = tokenizer_.find(text)) defaults_.stop_tokens.push_back(*id);
}

const ChatTemplate& TextModel::chat_template() {
  if (!template_) {
    template_ = ChatTemplate::load(folder_);
    const ChatTemplate::NamedTokens& named = template_->named_tokens();
    if (const auto end = named.find("eos_token"); end != named.end()) add_end_token(end->second);
  }
  return *template_;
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
  turn.request.shared_prefix =
      static_cast<int>(std::ranges::mismatch(prompt, next).in1 - prompt.begin());
  turn.request.conversation = true;
  return turn;
}

}  // namespace strait
