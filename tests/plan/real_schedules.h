#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <ostream>
#include <string>
#include <tuple>

#include "model/model.h"
#include "plan/ledger.h"
#include "plan/schedule.h"
#include "support/real_models.h"

namespace strait {

namespace models {
inline void PrintTo(const Named& model, std::ostream* stream) { *stream << model.name; }
}  // namespace models

inline constexpr Limits kServingLimits{.rows = 600,
                                       .sequences = 40,
                                       .outputs = 60,
                                       .drafts = 3,
                                       .context = 4096,
                                       .pages = 100,
                                       .slots = 41};

inline Schedule schedule_of(const ModelConfig& config, Device device, Keep keep = Keep::kNothing,
                            DType dtype = DType::kBF16, const TensorSource* source = nullptr) {
  return make_schedule(record_model(config, source, dtype, kServingLimits.drafts),
                       {device, kServingLimits, /*threads=*/4, keep});
}

inline std::vector<LedgerEntry> ending_in(const Ledger& ledger, std::string_view ending) {
  std::vector<LedgerEntry> entries = ledger.entries;
  std::erase_if(entries, [&](const LedgerEntry& entry) { return !entry.name.ends_with(ending); });
  return entries;
}

// A test of a released model's schedule for a device, which need not be present.
class RealSchedule : public testing::TestWithParam<std::tuple<models::Named, Device>> {
 public:
  static auto of(const std::vector<models::Named>& models) {
    return testing::Combine(testing::ValuesIn(models),
                            testing::Values(Device::kCpu, Device::kCuda));
  }

  static std::string name(const testing::TestParamInfo<ParamType>& info) {
    std::string name = std::get<models::Named>(info.param).name;
    std::ranges::replace_if(name, [](char letter) { return letter == '.' || letter == '-'; }, '_');
    return name + (std::get<Device>(info.param) == Device::kCpu ? "_Cpu" : "_Cuda");
  }

 protected:
  const ModelConfig& config() const { return std::get<models::Named>(GetParam()).config; }
  Device device() const { return std::get<Device>(GetParam()); }
};

}  // namespace strait
