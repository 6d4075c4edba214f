#include "server/api/responses_writer.h"

#include <utility>

#include "engine/text_model.h"
#include "server/api/json_writer.h"
#include "server/api/logprobs.h"
#include "server/api/part_writer.h"
#include "server/api/stamps.h"

namespace strait::server {
namespace {

using Reason = event::Finished::Reason;

constexpr std::string_view kInProgress = "in_progress";
constexpr std::string_view kCompleted = "completed";
constexpr std::string_view kIncomplete = "incomplete";
constexpr std::string_view kFailed = "failed";

// How one kind of output item, and the one text in it, are spelled.
struct Spelling {
  std::string_view type;
  std::string_view id_prefix;
  std::string_view text_events;  // before .delta and .done
  std::string_view text_key;
  // Only for the kinds that hold their text in a list of parts.
  std::string_view part_type;
  std::string_view part_list = "content";
  std::string_view part_events = "response.content_part";
  std::string_view part_index = "content_index";
};

constexpr Spelling kMessage{"message", "msg_", "response.output_text", "text", "output_text"};
constexpr Spelling kReasoning{"reasoning", "rs_", "response.reasoning_text", "text",
                              "reasoning_text"};
constexpr Spelling kSummary{.type = "reasoning",
                            .id_prefix = "rs_",
                            .text_events = "response.reasoning_summary_text",
                            .text_key = "text",
                            .part_type = "summary_text",
                            .part_list = "summary",
                            .part_events = "response.reasoning_summary_part",
                            .part_index = "summary_index"};
constexpr Spelling kFunctionCall{"function_call", "fc_", "response.function_call_arguments",
                                 "arguments"};
constexpr Spelling kCustomCall{"custom_tool_call", "ctc_", "response.custom_tool_call_input",
                               "input"};

struct Item {
  bool is_call() const { return spelling->part_type.empty(); }

  const Spelling* spelling = nullptr;
  std::string id;
  std::string_view status = kInProgress;
  std::string text;  // as far as it is sent

  ClientTool tool;
  std::string call_id;
  CustomInput input;
};

class ResponsesWriter final : public PartWriter {
 public:
  ResponsesWriter(const ApiContext& context, ResponseForm form)
      : context_(context), form_(std::move(form)) {}

  void finish(std::string& out) override { end(cut_short() ? kIncomplete : kCompleted, out); }

  // Codex's idle timer counts only events, so a comment would not do.
  void keep_alive(std::string& out) override {
    begun_ ? send_response(out, "response.in_progress") : begin(out);
  }

  void fail(const Refusal& refusal, std::string& out) override {
    begin(out);
    failure_ = refusal;
    end(kFailed, out);
  }

 private:
  // Gives each answer the tokens that spell it, and not those of reasoning, calls or markup.
  void observe(const Event& event) override {
    if (!form_.logprobs) return;
    if (const auto* token = std::get_if<event::ReplyToken>(&event.what)) held_.push_back(*token);
    const auto* piece = std::get_if<ReplyPiece>(&event.what);
    if (!piece) return;
    tokens_.resize(reply().parts.size());
    if (piece->kind != ReplyPiece::Kind::kAnswer) return held_.clear();
    take_tokens(piece->text, tokens_.back());
  }

  // Moves the held tokens that overlap the text. Those after it may belong to the next piece.
  void take_tokens(std::string_view text, std::vector<event::Token>& tokens) {
    const Tokenizer& tokenizer = context_.model.tokenizer();
    std::string bytes;
    for (const event::Token& token : held_) bytes += tokenizer.token_bytes(token.id);
    const size_t found = bytes.find(text);
    const size_t start = found == std::string::npos ? 0 : found;
    const size_t stop = found == std::string::npos ? bytes.size() : found + text.size();
    auto token = held_.begin();
    for (size_t end = 0; end < stop; ++token) {
      end += tokenizer.token_bytes(token->id).size();
      if (end > start) tokens.push_back(std::move(*token));
    }
    held_.erase(held_.begin(), token);
  }

  void begin(std::string& out) override {
    if (std::exchange(begun_, true)) return;
    send_response(out, "response.created");
    send_response(out, "response.in_progress");
  }

