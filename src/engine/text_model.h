#pragma once

#include <atomic>
#include <cstdint>
#include <optional>
#include <string>

#include "checkpoint/generation_config.h"
#include "engine/model_files.h"
#include "engine/query.h"
#include "engine/text_options.h"
#include "text/chat_encoder.h"
#include "text/tokenizer.h"

namespace strait {

// The text side of a model: its tokenizer, chat template and defaults. Any number of threads may
// use one.
class TextModel {
 public:
  // Fails on a bad option. If the model's own template is missing or broken, only chats fail.
  explicit TextModel(const ModelFiles& files, const TextOptions& options = {});

  const Tokenizer& tokenizer() const { return tokenizer_; }

  // The tokens that a query with this prompt would run, however many. Throws if it is invalid.
  ChatPrompt encode(const Prompt& prompt, bool with_text = false) const;
  // No more than encode() would give, known from the prompt's size alone.
  int64_t least_tokens(const Prompt& prompt) const;

  bool has_chat_template() const { return has_chat_template_; }
  // Why chats are refused, or empty if they are not.
  const std::string& chat_problem() const { return chat_problem_; }
  ToolFormat tool_format() const { return chat_ ? chat_->tool_format() : ToolFormat::kNone; }
  // Whether replies to a chat can have reasoning.
  bool reasons() const { return chat_ && chat_->reasons(); }

  // What a query gets where it is silent. Its stop_tokens are all of the model's end tokens.
  const GenerationConfig& defaults() const { return defaults_; }
  // Such as "temperature 0.6, top_k 20".
  std::string describe_defaults() const;
  // For a reply whose query names no seed.
  uint64_t draw_seed() const;

 private:
  void load_chat(const ModelFiles& files, const TextOptions& options);
  void add_end_token(std::string_view text);

  Tokenizer tokenizer_;
  size_t longest_token_ = 1;  // in bytes
  GenerationConfig defaults_;
  bool has_chat_template_ = true;
  std::optional<ChatEncoder> chat_;
  std::string chat_problem_;
  uint64_t seed_;
  mutable std::atomic<uint64_t> seeds_drawn_ = 0;
};

Tokenizer load_tokenizer(const ModelFiles& files);

}  // namespace strait
