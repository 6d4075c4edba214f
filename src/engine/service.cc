#include "engine/service.h"

#include <algorithm>
#include <cmath>
#include <exception>
#include <utility>

#include "base/refusal.h"
#include "engine/engine_thread.h"
#include "engine/prepared_query.h"

namespace strait {
namespace {

event::Token with_top(event::Token token, size_t count) {
  token.top.resize(std::min(token.top.size(), count));
  return token;
}

class MailReader final : public Generation {
 public:
  MailReader(EngineThread& engine, Tokenizer tokenizer, PreparedQuery query,
             std::function<void()> wake)
      : engine_(engine),
        tokenizer_(std::move(tokenizer)),
        plan_(std::move(query.reading)),
        replies_(query.orders.size()),
        unfinished_(static_cast<int>(query.orders.size())),
        mailbox_(std::make_shared<Mailbox>(std::move(wake))),
        first_ticket_(engine.submit(std::move(query.orders), mailbox_)) {}

  ~MailReader() override {
    mailbox_->close();
    if (!done()) cancel_all();
  }

  std::vector<Event> poll() override {
    if (failure_) std::rethrow_exception(failure_);
    std::vector<Event> events;
    try {
      const std::optional<std::string> fault = mailbox_->collect(letters_);
      events.reserve(2 * letters_.size());
      for (Letter& letter : letters_) read(letter, events);
      if (fault && !done()) throw Refusal(Refusal::Kind::kInternal, *fault);
    } catch (...) {
      failure_ = std::current_exception();
      cancel_all();
      throw;
    }
    return events;
  }

  bool done() const override { return unfinished_ == 0; }

 private:
  void read(Letter& letter, std::vector<Event>& events) {
    const int choice = letter.choice;
    std::unique_ptr<Reply>& reply = replies_[choice];
    if (letter.kind == Letter::Kind::kStart) {
      start(letter, events);
    } else if (!reply) {
      return;  // the engine has run past a stop string or a loop
    } else {
      check(letter);
    }

    if (letter.kind == Letter::Kind::kReplyToken) {
      reply->push(with_top(std::move(letter.token), plan_.top_logprobs), letter.finish, events);
      if (!reply->finished()) return;
      if (letter.finish == Finish::kNotYet) engine_.cancel(first_ticket_ + choice, 1);
    } else {
      if (letter.kind == Letter::Kind::kPromptToken) {
        events.push_back(
            {choice, event::PromptToken{with_top(std::move(letter.token), plan_.prompt_logprobs)}});
      }
      if (letter.finish == Finish::kNotYet) return;
      events.push_back({choice, event::Finished{.reason = event::Finished::Reason::kMaxTokens}});
    }
    reply.reset();
    --unfinished_;
  }

  void start(const Letter& letter, std::vector<Event>& events) {
    const ReadingPlan::ForPrompt& prompt = plan_.prompts[letter.choice / plan_.replies_each];
    event::Started started = prompt.started;
    started.cached_tokens = letter.cached_tokens;
    started.time = letter.time;
    events.push_back({letter.choice, std::move(started)});
    replies_[letter.choice] =
        std::make_unique<Reply>(letter.choice, tokenizer_, prompt.parser, plan_.rules);
  }

  static void check(const Letter& letter) {
    try {
      if (letter.failure) std::rethrow_exception(letter.failure);
    } catch (const Error& error) {
      throw Refusal(Refusal::Kind::kInvalid, error.what());
    }
    if (!std::isfinite(letter.token.logprob)) {
      throw Refusal(Refusal::Kind::kInternal,
                    "the model's output is not a finite number; check its weights, or download "
                    "them again");
    }
  }

  void cancel_all() { engine_.cancel(first_ticket_, static_cast<int>(replies_.size())); }

  EngineThread& engine_;
  Tokenizer tokenizer_;
  ReadingPlan plan_;
  std::vector<std::unique_ptr<Reply>> replies_;  // by choice; null before it starts and once over
  int unfinished_;
  std::vector<Letter> letters_;
  std::exception_ptr failure_;
  std::shared_ptr<Mailbox> mailbox_;
  EngineThread::Ticket first_ticket_;
};

}  // namespace

struct Service::State {
  const TextModel& model;
  const Schedule& schedule;
  const FilterFactory* filters;
  EngineThread thread;
};

Service::Service(const TextModel& model, Engine& engine, int max_waiting,
                 const FilterFactory* filters)
    : state_(new State{model, engine.schedule(), filters, {engine, max_waiting}}) {}

Service::~Service() = default;

std::unique_ptr<Generation> Service::submit(const Query& query, std::function<void()> wake) {
  state_->thread.check_room();
  return std::make_unique<MailReader>(
      state_->thread, state_->model.tokenizer(),
      prepare_query(query, state_->model, state_->schedule, state_->filters), std::move(wake));
}

EngineLoad Service::load() const { return state_->thread.load(); }

std::optional<std::string> Service::fault() const { return state_->thread.fault(); }

}  // namespace strait
