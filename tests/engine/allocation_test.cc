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
                              .max_drafts = 3};
  Engine engine(prepare_schedule(miniature(models::qwen3_6_35b_a3b()), nullptr, options), nullptr,
                2);
  int64_t in_steps = 0;
  for (int round = 0; round < 2; ++round) {  // the first may size the back end's queue
    for (int i = 0; i < 4; ++i) {
      engine.add({.prompt = std::vector<int32_t>(50 + i, i),
                  .sampling = {.temperature = 1, .top_k = 20, .presence_penalty = 1},
                  .max_tokens = 30,
                  .drafts = i == 0 ? drafts_from(std::vector<int32_t>(256, 1), 2) : nullptr});
    }
    const int64_t before = allocations;
    while (!engine.idle()) engine.step();
    in_steps = allocations - before;
  }
  EXPECT_EQ(in_steps, 0);
}

}  // namespace
}  // namespace strait