  void open(size_t index, std::string& out) override {
    const Part& part = reply().parts[index];
    Item& item = items_.emplace_back();
    if (part.kind == Part::Kind::kCall) {
      item.tool = form_.tools.client_tool(part.name);
      item.call_id = random_id("call_");
      item.spelling = item.tool.custom ? &kCustomCall : &kFunctionCall;
    } else if (part.kind == Part::Kind::kReasoning) {
      item.spelling = form_.summary ? &kSummary : &kReasoning;
    } else {
      item.spelling = &kMessage;
    }
    item.id = random_id(item.spelling->id_prefix);
    sent_tokens_ = 0;
    send_item(out, index, ".added");
    send_part(out, index, ".added");
  }

  void extend(size_t index, std::string_view text, std::string& out) override {
    Item& item = items_[index];
    if (item.tool.custom) return send_delta(out, index, item.input.read(reply().parts[index].text));
    send_delta(out, index, text);
  }

  void close(size_t index, std::string& out) override {
    Item& item = items_[index];
    const Part& part = reply().parts[index];
    if (item.tool.custom) send_delta(out, index, item.input.read_last(part.text));
    const bool last = index + 1 == reply().parts.size();
    item.status = !part.ended && last && cut_short() ? kIncomplete : kCompleted;

    send_in_item(out, index, item.spelling->text_events, ".done", [&](JsonWriter& json) {
      if (item.is_call()) json.field("name", item.tool.name);
      json.field(item.spelling->text_key, item.text);
      write_logprobs(json, index, 0, sent_tokens_);
    });
    send_part(out, index, ".done");
    send_item(out, index, ".done");
  }

  bool cut_short() const {
    const Reason reason = reply().finished->reason;
    return reason != Reason::kStop && reason != Reason::kToolCalls;
  }

  void end(std::string_view status, std::string& out) {
    status_ = status;
    for (Item& item : items_) {
      if (item.status == kInProgress) item.status = kIncomplete;
    }
    if (form_.stream) return send_response(out, std::string("response.").append(status));
    append_object(out, [&](JsonWriter& json) { write_response(json); });
  }

  void send(std::string& out, std::string_view type, auto&& write_members) {
    if (!form_.stream) return;
    append_event(out, type, [&](JsonWriter& json) {
      json.field("type", type);
      json.field("sequence_number", sequence_number_++);
      write_members(json);
    });
  }

  void send_response(std::string& out, std::string_view type) {
    send(out, type,
         [&](JsonWriter& json) { json.key("response").object([&] { write_response(json); }); });
  }

  void send_item(std::string& out, size_t index, std::string_view stage) {
    send(out, std::string("response.output_item").append(stage), [&](JsonWriter& json) {
      json.field("output_index", index);
      json.key("item").object([&] { write_item(json, index); });
    });
  }

  void send_in_item(std::string& out, size_t index, std::string_view events, std::string_view stage,
                    auto&& write_members) {
    const Item& item = items_[index];
    send(out, event_type_.assign(events).append(stage), [&](JsonWriter& json) {
      json.field("item_id", item.id);
      json.field("output_index", index);
      if (!item.is_call()) json.field(item.spelling->part_index, 0);
      write_members(json);
    });
  }

  void send_part(std::string& out, size_t index, std::string_view stage) {
    const Item& item = items_[index];
    if (item.is_call()) return;
    send_in_item(out, index, item.spelling->part_events, stage, [&](JsonWriter& json) {
      json.key("part").object([&] { write_part(json, index); });
    });
  }

  void send_delta(std::string& out, size_t index, std::string_view text) {
    if (text.empty()) return;
    Item& item = items_[index];
    item.text += text;
    const size_t first = std::exchange(sent_tokens_, tokens_of(index).size());
    send_in_item(out, index, item.spelling->text_events, ".delta", [&](JsonWriter& json) {
      json.field("delta", text);
      write_logprobs(json, index, first, sent_tokens_);
    });
  }

  std::span<const event::Token> tokens_of(size_t index) const {
    return form_.logprobs ? tokens_[index] : std::span<const event::Token>();
  }

