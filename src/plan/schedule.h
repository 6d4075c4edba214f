#pragma once

#include <cstdint>
#include <vector>

#include "plan/launch.h"
#include "plan/plan.h"
#include "plan/step.h"

namespace strait {

enum class Device : uint8_t { kCpu, kCuda };

// Values that still hold their rows when the step is over, for Backend::read().
enum class Keep : uint8_t { kNothing, kRoutes, kEverything };

struct ScheduleOptions {
  Device device = Device::kCpu;
  Limits limits;
  int threads = 1;  // of the CPU back end
  Keep keep = Keep::kNothing;
  bool hopper = true;  // see DeviceInfo
};

inline constexpr int64_t kOnChip = -1;
inline constexpr int64_t kBufferAlignment = 256;

// The launches for steps of up to `max_rows` rows.
struct Program {
  int max_rows = 0;
  std::vector<Launch> launches;

  // For each value, where its first element lies: in the cache block if it is persistent, else in
  // the arena. kOnChip if no launch of this program stores it.
  std::vector<int64_t> offsets;
};

// A back end allocates these three blocks and nothing else of any size.
struct Memory {
  int64_t weights = 0;
  int64_t cache = 0;  // pages and slots
  int64_t arena = 0;  // values that live within a step; they share bytes by lifetime

  int64_t mapped = 0;  // tables that stay in their files, which the total leaves out

  int64_t total() const { return weights + cache + arena; }
};

// A plan made ready for one device: kernels chosen and every byte placed.
struct Schedule {
  Plan plan;
  ScheduleOptions options;
  std::vector<Program> programs;  // by rising max_rows
  std::vector<int64_t> weight_offsets;
  Memory memory;

  const Program& program_for(int rows) const;
};

// Needs no device. Throws if the device has no kernel for an op.
Schedule make_schedule(Plan plan, const ScheduleOptions& options);

// What one more page and one more slot add to Memory::cache.
int64_t page_bytes(const Plan& plan);
int64_t slot_bytes(const Plan& plan);

// Where the cache block holds one value's pages or slots: `bytes` for each, from `offset` on.
struct CacheRegion {
  int64_t offset = 0;
  int64_t bytes = 0;
};
std::vector<CacheRegion> cache_regions(const Schedule& schedule, Extent extent);

// The rows that a value of this extent has room for, in a program of `max_rows`.
int64_t capacity_of(Extent extent, const Limits& limits, int max_rows);

// What a launch sees of a step of this shape.
inline StepShape shape_for(const Launch& launch, const StepShape& shape) {
  return launch.pass == kNoPass ? shape : shape.of_draft_pass();
}

// False for the parts of the draft head that a step of this shape leaves out.
inline bool is_asked_for(const Launch& launch, const StepShape& shape) {
  return launch.pass < shape.draft_passes && (shape.drafts_rare_tokens || !launch.for_rare_tokens);
}

// Whether a step of this shape has any rows for the launch.
bool runs_in(const Launch& launch, const Plan& plan, const StepShape& shape);

// The rows that a launch works on, where its values have this extent.
int64_t rows_of(Extent extent, RowSet rows, const StepShape& shape);

}  // namespace strait
