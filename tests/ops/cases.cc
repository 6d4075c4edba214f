#include "ops/cases.h"

#include <hwy/targets.h>

#include "backend/backend.h"
#include "backend/cpu/cpu_backend.h"

namespace strait {

std::vector<Case> cases(const std::vector<TestModel>& models, InstructionSets sets) {
  std::vector<int64_t> targets = cpu_instruction_sets();
  if (sets == InstructionSets::kBest) targets.resize(1);
  std::vector<Case> all;
  for (const TestModel& model : models) {
    if (model.only_on != Device::kCpu) all.push_back({model, Device::kCuda});
    if (model.only_on == Device::kCuda) continue;
    for (const int64_t target : targets) {
      for (const DType dtype : {DType::kBF16, DType::kF32}) {
        all.push_back({model, Device::kCpu, dtype, target});
      }
    }
  }
  return all;
}

std::string case_name(const testing::TestParamInfo<Case>& info) {
  const Case& test = info.param;
  if (test.device == Device::kCuda) return test.model.name + "_Cuda";
  return test.model.name + "_Cpu_" + std::string(name_of(test.dtype)) + "_" +
         hwy::TargetName(test.highway_target);
}

void DeviceTest::SetUp() {
  if (!probe_device(device())) GTEST_SKIP() << "no CUDA device";
  hwy::SetSupportedTargetsForTest(GetParam().highway_target);
}

void DeviceTest::TearDown() { hwy::SetSupportedTargetsForTest(0); }

}  // namespace strait
