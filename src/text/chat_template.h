#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <string_view>

#include "text/marked_text.h"

namespace strait {

namespace jinja {
class Dict;
}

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

 private:
  struct Program;
  std::shared_ptr<const Program> program_;
  NamedTokens named_tokens_;
};

}  // namespace strait
