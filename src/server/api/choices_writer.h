#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "server/api.h"
#include "server/api/json_writer.h"
#include "server/api/logprobs.h"
#include "server/api/transcript.h"

namespace strait::server {

// What a chat or a completion asks to be told, and how.
struct ReplyShape {
  std::string id;
  bool stream = false;
  bool final_usage = false;    // in a last chunk without choices
  bool running_usage = false;  // a choice's own, in each of its chunks
  bool token_ids = false;
  bool tokens_as_ids = false;
  std::optional<int> logprobs;  // both count the likeliest tokens to show
  std::optional<int> prompt_logprobs;
};

// What the responses of chats and completions share: a list of choices, whole or in chunks, and
// their usage. A chunk holds one choice, and at most one kind of text.
class ChoicesWriter : public ReplyWriter {
 public:
  void take(std::span<const Event> events, std::string& out) final;
  void finish(std::string& out) final;
  void keep_alive(std::string& out) final;
  void fail(const Refusal& refusal, std::string& out) final;

 protected:
  struct Usage {
    int64_t prompt = 0;
    int64_t cached = 0;
    int64_t reply = 0;
    int64_t reasoning = 0;
  };

  struct Choice {
    int index = 0;
    Transcript unsent;
    Usage usage;
    ReplyPiece::Kind last_piece = ReplyPiece::Kind::kAnswer;
    int calls_sent = 0;
    int64_t characters_sent = 0;
  };

  ChoicesWriter(std::string_view object, ReplyShape shape, const Query& query,
                const ApiContext& context);

  // Whether a chunk of these events would tell the client anything.
  virtual bool has_news(const Transcript& unsent) const = 0;
  // The members of a choice that differ between the two APIs.
  virtual void write_text(JsonWriter& json, Choice& choice) const = 0;
  // Members beside the list of choices, in the body or in a choice's first chunk.
  virtual void write_opening(JsonWriter& /*json*/, const Transcript& /*first*/) const {}

  // prompt_token_ids and prompt_logprobs, as far as they were asked for.
  void write_prompt(JsonWriter& json, const Transcript& first) const;
  LogprobWriter logprob_writer(int top) const { return {tokenizer_, top, shape_.tokens_as_ids}; }
  const ReplyShape& shape() const { return shape_; }

 private:
  static bool starts_chunk(const Choice& choice, const Event& event);
  static void add(Choice& choice, const Event& event);
  static void write_usage(JsonWriter& json, const Usage& usage);

  void send_chunk(Choice& choice, std::string& out) const;
  void write_choice(JsonWriter& json, Choice& choice) const;
  Usage total_usage() const;

  ReplyShape shape_;
  const Tokenizer& tokenizer_;
  int replies_each_;
  std::string head_;  // the members that every chunk repeats
  std::vector<Choice> choices_;
};

}  // namespace strait::server
