#include "text/reply_parser.h"

#include <optional>
#include <string>
#include <utility>

#include "text/calls/call_scanner.h"
#include "text/reasoning_splitter.h"

namespace strait {
namespace {

using Kind = ReplyPiece::Kind;
using Pieces = std::vector<ReplyPiece>;

void append_pieces(Pieces& pieces, const Pieces& more) {
  for (const ReplyPiece& piece : more) append_piece(pieces, piece.kind, piece.text);
}

// Holds back calls inside reasoning. They count only if the turn ends with them, and are otherwise
// released as the text that they were.
class ReasoningCalls {
 public:
  explicit ReasoningCalls(CallScanner::Options options) : scanner_(std::move(options)) {}

  // The text that is now known to be reasoning.
  std::string push(std::string_view text) {
    held_ += text;
    return settle(scanner_.push(text));
  }

  // For a block that is closed or cut off.
  std::string release() { return std::exchange(held_, {}); }

  Pieces end_turn() {
    Pieces pieces;
    append_piece(pieces, Kind::kReasoning, settle(scanner_.end_turn()));
    if (calls_.empty()) append_piece(pieces, Kind::kReasoning, release());
    append_pieces(pieces, calls_);
    return pieces;
  }

 private:
  std::string settle(const Pieces& pieces) {
    for (const ReplyPiece& piece : pieces) {
      if (piece.kind == Kind::kAnswer) {
        calls_.clear();
      } else {
        append_piece(calls_, piece.kind, piece.text);
      }
    }
    const size_t settled = scanner_.answer_end() - std::exchange(released_, scanner_.answer_end());
    std::string text = held_.substr(0, settled);
    held_.erase(0, settled);
    return text;
  }

  CallScanner scanner_;
  std::string held_;
  size_t released_ = 0;
  Pieces calls_;  // since the last other text
};

}  // namespace

struct ReplyParser::State {
  Pieces route(const ReplyText& text) {
    Pieces pieces;
    append_piece(pieces, Kind::kReasoning,
                 reasoning_calls ? reasoning_calls->push(text.reasoning) : text.reasoning);
    if (reasoning_calls && !in_reasoning()) {
      append_piece(pieces, Kind::kReasoning, reasoning_calls->release());
    }
    if (answer_calls) {
      append_pieces(pieces, answer_calls->push(text.answer));
    } else {
      append_piece(pieces, Kind::kAnswer, text.answer);
    }
    return pieces;
  }

  bool in_reasoning() const { return splitter && splitter->in_reasoning(); }

  std::optional<ReasoningSplitter> splitter;
  // Both are set if the reply may call tools.
  std::optional<ReasoningCalls> reasoning_calls;
  std::optional<CallScanner> answer_calls;
  int calls_in_reasoning = 0;
};

ReplyParser::ReplyParser(const Options& options, const ToolUse& tool_use)
    : state_(std::make_unique<State>()) {
  if (options.in_reasoning || options.may_open_reasoning) {
    state_->splitter.emplace(options.in_reasoning, options.constrained);
  }
  if (options.tool_format == ToolFormat::kNone || tool_use.tools.empty() ||
      tool_use.choice == ToolUse::Choice::kNone) {
    return;
  }
  CallScanner::Options calls{std::make_shared<ToolSignatures>(read_signatures(tool_use.tools)),
                             options.tool_format == ToolFormat::kJson};
  state_->reasoning_calls.emplace(calls);
  calls.only_leading_calls = options.constrained;
  state_->answer_calls.emplace(std::move(calls));
}

ReplyParser::ReplyParser(const ReplyParser& other)
    : state_(std::make_unique<State>(*other.state_)) {}
ReplyParser::ReplyParser(ReplyParser&& other) noexcept = default;
ReplyParser::~ReplyParser() = default;

ReplyParser& ReplyParser::operator=(ReplyParser other) noexcept {
  state_ = std::move(other.state_);
  return *this;
}

Pieces ReplyParser::push(std::string_view text) {
  std::optional<ReasoningSplitter>& splitter = state_->splitter;
  return state_->route(splitter ? splitter->push(text) : ReplyText{.answer = std::string(text)});
}

Pieces ReplyParser::finish(Ending ending) {
  State& state = *state_;
  Pieces pieces = state.route(state.splitter ? state.splitter->finish() : ReplyText());
  if (!state.answer_calls) return pieces;
  const bool cut_off = ending == Ending::kCutOff;
  if (!in_reasoning()) {
    append_pieces(pieces, cut_off ? state.answer_calls->cut_off() : state.answer_calls->end_turn());
  } else if (cut_off) {
    append_piece(pieces, Kind::kReasoning, state.reasoning_calls->release());
  } else {
    append_pieces(pieces, state.reasoning_calls->end_turn());
    for (const ReplyPiece& piece : pieces) state.calls_in_reasoning += piece.kind == Kind::kCallEnd;
  }
  return pieces;
}

bool ReplyParser::in_reasoning() const { return state_->in_reasoning(); }

int ReplyParser::whole_calls() const {
  return state_->answer_calls ? state_->answer_calls->whole_calls() + state_->calls_in_reasoning
                              : 0;
}

bool ReplyParser::has_broken_call() const {
  return state_->answer_calls && state_->answer_calls->has_broken_call();
}

}  // namespace strait
