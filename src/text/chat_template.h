#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "text/marked_text.h"
#include "text/tokenizer.h"

namespace strait {

namespace jinja {
class Dict;
}

struct ChatMessage {
  std::string role;
  std::string content;
  std::string reasoning_content;  // left out of the message when empty
};

struct ChatPrompt {
  std::vector<int32_t> ids;
  bool in_reasoning = false;        // it ends inside an open <think>
  bool may_open_reasoning = false;  // the reply may begin with a <think> of its own
  std::string text;                 // if it was asked for
  // Lengths of `ids`, rising, at which later prompts are likely to part from this one.
  std::vector<int> fork_points;
};

// A model's Jinja chat template, rendered as transformers' apply_chat_template does. It is
// immutable, and any number of threads may use one.
class ChatTemplate {
 public:
  // Template variables such as bos_token and eos_token, by name.
  using NamedTokens = std::map<std::string, std::string>;

  explicit ChatTemplate(std::string_view source, NamedTokens named_tokens = {});
  // From chat_template.jinja, else tokenizer_config.json, else chat_template.json. Fails when the
  // folder has no template, as base models may not.
  static ChatTemplate load(const std::filesystem::path& folder);
  static bool exists(const std::filesystem::path& folder);
  // A user's own template: the path of a file, or the template itself.
  static ChatTemplate from_file_or_text(const std::string& given, NamedTokens named_tokens);
  // Those of the folder's tokenizer_config.json, if it has one.
  static NamedTokens read_named_tokens(const std::filesystem::path& folder);

  const NamedTokens& named_tokens() const { return named_tokens_; }

  // Whether its source has this text.
  bool mentions(std::string_view text) const;

  // Beside `variables`, the template sees the named tokens, and tools and documents that are none.
  MarkedText render(const jinja::Dict& variables) const;

  // The template has its own default for thinking.
  ChatPrompt encode(const Tokenizer& tokenizer, std::span<const ChatMessage> messages,
                    std::optional<bool> enable_thinking = std::nullopt) const;

 private:
  struct Program;
  std::shared_ptr<const Program> program_;
  NamedTokens named_tokens_;
};

}  // namespace strait
