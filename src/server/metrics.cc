#include "server/metrics.h"

#include <prometheus/counter.h>
#include <prometheus/gauge.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>
#include <prometheus/text_serializer.h>

#include <algorithm>
#include <array>
#include <utility>

#include "engine/engine_load.h"

namespace strait::server {
namespace {

using prometheus::Counter;
using prometheus::Gauge;
using prometheus::Histogram;
using Bounds = Histogram::BucketBoundaries;

// The bounds are vLLM's, so that quantiles compare.
const Bounds kFirstTokenBounds{0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75,
                               1,     2.5,   5,    7.5,  10,   20,   40,   80,  160,  640, 2560};
const Bounds kTokenBounds{0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5,
                          0.75, 1,     2.5,  5,     7.5, 10,   20,  40,  80};
const Bounds kRequestBounds{0.3, 0.5, 0.8, 1,  1.5, 2,   2.5, 5,   10,   15,  20,
                            30,  40,  50,  60, 120, 240, 480, 960, 1920, 7680};

Bounds length_bounds(int context) {
  Bounds bounds;
  for (int64_t power = 1; power <= context; power *= 10) {
    for (const int64_t length : {power, 2 * power, 5 * power}) {
      if (length <= context) bounds.push_back(static_cast<double>(length));
    }
  }
  return bounds;
}

struct Total {
  const char* name;
  const char* help;
  int64_t EngineLoad::* count;
};
constexpr auto kTotals = std::to_array<Total>({
    {"prompt_tokens", "Tokens of prompts, cached or not.", &EngineLoad::prompt_tokens},
    {"generation_tokens", "Tokens of replies.", &EngineLoad::reply_tokens},
    {"num_preemptions", "Times that a request gave way.", &EngineLoad::preemptions},
    {"prefix_cache_queries", "Tokens looked for in the cache.", &EngineLoad::prompt_tokens},
    {"prefix_cache_hits", "Tokens found in the cache.", &EngineLoad::cached_tokens},
    {"spec_decode_num_drafts", "Rounds of drafting.", &EngineLoad::draft_rounds},
    {"spec_decode_num_draft_tokens", "Tokens drafted.", &EngineLoad::drafts},
    {"spec_decode_num_accepted_tokens", "Drafts accepted.", &EngineLoad::accepted_drafts},
});

const char* name_of(event::Finished::Reason reason) {
  using Reason = event::Finished::Reason;
  if (reason == Reason::kStop || reason == Reason::kToolCalls) return "stop";
  return reason == Reason::kLoop ? "repetition" : "length";
}

double seconds(Clock::duration duration) { return std::max(Seconds(duration).count(), 0.0); }

}  // namespace

struct Metrics::Instruments {
  Gauge& gauge(const std::string& name, const char* help, const prometheus::Labels& more = {}) {
    return prometheus::BuildGauge()
        .Name("vllm:" + name)
        .Help(help)
        .Labels(labels)
        .Register(registry)
        .Add(more);
  }
  prometheus::Family<Counter>& counters(const std::string& name, const char* help) {
    return prometheus::BuildCounter()
        .Name("vllm:" + name + "_total")
        .Help(help)
        .Labels(labels)
        .Register(registry);
  }
  Histogram& histogram(const std::string& name, const char* help, const Bounds& bounds) {
    return prometheus::BuildHistogram()
        .Name("vllm:" + name)
        .Help(help)
        .Labels(labels)
        .Register(registry)
        .Add({}, bounds);
  }
  Counter& ended(const std::string& reason) { return endings.Add({{"finished_reason", reason}}); }

  prometheus::Labels labels;
  Bounds lengths;
  prometheus::Registry registry{};

  Gauge& running = gauge("num_requests_running", "Requests in the batch.");
  Gauge& waiting = gauge("num_requests_waiting", "Requests in the queue.");
  Gauge& cache_usage = gauge("kv_cache_usage_perc", "Share of pages in use, from 0 to 1.");
  std::vector<Counter*> totals;  // as kTotals
  prometheus::Family<Counter>& accepted_at = counters(
      "spec_decode_num_accepted_tokens_per_pos", "Drafts accepted, by their place in a round.");
  prometheus::Family<Counter>& endings = counters("request_success", "Requests that have ended.");

