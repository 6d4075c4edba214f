#include "text/grammar/reply_filter.h"

#include <algorithm>
#include <climits>
#include <deque>
#include <string_view>
#include <utility>

#include "base/error.h"
#include "text/grammar/call_grammar.h"
#include "text/reasoning_splitter.h"

namespace strait::grammar {
namespace {

using Mask = std::span<uint32_t>;

constexpr std::string_view kBlanks = " \t\r\n";
constexpr int kUnlimited = INT_MAX / 2;

bool allows(std::span<const uint32_t> mask, int32_t token) {
  return static_cast<size_t>(token / 32) < mask.size() && (mask[token / 32] >> token % 32 & 1) != 0;
}

void allow(Mask mask, int32_t token) { mask[token / 32] |= 1U << token % 32; }

void ban(Mask mask, int32_t token) {
  if (allows(mask, token)) mask[token / 32] ^= 1U << token % 32;
}

// Clears what lies past the end of `kept` too.
void intersect(Mask mask, std::span<const uint32_t> kept) {
  const size_t shared = std::min(mask.size(), kept.size());
  for (size_t i = 0; i < shared; ++i) mask[i] &= kept[i];
  std::ranges::fill(mask.subspan(shared), 0);
}

bool is_empty(Mask mask) {
  return std::ranges::all_of(mask, [](uint32_t word) { return word == 0; });
}

// Looks for a marker in text that comes in pieces.
class MarkerSearch {
 public:
  explicit MarkerSearch(std::string_view marker) : marker_(marker) {}

  // Whether the byte completes the marker.
  bool push(char byte) {
    begun_ += byte;
    while (!marker_.starts_with(begun_)) begun_.erase(0, 1);
    return missing().empty();
  }
  bool has_begun() const { return !begun_.empty(); }
  std::string_view missing() const { return marker_.substr(begun_.size()); }

 private:
  std::string_view marker_;
  std::string begun_;
};

enum class Stage : uint8_t { kUndecided, kReasoning, kAnswer, kEnded };

// All that a token can change in a filter, and is cheap to copy.
struct Place {
  std::shared_ptr<Matcher> matcher_;
  MarkerSearch last_text_;
  MarkerSearch think_close_{kThinkClose};
  MarkerSearch call_open_{kCallOpen};

  Stage stage_ = Stage::kAnswer;
  int budget_ = 0;  // what is left of it
  std::deque<int32_t> forced_;
  bool needs_answer_ = false;  // the reasoning was cut short, and no token has followed
  std::string opening_;        // the text while it could become <think>
};

// Follows a reply's text as the reply parser does, so that both see the answer start at one place.
class ReplyFilter final : public TokenFilter, private Place {
 public:
  explicit ReplyFilter(std::shared_ptr<const FilterPlan> plan)
      : Place{.matcher_ = plan->answer ? plan->answer->start() : nullptr,
              .last_text_ = MarkerSearch(plan->last_text),
              .budget_ = plan->thinking_budget.value_or(0)},
        plan_(std::move(plan)),
        think_open_(plan_->tokenizer.find(kThinkOpen)) {
    if (plan_->in_reasoning) {
      open_reasoning();
    } else if (plan_->may_open_reasoning) {
      stage_ = Stage::kUndecided;
    }
  }

  int free_tokens() const override {
    if (matcher_ || !forced_.empty() || needs_answer_ || stage_ == Stage::kEnded ||
        !plan_->banned_sequences.empty() || !plan_->allowed.empty()) {
      return 0;
    }
    // The last text ends with a tag, which shares no token with the text before it.
    int to_end = plan_->last_text.empty() ? kUnlimited : last_text_.has_begun() ? 1 : 2;
    // Any token of the answer may open a call.
    if (plan_->call) to_end = std::min(to_end, stage_ == Stage::kReasoning ? 2 : 1);
    if (stage_ == Stage::kAnswer || !plan_->thinking_budget) return to_end;
    return std::min(to_end,
                    stage_ == Stage::kUndecided ? 1 + std::min(budget_, kUnlimited) : budget_);
  }

  void restrict(Mask mask) override {
    if (!forced_.empty()) {
      std::ranges::fill(mask, 0);
      allow(mask, forced_.front());
      return;
    }
    const bool grammar_applies = matcher_ && stage_ != Stage::kReasoning && stage_ != Stage::kEnded;
    // The tokens beside the grammar's that may come.
    std::vector<int32_t> exits;
    if (stage_ == Stage::kEnded || (grammar_applies && matcher_->complete())) {
      exits = plan_->end_tokens;
    }
    const bool may_end = !exits.empty();
    if (grammar_applies && stage_ == Stage::kUndecided && think_open_)
      exits.push_back(*think_open_);
    std::erase_if(exits, [&](int32_t token) { return !allows(mask, token); });

    if (stage_ == Stage::kEnded) {
      std::ranges::fill(mask, 0);
    } else if (grammar_applies) {
      intersect(mask, matcher_->next_tokens());
    } else if (matcher_ || needs_answer_) {
      for (const int32_t token : plan_->end_tokens) ban(mask, token);
    }
    for (const int32_t token : exits) allow(mask, token);
    apply_lists(mask);
    if (!is_empty(mask)) return;
    if (!may_end) {
      fail(
          "no token meets all of the request's constraints here; loosen the format, bad_words or "
          "allowed_token_ids");
    }
    allow(mask, plan_->end_tokens.front());
  }

