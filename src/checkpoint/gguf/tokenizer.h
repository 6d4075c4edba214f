#pragma once

#include <array>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "checkpoint/gguf/metadata.h"
#include "text/tokenizer_spec.h"

namespace strait::gguf {

// Throws if the file has no tokenizer, or one that is not byte-level BPE of a known kind.
TokenizerSpec read_tokenizer_spec(const Metadata& keys);

// A base model may have none.
std::optional<std::string> read_chat_template(const Metadata& keys);

// The template's variables bos_token, eos_token and so on.
std::map<std::string, std::string> read_named_tokens(const Metadata& keys);

// The converter keeps only one of a model's end tokens. These are the others that the families use.
inline constexpr std::array<std::string_view, 4> kEndTokens = {"<|endoftext|>", "<|end_of_text|>",
                                                               "<|eot_id|>", "<|eom_id|>"};

}  // namespace strait::gguf
