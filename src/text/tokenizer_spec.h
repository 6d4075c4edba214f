#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

namespace strait {

// What ByteLevel splits by when use_regex is set.
inline constexpr const char* kGpt2Pattern =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

// A token that is cut out of the text before anything else happens to it.
struct AddedToken {
  std::string text;
  int32_t id = 0;
  bool special = false;     // a control token: left out of replies, never matched in messages
  bool normalized = false;  // matched after normalisation, in what the other added tokens leave
};

// A byte-level BPE tokenizer, whatever file it came from.
struct TokenizerSpec {
  // By id, in GPT-2's alphabet of one printable character a byte. An unused id has no text.
  std::vector<std::string> tokens;
  // By rank: two tokens with a space between them.
  std::vector<std::string> merges;
  std::vector<AddedToken> added_tokens;
  bool nfc = false;
  // Each cuts the pieces of the one before it, keeping both its matches and what lies between.
  std::vector<std::string> split_patterns;
  // A piece that is a token as it stands is not merged from its bytes.
  bool ignore_merges = false;
  // What surrounds a bare prompt, such as a BOS token.
  std::vector<int32_t> prefix_ids;
  std::vector<int32_t> suffix_ids;
};

// Reads tokenizer.json, and the added tokens of tokenizer_config.json if there is one.
TokenizerSpec read_tokenizer_spec(const std::filesystem::path& folder);

}  // namespace strait