  Histogram& first_token =
      histogram("time_to_first_token_seconds", "From arrival to a token.", kFirstTokenBounds);
  Histogram& token_gap = histogram("inter_token_latency_seconds", "Between tokens.", kTokenBounds);
  Histogram& mean_token_gap = histogram("request_time_per_output_token_seconds",
                                        "A request's mean between tokens.", kTokenBounds);
  Histogram& whole =
      histogram("e2e_request_latency_seconds", "From arrival to the end.", kRequestBounds);
  Histogram& queue = histogram("request_queue_time_seconds", "Spent waiting.", kRequestBounds);
  Histogram& prefill =
      histogram("request_prefill_time_seconds", "From the queue to a token.", kRequestBounds);
  Histogram& decode =
      histogram("request_decode_time_seconds", "From first token to last.", kRequestBounds);
  Histogram& prompt_length = histogram("request_prompt_tokens", "Length of prompts.", lengths);
  Histogram& reply_length = histogram("request_generation_tokens", "Length of replies.", lengths);
};

Metrics::Metrics(const std::string& model_name, int context,
                 const std::map<std::string, std::string>& cache_config)
    : instruments_(
          new Instruments{{{"model_name", model_name}, {"engine", "0"}}, length_bounds(context)}) {
  instruments_->gauge("cache_config_info", "The cache's sizes, as labels.", cache_config).Set(1);
  for (const Total& total : kTotals) {
    instruments_->totals.push_back(&instruments_->counters(total.name, total.help).Add({}));
  }
  for (const char* reason : {"stop", "length", "repetition", "abort", "error"}) {
    instruments_->ended(reason);
  }
}

Metrics::~Metrics() = default;

std::string Metrics::scrape(const EngineLoad& load) {
  instruments_->running.Set(load.running);
  instruments_->waiting.Set(load.waiting);
  instruments_->cache_usage.Set(load.cache_usage);
  const auto set = [](Counter& counter, int64_t count) {
    counter.Increment(static_cast<double>(count) - counter.Value());
  };
  for (size_t i = 0; i < kTotals.size(); ++i) set(*instruments_->totals[i], load.*kTotals[i].count);
  for (size_t i = 0; i < load.accepted_at.size(); ++i) {
    set(instruments_->accepted_at.Add({{"position", std::to_string(i)}}), load.accepted_at[i]);
  }
  return prometheus::TextSerializer().Serialize(instruments_->registry.Collect());
}

ReplyMeter::ReplyMeter(Metrics& metrics, int choices, Clock::time_point arrived,
                       Clock::time_point submitted)
    : instruments_(*metrics.instruments_),
      arrived_(arrived),
      submitted_(submitted),
      choices_(choices),
      unfinished_(choices) {}

void ReplyMeter::take(std::span<const Event> events, Clock::time_point now) {
  for (const Event& event : events) {
    Choice& choice = choices_.at(event.choice);
    if (std::holds_alternative<event::ReplyToken>(event.what)) {
      if (choice.tokens++ == 0) {
        choice.first_token = now;
        instruments_.first_token.Observe(seconds(now - arrived_));
      } else {
        instruments_.token_gap.Observe(seconds(now - choice.last_token));
      }
      choice.last_token = now;
    } else if (const auto* started = std::get_if<event::Started>(&event.what)) {
      choice.started = choice.first_token = choice.last_token = started->time;
      choice.prompt_tokens = static_cast<int>(started->prompt->size());
      cached_tokens_ += started->cached_tokens;
    } else if (const auto* finished = std::get_if<event::Finished>(&event.what)) {
      finish(choice, *finished, now);
    }
  }
}

void ReplyMeter::finish(const Choice& choice, const event::Finished& finished,
                        Clock::time_point now) {
  --unfinished_;
  last_reason_ = name_of(finished.reason);
  const double decode = seconds(choice.last_token - choice.first_token);
  instruments_.ended(last_reason_).Increment();
  instruments_.whole.Observe(seconds(now - arrived_));
  instruments_.queue.Observe(seconds(choice.started - submitted_));
  instruments_.prefill.Observe(
      seconds((choice.tokens > 0 ? choice.first_token : now) - choice.started));
  instruments_.decode.Observe(decode);
  if (choice.tokens > 1) instruments_.mean_token_gap.Observe(decode / (choice.tokens - 1));
  instruments_.prompt_length.Observe(choice.prompt_tokens);
  instruments_.reply_length.Observe(finished.reply_tokens);
}

void ReplyMeter::cut_short(const std::string& reason) {
  instruments_.ended(reason).Increment(std::exchange(unfinished_, 0));
}

std::string ReplyMeter::summary() const {
  int64_t prompt_tokens = 0;
  int64_t tokens = 0;
  auto first_token = Clock::time_point::max();
  for (const Choice& choice : choices_) {
    prompt_tokens += choice.prompt_tokens;
    tokens += choice.tokens;
    if (choice.tokens > 0) first_token = std::min(first_token, choice.first_token);
  }
  std::string text =
      fmt::format("prompt={} cached={} reply={}", prompt_tokens, cached_tokens_, tokens);
  if (last_reason_ != nullptr) text += fmt::format(" finish={}", last_reason_);
  if (tokens > 0) text += fmt::format(" first={:.3f}s", seconds(first_token - arrived_));
  return text;
}

}  // namespace strait::server