  void accept(int32_t token) override {
    if (!plan_->banned_sequences.empty()) tokens_.push_back(token);
    if (!forced_.empty()) {
      forced_.pop_front();
      return;
    }
    needs_answer_ = false;
    const Tokenizer& tokenizer = plan_->tokenizer;
    const std::string_view text = tokenizer.is_special(token) ? "" : tokenizer.token_bytes(token);
    if (stage_ == Stage::kEnded) return;
    if (stage_ == Stage::kReasoning) {
      continue_reasoning(text);
    } else if (stage_ == Stage::kUndecided && token == think_open_) {
      open_reasoning();
    } else if (matcher_) {
      continue_grammar(token);
    } else if (stage_ == Stage::kUndecided) {
      decide(text);
    } else {
      continue_answer(text);
    }
  }

  void mark() override {
    marked_ = static_cast<const Place&>(*this);
    marked_tokens_ = tokens_.size();
    matched_since_mark_ = 0;
  }

  void rewind() override {
    static_cast<Place&>(*this) = marked_;
    tokens_.resize(marked_tokens_);
    if (matcher_) matcher_->roll_back(matched_since_mark_);
  }

 private:
  void apply_lists(Mask mask) const {
    if (!plan_->allowed.empty()) intersect(mask, plan_->allowed);
    for (const std::vector<int32_t>& sequence : plan_->banned_sequences) {
      const size_t before = sequence.size() - 1;
      if (before <= tokens_.size() &&
          std::equal(sequence.begin(), sequence.end() - 1, tokens_.end() - before)) {
        ban(mask, sequence.back());
      }
    }
  }

  void force(std::string_view text) {
    const std::vector<int32_t> tokens = plan_->tokenizer.encode(MarkedText(std::string(text)));
    forced_.insert(forced_.end(), tokens.begin(), tokens.end());
  }

  void decide(std::string_view text) {
    opening_ += text;
    opening_.erase(0, opening_.find_first_not_of(kBlanks));
    if (opening_.starts_with(kThinkOpen)) {
      open_reasoning();
    } else if (!kThinkOpen.starts_with(opening_)) {
      stage_ = Stage::kAnswer;
      continue_answer(opening_);
    }
  }

  void open_reasoning() {
    stage_ = Stage::kReasoning;
    if (plan_->thinking_budget == 0) close_reasoning(kThinkClose);
  }

  void continue_reasoning(std::string_view text) {
    if (std::ranges::any_of(text, [&](char byte) { return think_close_.push(byte); })) {
      stage_ = Stage::kAnswer;
      if (matcher_) force("\n\n");
    } else if (matcher_ && think_close_.missing() == ">") {
      // Where the tag is spelled out, its last token could carry text that no grammar has seen.
      close_reasoning(">");
    } else if (plan_->thinking_budget && --budget_ == 0) {
      close_reasoning(kThinkClose);
    }
  }

  void close_reasoning(std::string_view text) {
    force(text);
    force("\n\n");
    stage_ = Stage::kAnswer;
    needs_answer_ = true;
  }

  void continue_grammar(int32_t token) {
    stage_ = Stage::kAnswer;
    if (matcher_->accept(token)) {
      if (matcher_ == marked_.matcher_) ++matched_since_mark_;
      if (plan_->call && matcher_->complete()) end_call();
      return;
    }
    if (std::ranges::find(plan_->end_tokens, token) == plan_->end_tokens.end()) {
      fail("token {} does not fit the grammar", token);
    }
    stage_ = Stage::kEnded;
  }

  void await_call(std::string_view text) {
    if (!std::ranges::any_of(text, [&](char byte) { return call_open_.push(byte); })) {
      if (call_open_.missing() != ">") return;
      force(">");  // as for a spelled-out </think>
    }
    call_open_ = MarkerSearch(kCallOpen);
    matcher_ = plan_->call->start();
  }

  void end_call() {
    matcher_.reset();
    if (!plan_->last_text.empty()) stage_ = Stage::kEnded;
  }

  void continue_answer(std::string_view text) {
    if (plan_->call) return await_call(text);
    if (plan_->last_text.empty()) return;
    for (const char byte : text) {
      if (kBlanks.find(byte) == std::string_view::npos && last_text_.push(byte)) {
        stage_ = Stage::kEnded;
      }
    }
  }

  std::shared_ptr<const FilterPlan> plan_;
  std::optional<int32_t> think_open_;
  std::vector<int32_t> tokens_;

  Place marked_{.last_text_ = last_text_};
  size_t marked_tokens_ = 0;
  int matched_since_mark_ = 0;  // by the matcher of that place
};

}  // namespace

std::unique_ptr<TokenFilter> make_reply_filter(std::shared_ptr<const FilterPlan> plan) {
  return std::make_unique<ReplyFilter>(std::move(plan));
}

}  // namespace strait::grammar
