#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <optional>
#include <ostream>
#include <string>
#include <vector>

#include "plan/schedule.h"

namespace strait {

struct TestModel {
  std::string name;
  std::function<Plan(DType model_dtype, int max_drafts)> record;
  std::optional<Device> only_on;
};

// A model on one device, in one dtype and, on the CPU, with one instruction set.
struct Case {
  TestModel model;
  Device device = Device::kCpu;
  DType dtype = DType::kBF16;
  int64_t highway_target = 0;
};

enum class InstructionSets : uint8_t { kBest, kAll };

// Each model on CUDA, and on the CPU in bf16 and in f32.
std::vector<Case> cases(const std::vector<TestModel>& models, InstructionSets sets);

// "tiny_Cuda" or "tiny_Cpu_bf16_AVX2", so that a filter can pick a device.
std::string case_name(const testing::TestParamInfo<Case>& info);
inline void PrintTo(const Case& test, std::ostream* stream) { *stream << test.model.name; }

// Skips without the case's device, and selects its instruction set.
class DeviceTest : public testing::TestWithParam<Case> {
 protected:
  void SetUp() override;
  void TearDown() override;

  Device device() const { return GetParam().device; }
  Plan record(int max_drafts) const {
    return GetParam().model.record(GetParam().dtype, max_drafts);
  }
};

}  // namespace strait
