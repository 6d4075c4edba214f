#include "server/call.h"

#include <atomic>
#include <optional>
#include <utility>

#include "base/quote.h"
#include "server/json_body.h"
#include "server/page/chat_page.h"
#include "server/refusals.h"
#include "server/routing.h"

namespace strait::server {
namespace {

using Kind = Refusal::Kind;

constexpr std::string_view kJson = "application/json";

// A query that the engine has taken.
struct Running {
  std::unique_ptr<Generation> generation;
  std::unique_ptr<ReplyWriter> writer;
  bool stream = false;
  int choices = 0;
  Clock::time_point submitted;
};

// What a route makes of a request: a JSON body, replies to come, or a refusal.
using Prepared = std::variant<std::string, Running, Refusal>;

// The part of a call that may be slow. It touches nothing of the call, which may end meanwhile.
struct Preparation : std::enable_shared_from_this<Preparation> {
  Preparation(Site& site, const Destination& destination)
      : transport(site.transport),
        loaded(*site.loaded),
        route(*destination.api),
        rest(destination.rest) {}

  void read() {
    attempt([&] {
      Outcome outcome =
          route.handle({route.method == "POST" ? parse_body(*body) : Json(), rest}, loaded.context);
      if (auto* text = std::get_if<std::string>(&outcome)) return deliver(std::move(*text));
      exchange = std::get<Exchange>(std::move(outcome));
      if (!needs_grammar(exchange.query)) return submit();
      transport.run_on_slow_worker([self = shared_from_this()] { self->submit(); });
    });
  }

  void submit() {
    attempt([&] {
      auto& [query, stream, writer] = exchange;
      const auto choices = static_cast<int>(query.prompts.size() * query.replies_each);
      deliver(Running{loaded.service.submit(query, wake), std::move(writer), stream, choices,
                      Clock::now()});
    });
  }

  void attempt(const auto& work) const {
    if (call.expired()) return;
    try {
      work();
    } catch (...) {
      deliver(current_refusal());
    }
  }

  void deliver(Prepared prepared) const {
    transport.run_on_io_thread([adopt = adopt, held = std::make_shared<Prepared>(std::move(
                                                   prepared))] { adopt(std::move(*held)); });
  }

  Transport& transport;
  const Loaded& loaded;
  const Route& route;
  std::string rest;
  std::shared_ptr<const std::string> body;  // counts against the limit on bodies until the end
  std::weak_ptr<Call> call;
  std::function<void()> wake;
  std::function<void(Prepared)> adopt;
  Exchange exchange;
};

class RoutedCall final : public Call, public std::enable_shared_from_this<RoutedCall> {
 public:
  RoutedCall(Site& site, RequestHead head, Responder& responder)
      : site_(site),
        head_(std::move(head)),
        responder_(responder),
        destination_(find_destination(head_.method, head_.path)) {}

  ~RoutedCall() override {
    if (ended_) return;
    if (meter_) meter_->cut_short("abort");
    end("dropped");
  }

  void admit() override {
    try {
      cors_ = site_.guard.check_source(head_);
      if (is_preflight(head_)) return respond({.status = 204});
      if (head_.path != "/health") site_.guard.check_key(head_);
      if (destination_.status != nullptr) return respond(destination_.status(site_));
      if (destination_.api != nullptr) return require_ready(site_);

      if (destination_.methods.empty()) {
        throw Refusal(Kind::kNotFound, fmt::format("there is no route {}; try /v1/chat/completions",
                                                   quote(head_.path)));
      }
      if (head_.method == "OPTIONS") {
        return respond({.status = 204, .headers = {{"Allow", destination_.methods}}});
      }
      throw Refusal(Kind::kWrongMethod, fmt::format("this route does not take {}; use one of {}",
                                                    quote(head_.method), destination_.methods));
    } catch (...) {
      fail_with(current_refusal());
    }
  }

  void take_body(std::shared_ptr<const std::string> body) override {
    arrived_ = Clock::now();
    const auto preparation = std::make_shared<Preparation>(site_, destination_);
    preparation->body = std::move(body);
    preparation->call = weak_from_this();
    preparation->wake = waker();
    preparation->adopt = [weak = weak_from_this()](Prepared prepared) {
      if (const auto call = weak.lock()) call->adopt(std::move(prepared));
    };
    // With no body to read, a route has nothing slow to do.
    if (head_.method != "POST") return preparation->read();
    site_.transport.run_on_worker([preparation] { preparation->read(); });
  }