  void write_logprobs(JsonWriter& json, size_t index, size_t first, size_t end) const {
    if (items_[index].spelling != &kMessage) return;
    const LogprobWriter writer{context_.model.tokenizer(), form_.top_logprobs};
    writer.write_list(json.key("logprobs"), tokens_of(index).subspan(first, end - first));
  }

  void write_part(JsonWriter& json, size_t index) const {
    const Item& item = items_[index];
    json.field("type", item.spelling->part_type);
    json.field("text", item.text);
    if (item.spelling == &kMessage) json.key("annotations").raw("[]");
    write_logprobs(json, index, 0, item.text.empty() ? 0 : tokens_of(index).size());
  }

  void write_item(JsonWriter& json, size_t index) const {
    const Item& item = items_[index];
    json.field("id", item.id);
    json.field("type", item.spelling->type);
    json.field("status", item.status);
    if (item.is_call()) {
      json.field("call_id", item.call_id);
      json.field("name", item.tool.name);
      if (!item.tool.space.empty()) json.field("namespace", item.tool.space);
      return json.field(item.spelling->text_key, item.text);
    }
    if (item.spelling == &kMessage) json.field("role", "assistant");
    if (item.spelling == &kReasoning) json.key("summary").raw("[]");
    json.key(item.spelling->part_list).array([&] {
      if (!item.text.empty()) json.object([&] { write_part(json, index); });
    });
  }

  void write_response(JsonWriter& json) const {
    json.field("id", id_);
    json.field("object", "response");
    json.field("created_at", created_at_);
    json.field("model", context_.model_names.front());
    json.field("status", status_);
    write_error(json.key("error"));
    write_incomplete_details(json.key("incomplete_details"));
    json.key("output").array([&] {
      for (size_t index = 0; index < items_.size(); ++index) {
        json.object([&] { write_item(json, index); });
      }
    });
    write_usage(json.key("usage"));
    json.field("store", false);
    json.raw(form_.settings);
  }

  void write_error(JsonWriter& json) const {
    if (!failure_) return json.value(nullptr);
    json.object([&] {
      json.field("code", http_status(failure_->kind()) < 500 ? "invalid_prompt" : "server_error");
      json.field("message", failure_->what());
    });
  }

  void write_incomplete_details(JsonWriter& json) const {
    if (status_ != kIncomplete) return json.value(nullptr);
    // The API has no reason that fits a loop.
    const bool looped = reply().finished->reason == Reason::kLoop;
    json.object([&] { json.key("reason").raw(looped ? "null" : R"("max_output_tokens")"); });
  }

  void write_usage(JsonWriter& json) const {
    if (status_ == kInProgress || status_ == kFailed) return json.value(nullptr);
    const event::Started& started = *reply().started;
    const event::Finished& finished = *reply().finished;
    json.object([&] {
      json.field("input_tokens", started.prompt->size());
      json.key("input_tokens_details").object([&] {
        json.field("cached_tokens", started.cached_tokens);
        json.field("cache_write_tokens", 0);
      });
      json.field("output_tokens", finished.reply_tokens);
      json.key("output_tokens_details").object([&] {
        json.field("reasoning_tokens", finished.reasoning_tokens);
      });
      json.field("total_tokens", started.prompt->size() + finished.reply_tokens);
    });
  }

  const ApiContext& context_;
  const ResponseForm form_;
  const std::string id_ = random_id("resp_");
  const int64_t created_at_ = unix_seconds();

  std::string_view status_ = kInProgress;
  std::optional<Refusal> failure_;
  std::vector<Item> items_;  // one for each part that has been opened

  bool begun_ = false;
  int64_t sequence_number_ = 0;
  std::string event_type_;  // kept, so that a delta allocates nothing

  std::vector<event::Token> held_;                 // not yet text
  std::vector<std::vector<event::Token>> tokens_;  // of each part
  size_t sent_tokens_ = 0;                         // of the last item
};

}  // namespace

std::unique_ptr<ReplyWriter> make_responses_writer(const ApiContext& context, ResponseForm form) {
  return std::make_unique<ResponsesWriter>(context, std::move(form));
}

}  // namespace strait::server
