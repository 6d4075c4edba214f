#include "server/batch/batch.h"

#include <boost/unordered/unordered_flat_set.hpp>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <unordered_map>
#include <utility>

#include "base/random.h"
#include "server/api/field.h"
#include "server/batch/hash.h"
#include "server/batch/result_file.h"
#include "server/json_body.h"
#include "server/refusals.h"
#include "server/routing.h"

namespace strait::batch {

struct Batch::State {
  explicit State(Settings given)
      : settings(std::move(given)),
        requests(settings.input, settings.max_line_bytes),
        results(settings.output, requests, settings.setup, [this](std::string_view custom_id) {
          custom_ids.insert(stable_hash(custom_id));
          ++tally.earlier;
        }) {
    tally.requests = std::ssize(requests.keys());
  }

  Settings settings;
  Tally tally;
  boost::unordered_flat_set<uint64_t> custom_ids;  // hashes of those that are taken
  RequestFile requests;
  ResultFile results;
};

namespace {

constexpr int kFeeders = 4;  // a grammar may take one of them for seconds
constexpr std::chrono::seconds kReportInterval{1};
constexpr std::chrono::milliseconds kFullQueueWait{50};

// A request on its way. It is over once it has no generation.
struct Job {
  Result result;
  server::Destination destination;
  Json body;
  std::unique_ptr<Generation> generation;
  std::unique_ptr<server::ReplyWriter> writer;

  void attempt(const auto& work) {
    try {
      work();
    } catch (...) {
      result.refusal = server::current_refusal();
      result.body = destination.error_body(*result.refusal);
      generation.reset();
    }
  }
};

// Feeder threads turn lines into generations while the queue has room. The calling thread reads
// those and writes the results.
class Run {
 public:
  Run(Batch::State& batch, const server::ApiContext& context, Service& service, int lookahead)
      : batch_(batch), context_(context), service_(service), lookahead_(lookahead) {
    for (int i = 0; i < kFeeders; ++i) {
      feeders_.emplace_back([this](const std::stop_token& stop) {
        // A feeder may wait behind another, so joining one stops all.
        const std::stop_callback stop_all(stop, [this] { stopping_.request_stop(); });
        feed(stopping_.get_token());
      });
    }
  }

  // Waits for news, and writes the results that it completes.
  void collect() {
    std::vector<Job> arrivals;
    std::vector<size_t> woken;
    {
      std::unique_lock lock(mutex_);
      news_.wait_for(lock, kReportInterval,
                     [&] { return !arrivals_.empty() || !woken_.empty() || failure_; });
      if (failure_) std::rethrow_exception(failure_);
      arrivals.swap(arrivals_);
      woken.swap(woken_);
    }
    room_.notify_one();

    for (Job& job : arrivals) {
      if (!advance(job)) running_.emplace(job.result.request, std::move(job));
    }
    // A request may wake before it arrives, and then its arrival reads the news.
    for (const size_t request : woken) {
      const auto job = running_.find(request);
      if (job != running_.end() && advance(job->second)) running_.erase(job);
    }
    batch_.results.flush();
    if (const auto fault = service_.fault())
      fail("{}; run the same command, which resumes", *fault);
  }

 private:
  // True if the job is over.
  bool advance(Job& job) {
    if (job.generation) {
      job.attempt([&] {
        const std::vector<Event> events = job.generation->poll();
        if (!events.empty()) job.writer->take(events, job.result.body);
        if (!job.generation->done()) return;
        job.writer->finish(job.result.body);
        job.generation.reset();
      });
    }
    if (job.generation) return false;
    record(job.result);
    return true;
  }

  void record(const Result& result) {
    if (result.refusal && service_.fault()) return;  // it says nothing about the request
    batch_.results.add(result);
    Tally& tally = batch_.tally;
    ++(result.refusal ? tally.failed : tally.succeeded);
    if (result.refusal && (tally.failed == 1 || result.line < tally.first_failed_line)) {
      tally.first_failed_line = result.line;
      tally.first_failure = result.refusal->what();
    }
  }

  void feed(const std::stop_token& stop) {
    try {
      while (std::optional<Job> job = take_next(stop)) {
        if (!job->result.refusal) job->attempt([&] { submit(*job, stop); });
        tell([&] { arrivals_.push_back(std::move(*job)); });
      }
    } catch (...) {
      tell([&] { failure_ = std::current_exception(); });
    }
  }