  void refuse(const Refusal& refusal, int status) override {
    Response response{status, kJson, destination_.error_body(refusal)};
    if (status == 401 && destination_.is_chat_page) {
      response = chat_page();
      response.status = status;
    }
    if (status == 401) response.headers.emplace_back("WWW-Authenticate", "Bearer");
    if (status == 405) response.headers.emplace_back("Allow", destination_.methods);
    if (status == 429 || status == 503) response.headers.emplace_back("Retry-After", "1");
    respond(std::move(response));
  }

  void resume() override {
    if (*has_news_) pump();
  }

  void tick(Clock::time_point now) override {
    if (!streaming_ || now - last_sent_ < Seconds(site_.settings.keep_alive_seconds)) return;
    running_.writer->keep_alive(out_);
    send(now, false);
  }

 private:
  // For the engine's thread. However many steps pass, one task at most waits for the I/O thread.
  std::function<void()> waker() {
    return [has_news = has_news_, weak = weak_from_this(), &transport = site_.transport] {
      if (has_news->exchange(true)) return;
      transport.run_on_io_thread([weak] {
        if (const auto call = weak.lock()) call->resume();
      });
    };
  }

  void adopt(Prepared prepared) {
    if (auto* text = std::get_if<std::string>(&prepared)) {
      return respond({.content_type = kJson, .body = std::move(*text)});
    }
    if (const auto* refusal = std::get_if<Refusal>(&prepared)) return fail_with(*refusal);
    running_ = std::get<Running>(std::move(prepared));
    meter_.emplace(site_.loaded->metrics, running_.choices, arrived_, running_.submitted);
    pump();
  }

  // While a client lags, its tokens wait in the generation, where they are smallest.
  void pump() {
    if (!running_.generation || (streaming_ && responder_.backed_up())) return;
    *has_news_ = false;
    const Clock::time_point now = Clock::now();
    try {
      const std::vector<Event> events = running_.generation->poll();
      meter_->take(events, now);
      if (!events.empty()) running_.writer->take(events, out_);
      if (running_.generation->done()) running_.writer->finish(out_);
    } catch (...) {
      out_.clear();  // it may end inside an event
      meter_->cut_short("error");
      return fail_with(current_refusal());
    }

    const bool done = running_.generation->done();
    if (!running_.stream) {
      if (done) respond({.content_type = kJson, .body = std::move(out_)});
      return;
    }
    if (!streaming_) begin_stream(now);
    if (done || !out_.empty()) send(now, done);
    if (done) end("200");
  }

  void begin_stream(Clock::time_point now) {
    Response head{.content_type = "text/event-stream; charset=utf-8", .headers = cors_};
    head.headers.emplace_back("Cache-Control", "no-cache");
    head.headers.emplace_back("X-Accel-Buffering", "no");  // or nginx would hold events back
    responder_.begin_stream(head);
    streaming_ = true;
    last_sent_ = now;
  }

  void send(Clock::time_point now, bool last) {
    responder_.send(out_, last);
    out_.clear();
    last_sent_ = now;
  }

  void respond(Response response) {
    response.headers.insert(response.headers.end(), cors_.begin(), cors_.end());
    responder_.respond(response);
    end(std::to_string(response.status));
  }

  void fail_with(const Refusal& refusal) {
    if (refusal.kind() == Kind::kInternal) site_.settings.log(refusal.what());
    const int status = http_status(refusal.kind());
    if (!streaming_) return refuse(refusal, status);
    running_.writer->fail(refusal, out_);
    send(Clock::now(), true);
    end(fmt::format("200, then {}", status));
  }

  // A refusal's message may repeat what a user wrote, so the log gets only its status.
  void end(std::string_view outcome) {
    ended_ = true;
    streaming_ = false;
    running_ = {};
    if (!site_.settings.log_requests || (destination_.status != nullptr && outcome != "401"))
      return;
    const std::string request = head_.method + ' ' + head_.path;
    site_.settings.log(fmt::format("{} {}{} total={:.3f}s",
                                   destination_.api != nullptr && destination_.rest.empty()
                                       ? request
                                       : quote(site_.guard.without_keys(request)),
                                   outcome, meter_ ? ' ' + meter_->summary() : "",
                                   Seconds(Clock::now() - arrived_).count()));
  }

  Site& site_;
  const RequestHead head_;
  Responder& responder_;
  const Destination destination_;
  Headers cors_;
  Clock::time_point arrived_ = Clock::now();
  Clock::time_point last_sent_;

  std::shared_ptr<std::atomic<bool>> has_news_ = std::make_shared<std::atomic<bool>>();
  Running running_;
  std::optional<ReplyMeter> meter_;
  std::string out_;
  bool streaming_ = false;
  bool ended_ = false;
};

}  // namespace

std::shared_ptr<Call> open_call(Site& site, RequestHead head, Responder& responder) {
  return std::make_shared<RoutedCall>(site, std::move(head), responder);
}

}  // namespace strait::server
