// The engine's thread among its readers' threads, which is what ThreadSanitizer needs to see.

#include "engine/service.h"

#include <atomic>
#include <deque>
#include <semaphore>
#include <thread>

#include "base/refusal.h"
#include "checkpoint/scratch_folder.h"
#include "engine/small_models.h"
#include "support/forwarding_backend.h"

namespace strait::service_test {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;
using Tokens = std::vector<int32_t>;

// As on a GPU, a step that has gone wrong is noticed only when its result is awaited.
class FailingBackend final : public ForwardingBackend {
 public:
  FailingBackend(std::unique_ptr<Backend> real, std::function<void()> before_result)
      : ForwardingBackend(std::move(real)), before_result_(std::move(before_result)) {}

  const StepResult& collect() override {
    before_result_();
    return ForwardingBackend::collect();
  }

 private:
  std::function<void()> before_result_;
};

// Queries share the starts of their prompts, so the prefix cache takes part.
Query query_for(int kind, int length = 12) {
  Tokens prompt(40 + kind, kind % 2);
  prompt.push_back(kind);
  return {.prompts = {prompt},
          .generation = {.temperature = 1, .max_new_tokens = length},
          .seed = kind,
          .ignore_eos = true};
}

class Reader {
 public:
  Reader(Service& service, const Query& query)
      : generation_(service.submit(query, [this] { news_.release(); })) {}

  // Until the reply ends, or has `enough` tokens.
  Tokens read(size_t enough = SIZE_MAX) {
    Tokens tokens;
    while (!generation_->done() && tokens.size() < enough) {
      news_.acquire();
      for (const Event& event : generation_->poll()) {
        if (const auto* token = std::get_if<event::ReplyToken>(&event.what)) {
          tokens.push_back(token->id);
        }
      }
    }
    return tokens;
  }

 private:
  std::counting_semaphore<> news_{0};
  std::unique_ptr<Generation> generation_;
};

class Serving : public ScratchFolder {
 protected:
  // Drafts are free, so that these short replies have them.
  Service& start(const EngineHook& hook = [](auto&, Policy& policy) { policy.costs = {}; }) {
    write("config.json", "{}");
    write("tokenizer.json", R"({"model": {"vocab": {"a": 0, "b": 255}, "merges": []},
                                "pre_tokenizer": {"type": "ByteLevel"}})");
    const ModelFiles files{folder, miniature(models::qwen3_6_35b_a3b())};
    const EngineOptions options{.dtype = DType::kF32,
                                .threads = 2,
                                .max_model_len = 256,
                                .max_num_batched_tokens = 32,
                                .max_num_seqs = 3,
                                .prefix_caching = true,
                                .speculation = kDefaultSpeculation};
    engine_.emplace(prepare_schedule(files.config, nullptr, options), nullptr, options, hook);
    return service_.emplace(text_.emplace(files), *engine_, /*max_waiting=*/100);
  }

  void expect_all_to_fail(const std::function<void()>& fault, const std::string& cause);

 private:
  std::atomic<bool> broken_ = false;
  std::optional<TextModel> text_;
  std::optional<Engine> engine_;
  std::optional<Service> service_;
};

TEST_F(Serving, ThreadsThatComeAndGoGetTheRepliesOfLoneRuns) {
  constexpr int kKinds = 4;
  Service& service = start();
  std::vector<Tokens> alone(kKinds);
  for (int kind = 0; kind < kKinds; ++kind) alone[kind] = Reader(service, query_for(kind)).read();
  ASSERT_NE(alone[0], alone[1]);

  const auto client = [&](int first) {
    for (int turn = first; turn < first + 3; ++turn) {
      Reader(service, query_for(turn, 200)).read(turn % 3);  // which it then abandons
      EXPECT_EQ(Reader(service, query_for(turn % kKinds)).read(), alone[turn % kKinds]);
      EXPECT_LE(service.load().running, 3);
    }
  };
  std::vector<std::jthread> clients(5);
  for (int index = 0; std::jthread& thread : clients) thread = std::jthread(client, index++);
}

TEST_F(Serving, AReaderThatNeverPollsHoldsUpNobodyAndLosesNothing) {
  Service& service = start();
  Reader late(service, query_for(0));
  const Tokens tokens = Reader(service, query_for(0)).read();
  EXPECT_EQ(late.read(), tokens);
}

void Serving::expect_all_to_fail(const std::function<void()>& fault, const std::string& cause) {
  Service& service = start([this, fault](std::unique_ptr<Backend>& backend, Policy&) {
    backend = std::make_unique<FailingBackend>(std::move(backend), [this, fault] {
      broken_.wait(false);
      fault();
    });
  });
  const auto refused = ThrowsMessage<Refusal>(HasSubstr(cause));
  std::deque<Reader> readers;  // more than can run at once
  for (int kind = 0; kind < 5; ++kind) readers.emplace_back(service, query_for(kind));
  EXPECT_FALSE(service.fault());
  broken_ = true;
  broken_.notify_one();

  for (Reader& reader : readers) {
    EXPECT_THAT(error_of([&] { reader.read(); }), HasSubstr(cause));
  }
  EXPECT_THAT(service.fault(), testing::Optional(HasSubstr(cause)));
  EXPECT_THAT([&] { service.submit(query_for(0), {}); }, refused);
}

TEST_F(Serving, ADeviceFaultFailsRunningWaitingAndLaterQueries) {
  expect_all_to_fail([] { fail("CUDA failed: an illegal memory access"); }, "illegal memory");
}

TEST_F(Serving, SoDoesALackOfMemoryOnTheEnginesThread) {
  expect_all_to_fail([] { throw std::bad_alloc(); }, "out of memory");
}

}  // namespace
}  // namespace strait::service_test
