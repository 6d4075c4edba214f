#include "engine/engine_thread.h"

#include <new>
#include <utility>

#include "base/refusal.h"

namespace strait {

EngineThread::EngineThread(Engine& engine, int max_waiting)
    : engine_(engine), max_waiting_(max_waiting), thread_([this] { run(); }) {}

EngineThread::~EngineThread() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  ordered_.notify_one();
  thread_.join();
}

// An empty queue takes any query, so that trying again later is always a remedy.
void EngineThread::require_room(const Queued& more) const {
  if (fault_) throw Refusal(Refusal::Kind::kInternal, *fault_);
  if (queued_.replies == 0) return;
  if (queued_.replies + more.replies > max_waiting_ ||
      queued_.tokens + more.tokens > kMaxWaitingTokens) {
    throw Refusal(Refusal::Kind::kQueueFull,
                  fmt::format("the queue is full: {} replies to {} prompt tokens are waiting; try "
                              "again later",
                              queued_.replies, queued_.tokens));
  }
}

void EngineThread::check_room() const {
  const std::scoped_lock lock(mutex_);
  require_room({1, 0});
}

EngineThread::Ticket EngineThread::submit(std::vector<Order> orders,
                                          std::shared_ptr<Mailbox> mailbox) {
  Queued more{std::ssize(orders), 0};
  for (const Order& order : orders) more.tokens += std::ssize(*order.prompt);

  std::unique_lock lock(mutex_);
  require_room(more);
  const Ticket first = next_ticket_;
  submissions_.push_back({first, std::move(orders), std::move(mailbox)});
  next_ticket_ += more.replies;
  untaken_ += more.replies;
  queued_.replies += more.replies;
  queued_.tokens += more.tokens;
  lock.unlock();
  ordered_.notify_one();
  return first;
}

void EngineThread::cancel(Ticket first, int count) {
  {
    const std::scoped_lock lock(mutex_);
    for (int index = 0; index < count; ++index) cancellations_.push_back(first + index);
  }
  ordered_.notify_one();
}

EngineLoad EngineThread::load() const {
  const std::scoped_lock lock(mutex_);
  EngineLoad load = load_;
  load.waiting += static_cast<int>(untaken_);
  return load;
}

std::optional<std::string> EngineThread::fault() const {
  const std::scoped_lock lock(mutex_);
  return fault_;
}

void EngineThread::run() {
  try {
    while (await_work()) {
      if (!taken_submissions_.empty() || !taken_cancellations_.empty()) {
        carry_out_orders();
        publish();
      }
      if (!engine_.idle()) {
        step();
        publish();
      }
    }
  } catch (const std::bad_alloc&) {
    fail_all("it ran out of memory");
  } catch (const std::exception& error) {
    fail_all(error.what());
  }
}

bool EngineThread::await_work() {
  std::unique_lock lock(mutex_);
  ordered_.wait(lock, [&] {
    return stopping_ || !engine_.idle() || !submissions_.empty() || !cancellations_.empty();
  });
  taken_submissions_.swap(submissions_);
  taken_cancellations_.swap(cancellations_);
  return !stopping_;
}

void EngineThread::carry_out_orders() {
  for (Submission& submission : taken_submissions_) {
    int choice = 0;
    for (auto& [prompt, request] : submission.orders) {
      Route route{submission.first + choice, submission.mailbox, choice,
                  static_cast<int>(prompt->size())};
      ++choice;
      ++taken_;
      if (request.max_tokens == 0 && !request.score) {
        post(route, {.finish = Finish::kMaxTokens, .time = std::chrono::steady_clock::now()});
        continue;
      }
      request.prompt = *prompt;  // the scheduler keeps one copy of equal prompts
      const RequestId id = engine_.add(std::move(request));
      ids_.emplace(route.ticket, id);
      routes_.emplace(id, std::move(route));
    }
  }
  taken_submissions_.clear();

  for (const Ticket ticket : taken_cancellations_) {
    if (const auto found = ids_.find(ticket); found != ids_.end()) {
      engine_.cancel(found->second);
      forget(found->second);
    }
  }
  taken_cancellations_.clear();
}

void EngineThread::step() {
  const auto time = std::chrono::steady_clock::now();
  const std::span<const TokenEvent> events = engine_.step();
  for (const StartEvent& start : engine_.started()) {
    post(routes_.at(start.request), {.cached_tokens = start.cached_tokens, .time = time});
  }
  for (const TokenEvent& event : events) {
    post(routes_.at(event.request),
         {.kind = event.of_prompt ? Letter::Kind::kPromptToken : Letter::Kind::kReplyToken,
          .finish = event.finish,
          .token = {event.token, event.logprob, event.rank, {event.top.begin(), event.top.end()}},
          .failure = event.failure});
    if (event.finish != Finish::kNotYet) forget(event.request);
  }
}

void EngineThread::post(Route& route, Letter letter) {
  leave_queue(route);
  letter.choice = route.choice;
  if (route.mailbox->write(std::move(letter))) written_.push_back(route.mailbox);
}

void EngineThread::leave_queue(Route& route) {
  if (route.queued_tokens == 0) return;
  ++dequeued_.replies;
  dequeued_.tokens += std::exchange(route.queued_tokens, 0);
}

void EngineThread::forget(RequestId id) {
  auto node = routes_.extract(id);
  leave_queue(node.mapped());
  ids_.erase(node.mapped().ticket);
}

// The figures go first, so that whoever has read a reply finds it counted.
void EngineThread::publish() {
  const Scheduler& scheduler = engine_.scheduler();
  {
    const std::scoped_lock lock(mutex_);
    load_ = {scheduler.counts(), scheduler.running(), scheduler.waiting(), scheduler.cache_usage()};
    untaken_ -= std::exchange(taken_, 0);
    queued_.replies -= dequeued_.replies;
    queued_.tokens -= dequeued_.tokens;
  }
  dequeued_ = {};
  for (const std::shared_ptr<Mailbox>& mailbox : written_) mailbox->deliver();
  written_.clear();
}

void EngineThread::fail_all(const std::string& cause) {
  const std::string fault = fmt::format("the engine has stopped: {}", cause);
  std::vector<Submission> late;
  {
    const std::scoped_lock lock(mutex_);
    fault_ = fault;
    late.swap(submissions_);
  }
  for (const std::shared_ptr<Mailbox>& mailbox : written_) mailbox->deliver(fault);
  for (const auto& [id, route] : routes_) route.mailbox->deliver(fault);
  for (const Submission& submission : taken_submissions_) submission.mailbox->deliver(fault);
  for (const Submission& submission : late) submission.mailbox->deliver(fault);
}

}  // namespace strait
