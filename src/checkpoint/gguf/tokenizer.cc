#include "checkpoint/gguf/tokenizer.h"

#include "base/quote.h"

namespace strait::gguf {
namespace {

const std::string kTokens = "tokenizer.ggml.tokens";

enum TokenType : uint8_t { kNormal = 1, kUnknown, kControl, kUserDefined, kUnused, kByte };

std::string word_pattern(std::string_view letters, std::string_view digits) {
  return fmt::format(R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?[{0}]+|{1})"
                     R"(| ?[^\s{0}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)",
                     letters, digits);
}

// A file has only a name for all that happens before the merges.
TokenizerSpec pipeline_named(const std::string& name, const Metadata& keys) {
  if (name == "qwen35") {
    return {.nfc = true, .split_patterns = {word_pattern(R"(\p{L}\p{M})", R"(\p{N})")}};
  }
  if (name == "qwen2" || name == "deepseek-r1-qwen") {
    return {.nfc = true, .split_patterns = {word_pattern(R"(\p{L})", R"(\p{N})")}};
  }
  if (name == "llama-bpe" || name == "llama3" || name == "llama-v3") {
    return {.split_patterns = {word_pattern(R"(\p{L})", R"(\p{N}{1,3})")}, .ignore_merges = true};
  }
  if (name == "smollm" || name == "starcoder" || name == "refact") {
    return {.split_patterns = {R"(\p{N})", kGpt2Pattern}};
  }
  if (name == "gpt-2") return {.split_patterns = {kGpt2Pattern}};
  fail(
      "{} has the pre-tokenizer {}, which Strait does not support; use a model with qwen35, qwen2, "
      "llama-bpe, smollm or gpt-2",
      keys.file_name(), quote(name));
}

void read_vocabulary(const Metadata& keys, TokenizerSpec& spec) {
  spec.tokens = keys.texts(kTokens);
  if (spec.tokens.empty()) keys.reject(kTokens, "is missing");
  const std::string types_key = "tokenizer.ggml.token_type";
  const std::vector<int> types = keys.integers(types_key, kNormal, kByte);
  if (types.size() != spec.tokens.size()) {
    keys.reject(types_key,
                fmt::format("has {} entries for {} tokens", types.size(), spec.tokens.size()));
  }
  for (int32_t id = 0; id < std::ssize(types); ++id) {
    if (types[id] == kNormal || types[id] == kByte) continue;
    std::string& text = spec.tokens[id];
    // Older converters marked the padding as user-defined.
    if (types[id] == kUnused || text == fmt::format("[PAD{}]", id)) {
      text.clear();
    } else {
      spec.added_tokens.push_back({text, id, types[id] != kUserDefined});
    }
  }
  // The tokenizer's size is what keeps the padding from being sampled.
  while (!spec.tokens.empty() && spec.tokens.back().empty()) spec.tokens.pop_back();
}

std::optional<int> token_id(const Metadata& keys, const std::string& role, size_t tokens) {
  const int last = static_cast<int>(tokens) - 1;
  const auto id = keys.integer("tokenizer.ggml." + role + "_token_id", -1, last);
  return id == -1 ? std::nullopt : id;
}

}  // namespace

TokenizerSpec read_tokenizer_spec(const Metadata& keys) {
  const std::string model = keys.text("tokenizer.ggml.model").value_or("none");
  if (model == "none" || model == "no_vocab") {
    fail("text needs a tokenizer and {} has none; use another file, or score --token-ids",
         keys.file_name());
  }
  if (model != "gpt2") {
    fail(
        "{} has a tokenizer of the kind {}, which Strait does not support; use a model with "
        "byte-level BPE like Qwen's",
        keys.file_name(), quote(model));
  }
  const auto pipeline = keys.text("tokenizer.ggml.pre");
  if (!pipeline) keys.reject("tokenizer.ggml.pre", "is missing");
  TokenizerSpec spec = pipeline_named(*pipeline, keys);
  read_vocabulary(keys, spec);
  if (!keys.contains("tokenizer.ggml.merges")) keys.reject("tokenizer.ggml.merges", "is missing");
  spec.merges = keys.texts("tokenizer.ggml.merges");

  const auto added = [&](const std::string& role, bool by_default) -> std::vector<int32_t> {
    const std::string key = "tokenizer.ggml.add_" + role + "_token";
    if (!keys.flag(key).value_or(by_default)) return {};
    const std::optional<int> id = token_id(keys, role, spec.tokens.size());
    if (!id) keys.reject("tokenizer.ggml." + role + "_token_id", "is missing");
    return {*id};
  };
  // Early files of Llama 3 do not say that it wants its first token.
  spec.prefix_ids = added("bos", pipeline->starts_with("llama"));
  spec.suffix_ids = added("eos", false);
  return spec;
}

std::optional<std::string> read_chat_template(const Metadata& keys) {
  return keys.text("tokenizer.chat_template");
}

std::map<std::string, std::string> read_named_tokens(const Metadata& keys) {
  const std::vector<std::string> tokens = keys.texts(kTokens);
  std::map<std::string, std::string> named;
  for (const auto& [role, variable] :
       {std::pair("bos", "bos_token"), std::pair("eos", "eos_token"),
        std::pair("unknown", "unk_token"), std::pair("padding", "pad_token")}) {
    if (const auto id = token_id(keys, role, tokens.size())) named[variable] = tokens[*id];
  }
  return named;
}

}  // namespace strait::gguf
