#include "engine/reply.h"

#include <algorithm>
#include <utility>

namespace strait {

using Reason = event::Finished::Reason;

Reply::Reply(int choice, Tokenizer tokenizer, ReplyParser parser, const ReadingRules& rules)
    : choice_(choice),
      rules_(rules),
      detokenizer_(std::move(tokenizer), rules.skip_special_tokens),
      parser_(std::move(parser)),
      stops_(rules.stops),
      loops_(rules.loop_detection) {}

void Reply::push(event::Token token, Finish finish, std::vector<Event>& events) {
  const int32_t id = token.id;
  events.push_back({choice_, event::ReplyToken{std::move(token)}});
  ++outcome_.reply_tokens;

  if (finish != Finish::kEndToken || rules_.include_stop) {
    const bool was_reasoning = parser_.in_reasoning();
    take(parser_.push(detokenizer_.push(id)), events);
    if (was_reasoning || parser_.in_reasoning()) ++outcome_.reasoning_tokens;
  }
  const bool loops = loops_.push(id) && outcome_.reply_tokens >= rules_.min_tokens;

  if (stops_.stopped()) {
    end(Reason::kStop, events);
  } else if (finish == Finish::kEndToken) {
    if (std::ranges::count(rules_.stop_tokens, id) > 0) outcome_.stop_token = id;
    end(Reason::kStop, events);
  } else if (finish != Finish::kNotYet) {
    end(finish == Finish::kContextFull ? Reason::kContextFull : Reason::kMaxTokens, events);
  } else if (loops) {
    end(Reason::kLoop, events);
  }
}

void Reply::take(std::vector<ReplyPiece> pieces, std::vector<Event>& events) {
  for (ReplyPiece& piece : pieces) {
    if (stops_.stopped()) return;
    if (piece.kind == ReplyPiece::Kind::kAnswer) {
      add_answer(rules_.stops.empty() ? std::move(piece.text) : match_stops(piece.text), events);
      continue;
    }
    // No stop string spans a call.
    add_answer(stops_.finish(), events);
    calls_begun_ += static_cast<int>(piece.kind == ReplyPiece::Kind::kCallStart);
    calls_ended_ += static_cast<int>(piece.kind == ReplyPiece::Kind::kCallEnd);
    events.push_back({choice_, std::move(piece)});
  }
}

std::string Reply::match_stops(std::string_view answer) {
  std::string text = stops_.push(answer);
  while (stops_.stopped() && outcome_.reply_tokens <= rules_.min_tokens) {
    text += *stops_.match();
    text += stops_.push(stops_.resume());
  }
  if (stops_.stopped() && rules_.include_stop) text += *stops_.match();
  return text;
}

void Reply::add_answer(std::string text, std::vector<Event>& events) const {
  if (text.empty()) return;
  events.push_back({choice_, ReplyPiece{ReplyPiece::Kind::kAnswer, std::move(text)}});
}

void Reply::end(Reason reason, std::vector<Event>& events) {
  bool broken_call = false;
  if (!stops_.stopped()) {
    using Ending = ReplyParser::Ending;
    take(parser_.push(detokenizer_.finish()), events);
    take(parser_.finish(reason == Reason::kStop ? Ending::kEndOfTurn : Ending::kCutOff), events);
    broken_call = parser_.has_broken_call();
    add_answer(stops_.finish(), events);
  }
  // What the parser held back may have completed a stop string too.
  if (stops_.stopped()) {
    reason = Reason::kStop;
    outcome_.stop_string = stops_.match();
    outcome_.stop_token.reset();
  }
  const bool calls = calls_ended_ > 0 && calls_ended_ == calls_begun_ && !broken_call;
  outcome_.reason = reason == Reason::kStop && calls ? Reason::kToolCalls : reason;
  events.push_back({choice_, outcome_});
  finished_ = true;
}

}  // namespace strait
