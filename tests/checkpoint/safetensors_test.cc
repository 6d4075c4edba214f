#include "checkpoint/safetensors.h"

#include "checkpoint/scratch_folder.h"

namespace strait {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

std::string entry(const std::string& name, const std::string& dtype, const std::string& shape,
                  int begin, int end) {
  return fmt::format(R"("{}":{{"dtype":"{}","shape":[{}],"data_offsets":[{},{}]}})", name, dtype,
                     shape, begin, end);
}

std::string file(const std::string& entries, const std::string& data) {
  const uint64_t length = entries.size() + 2;
  return std::string(reinterpret_cast<const char*>(&length), 8) + "{" + entries + "}" + data;
}

std::string read(const TensorSource& source, const std::string& name, int offset, int size) {
  std::string bytes(size, '\0');
  source.read(name, offset, std::as_writable_bytes(std::span(bytes)));
  return bytes;
}

class Safetensors : public ScratchFolder {
 protected:
  std::string error() {
    return error_of([&] { open_safetensors(folder); });
  }
  void write_index(const std::string& members) {
    write("model.safetensors.index.json", R"({"weight_map": {)" + members + "}}");
  }
  const std::string a = entry("a", "F16", "2", 0, 4);
};

TEST_F(Safetensors, ReadsPartsOfTensorsInAnyOrder) {
  const std::string entries = entry("b", "F32", "2,1", 4, 12) + R"(,"__metadata__":{"x":"y"},)" +
                              a + "," + entry("empty", "BF16", "0", 4, 4);
  const auto source = open_safetensors(write("any.name", file(entries, "abcdefghijkl")));
  EXPECT_EQ(source->find("b")->dtype, DType::kF32);
  EXPECT_THAT(source->find("b")->shape, ElementsAre(2, 1));
  EXPECT_EQ(source->find("c"), nullptr);
  EXPECT_EQ(read(*source, "b", 1, 7), "fghijkl");
  EXPECT_THROW(read(*source, "a", 1, 4), std::out_of_range);
}

TEST_F(Safetensors, AnotherDtypeIsAnErrorOnlyWhenAskedFor) {
  write("model.safetensors", file(a + "," + entry("b", "F8_E4M3", "1", 4, 5), "abcde"));
  const auto source = open_safetensors(folder);
  EXPECT_THAT(source->names(), ElementsAre("a", "b"));
  EXPECT_THAT(error_of([&] { source->find("b"); }), HasSubstr("F8_E4M3"));
}

TEST_F(Safetensors, DamageIsNamed) {
  const std::pair<std::string, const char*> cases[] = {
      {file(a, "abcde"), "too long"},
      {file(a + "," + entry("b", "F16", "2", 2, 6), "abcdef"), "overlaps"},
      {file(entry("a", "F16", "1", 2, 4), "abcd"), "gap"},
      {file(a + "," + entry("a", "F16", "1", 4, 6), "abcdef"), "stored twice"},
      {file(entry("a", "F16", "3", 0, 4), "abcd"), "shape"},
      {file(entry("a", "F16", "-1,-2", 0, 4), "abcd"), "shape"},
      {file(entry("a", "F16", "4294967296,4294967296", 0, 0), ""), "shape"},
      {file(entry("a", "F16", "2", -4, 0), ""), "impossible data_offsets"},
      {file(R"("a":{"dtype":"F16"})", ""), "lacks"},
      {file(R"("a":{"shape":[[1]]})", ""), "malformed header"},
      {file("\"a\"", ""), "JSON"},
      {"<!DOCTYPE html><html>", "not a safetensors file"},
      {std::string(64, '\0'), "not a safetensors file"},
  };
  for (const auto& [bytes, cause] : cases) {
    write("model.safetensors", bytes);
    EXPECT_THAT(error(), HasSubstr(cause));
  }
}

TEST_F(Safetensors, ACutAnywhereIsNoticed) {
  const std::string whole = file(a, "abcd");
  for (size_t size = 0; size < whole.size(); ++size) {
    write("model.safetensors", whole.substr(0, size));
    EXPECT_THAT(error(), HasSubstr("cut off")) << size;
  }
}

TEST_F(Safetensors, AnIndexMustAgreeWithItsShards) {
  write("one.safetensors", file(a, "abcd"));
  EXPECT_THAT(error(), HasSubstr("no model.safetensors.index.json"));
  write_index(R"("a": "one.safetensors", "b": "one.safetensors")");
  EXPECT_THAT(error(), HasSubstr("lacks tensor \"b\""));
  for (const std::string outside : {"x/../../one.safetensors", "/one.safetensors", ""}) {
    write_index(R"("a": ")" + outside + '"');
    EXPECT_THAT(error(), HasSubstr("a file in the model's folder"));
  }

  write("two.safetensors", file(entry("b", "BF16", "", 0, 2), "ef"));
  write_index(R"("a": "one.safetensors", "b": "two.safetensors")");
  const auto source = open_safetensors(folder);
  EXPECT_EQ(read(*source, "a", 0, 4) + read(*source, "b", 0, 2), "abcdef");
}

TEST_F(Safetensors, TakesAsManyTensorsAsTheLargestReleases) {
  constexpr int kTensors = 125'000;
  const auto name = [](int i) { return fmt::format("model.layers.0.mlp.experts.{}.weight", i); };
  std::string entries = a;
  for (int i = 1; i < kTensors; ++i) entries += "," + entry(name(i), "F32", "1", 4 * i, 4 * i + 4);
  write("model.safetensors", file(entries, std::string(4 * kTensors - 4, '\0') + "last"));
  EXPECT_EQ(read(*open_safetensors(folder), name(kTensors - 1), 0, 4), "last");
}

}  // namespace
}  // namespace strait
