#include "plan/weight.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <numeric>

namespace strait {
namespace {

using testing::ElementsAre;

// Tensor "N" holds the f32 numbers from N up.
class CountingSource : public TensorSource {
  std::vector<std::string> names() const override { return {}; }
  const TensorInfo* find(const std::string&) const override { return nullptr; }
  std::unique_ptr<const MappedRows> map(const std::string&) const override { return nullptr; }
  std::vector<int64_t> integers(const std::string&) const override { return {}; }
  void read(const std::string& name, int64_t offset, std::span<std::byte> target) const override {
    std::vector<float> values(target.size() / sizeof(float));
    std::iota(values.begin(), values.end(), std::stoi(name) + offset / 4);
    from_floats(DType::kF32, values, target.data());
  }
};

std::vector<float> rows(const Weight& weight, const TensorSource* source, int first, int count) {
  std::vector<std::byte> stored(count * weight.row_bytes());
  read_rows(weight, source, first, count, stored.data());
  std::vector<float> values(size_t{1} * count * weight.columns);
  to_floats(weight.dtype, stored.data(), values);
  return values;
}

TEST(ReadRows, FollowsRunsAcrossTensorsAndGroups) {
  const CountingSource source;
  const Weight weight{.dtype = DType::kF32,
                      .groups = 2,
                      .rows = 3,
                      .columns = 2,
                      .runs = {{"100", 1, 2}, {"200", 0, 1}, {"100", 5, 3}}};
  EXPECT_THAT(rows(weight, &source, 0, 1), ElementsAre(102, 103));
  EXPECT_THAT(rows(weight, &source, 1, 3), ElementsAre(104, 105, 200, 201, 110, 111));
  EXPECT_THAT(rows(weight, &source, 5, 1), ElementsAre(114, 115));
}

TEST(ReadRows, GivesComputedWeightsWithOrWithoutASource) {
  const CountingSource source;
  const Weight weight{.dtype = DType::kF32, .rows = 2, .columns = 2, .computed = {1, 2, 3, 4}};
  EXPECT_THAT(rows(weight, &source, 1, 1), ElementsAre(3, 4));
  EXPECT_THAT(rows(weight, nullptr, 0, 1), ElementsAre(1, 2));
}

TEST(ReadRows, MakesDummyRowsThatDependOnNameAndPlaceAlone) {
  for (const DType dtype : {DType::kBF16, DType::kF16, DType::kF32}) {
    Weight weight{.name = "a", .dtype = dtype, .rows = 9, .columns = 700, .dummy = {-1, 3}};
    const std::vector<float> whole = rows(weight, nullptr, 0, 9);
    EXPECT_EQ(rows(weight, nullptr, 4, 5), std::vector(whole.end() - 5 * 700, whole.end()));
    EXPECT_EQ(whole[2000], round_to(dtype, dummy_generator(weight)(2000)));
    EXPECT_NEAR(std::ranges::min(whole), -1, 0.02);
    EXPECT_NEAR(std::ranges::max(whole), 3, 0.02);
    EXPECT_NEAR(std::reduce(whole.begin(), whole.end()) / (9 * 700), 1, 0.05);
    weight.name = "b";
    EXPECT_NE(rows(weight, nullptr, 0, 9), whole);
  }
}

}  // namespace
}  // namespace strait
