#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "text/marked_text.h"
#include "text/tokenizer_spec.h"

namespace strait {

// Byte-level BPE that gives the same ids as Hugging Face's `tokenizers`. It is immutable: copies
// share their tables, and any number of threads may use one.
class Tokenizer {
 public:
  explicit Tokenizer(const TokenizerSpec& spec);
  static Tokenizer load(const std::filesystem::path& folder) {
    return Tokenizer(read_tokenizer_spec(folder));
  }

  // A bare prompt, as transformers' tokenizer(text): control tokens in it count, and the model's
  // BOS token, if it has one, comes first unless `add_special_tokens` is off. Fails on invalid
  // UTF-8.
  std::vector<int32_t> encode(std::string_view text, bool add_special_tokens = true) const;
  // A rendered conversation: nothing is added, and each byte's origin limits the control tokens.
  // Each of `places`, a byte offset, becomes the number of tokens that the text shares with its own
  // part before that offset. They must rise.
  std::vector<int32_t> encode(const MarkedText& text, std::span<size_t> places = {}) const;

  // The text of a whole sequence. Bytes that are not UTF-8 become U+FFFD.
  std::string decode(std::span<const int32_t> ids, bool skip_special = true) const;

  // One past the highest id. A model's output head may have more rows, which are padding.
  int32_t size() const;
  // Possibly part of a character. Empty for padding and any other id without a token.
  std::string_view token_bytes(int32_t id) const;
  // As the vocabulary spells it, such as "Ġworld". Empty for an id without a token.
  std::string token_name(int32_t id) const;
  bool is_special(int32_t id) const;
  // The token whose bytes are exactly `text`, such as "<|im_end|>".
  std::optional<int32_t> find(std::string_view text) const;

 private:
  struct Tables;
  class Encoding;
  std::shared_ptr<const Tables> tables_;
};

}  // namespace strait