  // One feeder at a time, so that of two lines with one custom_id the first always wins.
  std::optional<Job> take_next(const std::stop_token& stop) {
    const std::scoped_lock reading(reading_);
    const size_t count = batch_.requests.keys().size();
    while (next_ < count && batch_.results.has(next_)) ++next_;
    if (next_ == count || !await_room(stop)) return std::nullopt;

    const size_t request = next_++;
    const Line line = batch_.requests.read(request);
    Job job{.result = {.request = request, .line = line.number}};
    job.attempt([&] { read_envelope(line, job); });
    return job;
  }

  bool await_room(const std::stop_token& stop) {
    std::unique_lock lock(mutex_);
    room_.wait(lock, stop, [&] {
      return std::ssize(arrivals_) < lookahead_ && service_.load().waiting < lookahead_;
    });
    return !stop.stop_requested();
  }

  void read_envelope(const Line& line, Job& job) {
    if (line.too_long) {
      throw Refusal(Refusal::Kind::kTooLarge,
                    fmt::format("the line is over {} bytes; shorten it, or raise --max-body-size",
                                batch_.settings.max_line_bytes));
    }
    Json json = server::parse_body(line.text, "the line");
    const server::Field envelope(&json, "");

    const server::Field custom_id = envelope["custom_id"].required();
    if (!custom_id.is_string() && !custom_id.json().is_number_integer())
      custom_id.expect("a string");
    job.result.custom_id = custom_id.json().dump();
    if (!batch_.custom_ids.insert(stable_hash(job.result.custom_id)).second) {
      custom_id.refuse("is that of another line; give each request its own");
    }

    envelope["method"].one_of({"POST"});
    const server::Field url = envelope["url"].required();
    job.destination = server::find_destination("POST", *url.view());
    if (job.destination.api == nullptr) url.expect("a path such as /v1/chat/completions");
    job.body = *envelope["body"].required().take_object();
    job.body.erase("stream");  // a result is the whole reply either way
  }

  void submit(Job& job, const std::stop_token& stop) {
    server::Outcome outcome =
        job.destination.api->handle({std::move(job.body), job.destination.rest}, context_);
    if (auto* text = std::get_if<std::string>(&outcome)) {
      job.result.body = std::move(*text);
      return;
    }
    auto& [query, stream, writer] = std::get<server::Exchange>(outcome);
    const size_t request = job.result.request;
    if (!query.seed && batch_.settings.seed) {
      query.seed = random_bits(*batch_.settings.seed, batch_.requests.keys()[request]);
    }
    job.writer = std::move(writer);
    while (!job.generation) {
      try {
        job.generation =
            service_.submit(query, [this, request] { tell([&] { woken_.push_back(request); }); });
      } catch (const Refusal& refusal) {
        // The queue also has a limit in tokens, which very long prompts reach first.
        if (refusal.kind() != Refusal::Kind::kQueueFull || stop.stop_requested()) throw;
        std::this_thread::sleep_for(kFullQueueWait);
      }
    }
  }

  void tell(const auto& note) {
    const std::scoped_lock lock(mutex_);
    note();
    news_.notify_one();
  }

  Batch::State& batch_;
  const server::ApiContext& context_;
  Service& service_;
  const int lookahead_;

  std::mutex reading_;  // guards the request file, the custom_ids and this
  size_t next_ = 0;

  std::mutex mutex_;  // guards this group
  std::condition_variable news_;
  std::condition_variable_any room_;
  std::exception_ptr failure_;
  std::vector<size_t> woken_;
  std::vector<Job> arrivals_;  // after what the engine's thread touches until these are destroyed

  std::unordered_map<size_t, Job> running_;  // by request
  std::stop_source stopping_;
  std::vector<std::jthread> feeders_;
};

}  // namespace

Batch::Batch(Settings settings) : state_(std::make_unique<State>(std::move(settings))) {}
Batch::~Batch() = default;

const Tally& Batch::tally() const { return state_->tally; }

void Batch::run(const server::ApiContext& context, Service& service, int lookahead,
                const std::function<void()>& report) {
  state_->results.drop_leftovers();
  for (Run run(*state_, context, service, lookahead); tally().done() < tally().requests; report()) {
    run.collect();
  }
  state_->requests.read_to_end();
}

void Batch::finish() { state_->results.finish(); }

}  // namespace strait::batch
