#include "plan/buffers.h"

#include <map>
#include <random>

#include "plan/real_schedules.h"

namespace strait {
namespace {

struct Placed {
  std::string name;
  int64_t offset;
  Lifetime life;
};

testing::AssertionResult are_apart(const std::vector<Placed>& buffers, int64_t block_bytes) {
  for (auto a = buffers.begin(); a != buffers.end(); ++a) {
    if (a->offset < 0 || a->offset + a->life.bytes > block_bytes) {
      return testing::AssertionFailure() << a->name << " lies outside its block";
    }
    for (auto b = buffers.begin(); b != a; ++b) {
      if (a->life.first <= b->life.last && b->life.first <= a->life.last &&
          a->offset < b->offset + b->life.bytes && b->offset < a->offset + a->life.bytes) {
        return testing::AssertionFailure() << a->name << " overlaps " << b->name;
      }
    }
  }
  return testing::AssertionSuccess();
}

TEST(AssignOffsets, KeepsLiveBuffersApart) {
  std::mt19937 random(1);
  const auto below = [&](int limit) { return static_cast<int>(random() % limit); };
  for (int round = 0; round < 200; ++round) {
    std::vector<Lifetime> lifetimes(1 + below(40));
    int64_t total = 0;
    for (Lifetime& life : lifetimes) {
      life = {.bytes = 1 + below(1000), .first = below(30)};
      life.last = life.first + below(8);
      total += life.bytes;
    }
    const std::vector<int64_t> offsets = assign_offsets(lifetimes);
    std::vector<Placed> placed(lifetimes.size());
    for (size_t i = 0; i < placed.size(); ++i) {
      placed[i] = {std::to_string(i), offsets.at(i), lifetimes[i]};
    }
    ASSERT_TRUE(are_apart(placed, total)) << "round " << round;
  }
}

// The buffers of the cache or of the arena, with lifetimes worked out from the ops themselves.
std::vector<Placed> buffers_of(const Schedule& schedule, const Program& program, bool persistent) {
  const auto end = static_cast<int>(program.launches.size());
  std::map<ValueId, Placed> buffers;
  for (int i = 0; i < end; ++i) {
    const Launch& launch = program.launches[i];
    std::vector<ValueId> used = launch.scratch;
    for (const Op& op : launch.ops) {
      const Operands operands = operands_of(op);
      for (const ValueId id : operands.reads) {
        if (std::ranges::count(used, id) > 0) continue;
        EXPECT_NE(program.offsets[id], kOnChip) << launch.kernel << " reads what nothing stored";
        used.push_back(id);
      }
      used.insert(used.end(), operands.writes.begin(), operands.writes.end());
    }
    for (const ValueId id : used) {
      const Value& value = schedule.plan.values[id];
      const auto listed = [&](const std::vector<ValueId>& ids) {
        return std::ranges::count(ids, id);
      };
      if (value.persistent() != persistent ||
          listed(launch.loads) + listed(launch.stores) + listed(launch.scratch) == 0) {
        continue;
      }
      const int64_t rows = capacity_of(value.extent, schedule.options.limits, program.max_rows);
      const Placed first_use{value.name,
                             program.offsets[id] - value.column * size_of(value.dtype),
                             {rows * value.stride * size_of(value.dtype), i, i}};
      Placed& placed = buffers.try_emplace(value.buffer, first_use).first->second;
      EXPECT_EQ(placed.offset, first_use.offset) << value.name;
      EXPECT_EQ(placed.offset % kBufferAlignment, 0) << value.name;
      const Keep keep = schedule.options.keep;
      const bool kept = persistent || (keep == Keep::kRoutes && value.role == Role::kIndex) ||
                        (keep == Keep::kEverything && value.role != Role::kScratch);
      placed.life.last = std::max(placed.life.last, kept ? end : i);
    }
  }
  std::vector<Placed> list;
  list.reserve(buffers.size());
  for (const auto& [id, placed] : buffers) list.push_back(placed);
  return list;
}

class Buffers : public RealSchedule {};

TEST_P(Buffers, NeverOverlapWhileTheyLive) {
  for (const Keep keep : {Keep::kNothing, Keep::kRoutes, Keep::kEverything}) {
    const Schedule schedule = schedule_of(config(), device(), keep);
    for (const Program& program : schedule.programs) {
      EXPECT_TRUE(are_apart(buffers_of(schedule, program, false), schedule.memory.arena));
      EXPECT_TRUE(are_apart(buffers_of(schedule, program, true), schedule.memory.cache));
    }
  }
}

TEST_P(Buffers, OfManyLayersTakeNoMoreThanThoseOfAFew) {
  ModelConfig few = config();
  few.layers.resize(8);
  EXPECT_LE(schedule_of(config(), device()).memory.arena, schedule_of(few, device()).memory.arena);
}

INSTANTIATE_TEST_SUITE_P(, Buffers, RealSchedule::of(models::all()), RealSchedule::name);

}  // namespace
}  // namespace strait
