#include "library/event_stream.h"

#include <utility>

namespace strait::library {
namespace {

strait_event_kind to_kind(ReplyPiece::Kind kind) {
  switch (kind) {
    case ReplyPiece::Kind::kReasoning:
      return STRAIT_EVENT_REASONING;
    case ReplyPiece::Kind::kCallStart:
      return STRAIT_EVENT_CALL_START;
    case ReplyPiece::Kind::kCallArguments:
      return STRAIT_EVENT_CALL_ARGUMENTS;
    case ReplyPiece::Kind::kCallEnd:
      return STRAIT_EVENT_CALL_END;
    case ReplyPiece::Kind::kAnswer:
      break;
  }
  return STRAIT_EVENT_ANSWER;
}

strait_finish to_finish(event::Finished::Reason reason) {
  using Reason = event::Finished::Reason;
  switch (reason) {
    case Reason::kToolCalls:
      return STRAIT_FINISH_TOOL_CALLS;
    case Reason::kMaxTokens:
      return STRAIT_FINISH_MAX_TOKENS;
    case Reason::kContextFull:
      return STRAIT_FINISH_CONTEXT_FULL;
    case Reason::kLoop:
      return STRAIT_FINISH_REPETITION;
    case Reason::kStop:
      break;
  }
  return STRAIT_FINISH_STOP;
}

struct ViewWriter {
  void operator()(const event::Started& started) const {
    view.kind = STRAIT_EVENT_START;
    view.prompt_tokens = static_cast<int32_t>(started.prompt->size());
    view.cached_tokens = started.cached_tokens;
    show(started.prompt_text);
  }

  void operator()(const event::PromptToken& token) const { show(STRAIT_EVENT_PROMPT_TOKEN, token); }
  void operator()(const event::ReplyToken& token) const { show(STRAIT_EVENT_TOKEN, token); }

  void operator()(const ReplyPiece& piece) const {
    view.kind = to_kind(piece.kind);
    show(piece.text);
  }

  void operator()(const event::Finished& finished) const {
    view.kind = STRAIT_EVENT_FINISH;
    view.finish = to_finish(finished.reason);
    view.reply_tokens = finished.reply_tokens;
    view.reasoning_tokens = finished.reasoning_tokens;
    if (finished.stop_string) show(*finished.stop_string);
  }

  void show(const std::string& text) const {
    view.text = text.c_str();
    view.text_size = text.size();
  }

  void show(strait_event_kind kind, const event::Token& token) const {
    view.kind = kind;
    view.token = token.id;
    view.logprob = token.logprob;
    top.reserve(token.top.size());
    for (const auto& [id, logprob] : token.top) top.push_back({id, logprob});
    view.top = top.data();
    view.top_count = top.size();
  }

  strait_event& view;
  std::vector<strait_logprob>& top;
};

}  // namespace

EventStream::KeptEvent::KeptEvent(Event event)
    : source(std::move(event)), view{.choice = source.choice, .text = ""} {
  std::visit(ViewWriter{view, top}, source.what);
}

EventStream::EventStream(std::shared_ptr<LoadedModel> model, const Query& query)
    : model_(std::move(model)), generation_(model_->service().submit(query, [this] { ring(); })) {}

strait_status EventStream::next(std::optional<Clock::time_point> deadline,
                                const strait_event*& event) {
  std::unique_lock lock(bell_mutex_);
  while (true) {
    const auto has_rung = [this, before = rings_] { return rings_ != before; };
    lock.unlock();
    if (const strait_status status = take(event); status != STRAIT_TIMEOUT) return status;
    lock.lock();
    if (!deadline) {
      bell_.wait(lock, has_rung);
    } else if (!bell_.wait_until(lock, *deadline, has_rung)) {
      return STRAIT_TIMEOUT;
    }
  }
}

strait_status EventStream::take(const strait_event*& event) {
  const std::scoped_lock lock(mutex_);
  if (failure_) std::rethrow_exception(failure_);
  if (!generation_) return STRAIT_CANCELLED;
  if (taken_ == events_.size()) {
    if (generation_->done()) return STRAIT_DONE;
    try {
      for (Event& fresh : generation_->poll()) events_.emplace_back(std::move(fresh));
    } catch (...) {
      failure_ = std::current_exception();  // events may be lost, so the stream must not go on
      generation_.reset();
      throw;
    }
    if (taken_ == events_.size()) return STRAIT_TIMEOUT;
  }
  event = &events_[taken_++].view;
  return STRAIT_OK;
}

void EventStream::cancel() {
  const std::scoped_lock lock(mutex_);
  generation_.reset();
  ring();
}

void EventStream::ring() {
  const std::scoped_lock lock(bell_mutex_);
  ++rings_;
  bell_.notify_all();
}

}  // namespace strait::library
