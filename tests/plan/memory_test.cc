// What a back end really takes, measured from outside, against what its schedule says.

#include <gtest/gtest.h>
#include <malloc.h>

#include <atomic>
#include <cstdlib>
#include <fstream>
#include <new>
#include <string>

#include "backend/backend.h"
#include "model/model.h"
#include "support/real_models.h"
#include "support/script.h"

namespace {

std::atomic<int64_t> allocations = 0;

}  // namespace

// The other forms of new and delete come down to these.
void* operator new(size_t bytes, std::align_val_t alignment) {
  ++allocations;
  void* block = memalign(static_cast<size_t>(alignment), bytes);
  if (block == nullptr) throw std::bad_alloc();
  return block;
}
void* operator new(size_t bytes) {
  return operator new(bytes, std::align_val_t{__STDCPP_DEFAULT_NEW_ALIGNMENT__});
}
void operator delete(void* block) noexcept { std::free(block); }
void operator delete(void* block, size_t) noexcept { std::free(block); }
void operator delete(void* block, std::align_val_t) noexcept { std::free(block); }

namespace strait {
namespace {

constexpr int64_t kMiB = 1 << 20;

// A second thread's stack is 8 MiB, and each of the three blocks may grow to whole huge pages.
constexpr int64_t kCpuOverhead = 16 * kMiB;

// Captured graphs, and the three blocks in whole 2 MiB pages. The context and the kernels' code are
// loaded before the measurement.
constexpr int64_t kCudaOverhead = 32 * kMiB;

// Flash-Next keeps its table of 102 GB, which must take no room.
std::vector<ModelConfig> families() {
  return {models::qwen3_6_35b_a3b(), models::qwen3_8_flash_next()};
}

// At scale 16 each of the three blocks is far larger than the overhead allowed.
Schedule schedule_at(const ModelConfig& released, int scale, Device device) {
  ModelConfig config = models::shallow(released);
  config.ple.end_token = 0;
  config.vocabulary = 1000 * scale;
  config.hidden_size = config.moe.width = 256;
  config.moe.experts = 8 * scale;
  config.moe.chosen = 8;
  const Limits limits{.rows = 256 * scale,
                      .sequences = 12,
                      .outputs = 24,
                      .drafts = 2,
                      .context = 256,
                      .pages = 32 * scale,
                      .slots = 12 + 2 * scale};
  return make_schedule(record_model(config, nullptr, DType::kBF16, limits.drafts),
                       {device, limits, /*threads=*/2});
}

std::vector<Step> one_step_of_each_kind(const Schedule& schedule) {
  const Sampling filtered{.temperature = 1, .top_k = 40, .top_p = 0.9F, .presence_penalty = 1};
  Script script(schedule.options.limits, schedule.plan.vocabulary);
  std::vector<Turn> batch(12);
  for (int slot = 0; slot < 12; ++slot) batch[slot].slot = slot;
  return {script.write({{.slot = 0}}), script.write({{.slot = 1, .rows = 70, .saves = {{33, 12}}}}),
          script.write(batch),
          script.write({{.slot = 0, .rows = 3, .drafts = 2, .sampling = filtered},
                        {.slot = 1, .rows = 20, .outputs = 20, .sampling = {.temperature = 1}}})};
}

void run(Backend& backend, const std::vector<Step>& steps) {
  for (const Step& step : steps) {
    backend.submit(step);
    backend.collect();
  }
}

// A field of /proc/self/status in bytes, once the heap has given back what is free.
int64_t process_bytes(const std::string& field) {
  malloc_trim(0);
  std::ifstream status("/proc/self/status");
  std::string word;
  while (status >> word && word != field + ":") continue;
  int64_t kibibytes = 0;
  EXPECT_TRUE(status >> kibibytes) << field;
  return kibibytes * 1024;
}

// `used_bytes` grows by the schedule's memory and at most `overhead`, for a small and a large
// model.
template <class Measure>
void expect_true_memory(Device device, int64_t overhead, Measure used_bytes) {
  const auto excess_at = [&](const ModelConfig& model, int scale) {
    const Schedule schedule = schedule_at(model, scale, device);
    const std::vector<Step> steps = one_step_of_each_kind(schedule);
    const int64_t before = used_bytes();
    const auto backend = make_backend(schedule, nullptr);
    backend->poison(/*cache_too=*/true);  // touches every page
    run(*backend, steps);
    return used_bytes() - before - schedule.memory.total();
  };
  for (const ModelConfig& model : families()) {
    excess_at(model, 1);  // for what a process sets up only once
    for (const int scale : {1, 16}) {
      const int64_t excess = excess_at(model, scale);
      EXPECT_GE(excess, -2 * kMiB) << model.architecture << " at scale " << scale;
      EXPECT_LE(excess, overhead) << model.architecture << " at scale " << scale;
    }
  }
}

TEST(CpuMemory, MapsWhatTheScheduleSays) {
  expect_true_memory(Device::kCpu, kCpuOverhead, [] { return process_bytes("VmData"); });
}

TEST(CpuMemory, TouchesWhatTheScheduleSays) {
  expect_true_memory(Device::kCpu, kCpuOverhead, [] { return process_bytes("RssAnon"); });
}

TEST(CpuMemory, AStepAllocatesNothing) {
  for (const ModelConfig& model : families()) {
    const Schedule schedule = schedule_at(model, 1, Device::kCpu);
    const std::vector<Step> steps = one_step_of_each_kind(schedule);
    const auto backend = make_backend(schedule, nullptr);
    const int64_t before = allocations;
    run(*backend, steps);
    EXPECT_EQ(allocations - before, 0) << model.architecture;
    EXPECT_GT(before, 0) << "the count works";
  }
}

// No other process may use the GPU meanwhile.
TEST(CudaMemory, TakesWhatTheScheduleSays) {
  if (!probe_device(Device::kCuda)) GTEST_SKIP() << "no CUDA device";
  expect_true_memory(Device::kCuda, kCudaOverhead,
                     [] { return -probe_device(Device::kCuda)->free_bytes; });
}

}  // namespace
}  // namespace strait
