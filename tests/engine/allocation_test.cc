#include <gtest/gtest.h>

#include <atomic>
#include <cstdlib>
#include <new>

#include "engine/engine.h"
#include "engine/sizing.h"
#include "engine/small_models.h"
#include "engine/traffic.h"

namespace {

std::atomic<int64_t> allocations = 0;

}  // namespace

[[gnu::noinline]] void* operator new(size_t size) {
  ++allocations;
  if (void* block = std::malloc(size == 0 ? 1 : size)) return block;
  throw std::bad_alloc();
}
[[gnu::noinline]] void* operator new(size_t size, std::align_val_t alignment) {
  ++allocations;
  if (void* block = std::aligned_alloc(static_cast<size_t>(alignment), size)) return block;
  throw std::bad_alloc();
}
[[gnu::noinline]] void operator delete(void* block) noexcept { std::free(block); }
[[gnu::noinline]] void operator delete(void* block, size_t /*size*/) noexcept { std::free(block); }

namespace strait {
namespace {

TEST(Engine, StepsAllocateNothing) {
  const EngineOptions options{.device = Device::kCpu,
                              .threads = 1,
                              .max_model_len = 256,
                              .max_num_batched_tokens = 48,
                              .max_num_seqs = 3,
                              .prefix_caching = true,
                              .speculation = kDefaultSpeculation};
  const Schedule schedule =
      prepare_schedule(miniature(models::qwen3_6_35b_a3b()), nullptr, options);
  Policy policy = choose_policy(schedule, options);
  policy.costs = {};  // so that these short replies draft
  Engine engine(schedule, nullptr, policy, 2);
  int64_t in_steps = 0;
  for (int round = 0; round < 8; ++round) {  // the first ones fill the cache and size the buffers
    for (int i = 0; i < 4; ++i) {
      engine.add({.prompt = joined(std::vector<int32_t>(70, round), std::vector<int32_t>(20, i)),
                  .sampling = {.temperature = 1, .top_k = 20, .presence_penalty = 1},
                  .max_tokens = 50,
                  .end_tokens = {0},
                  .drafts = i == 0 ? drafts_from(std::vector<int32_t>(256, 1), 2) : nullptr,
                  .min_tokens = 45,
                  .filter = i == 1 ? make_test_filter(5) : nullptr,
                  .top_logprobs = i,
                  .fork_points = {40, 88}});
    }
    const int64_t before = allocations;
    while (!engine.idle()) engine.step();
    if (round >= 4) in_steps += allocations - before;
  }
  EXPECT_EQ(in_steps, 0);
  EXPECT_GT(engine.scheduler().counts().cached_tokens, 0);
  EXPECT_GT(engine.scheduler().counts().drafts, 0);
}

}  // namespace
}  // namespace strait
