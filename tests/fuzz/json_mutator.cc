// Most changes to the bytes of a JSON text only break its syntax. So where a part of an input is
// JSON, half of the mutations change one of its values instead.

#include <random>
#include <vector>

#include "fuzz/targets.h"
#include "text/tools.h"

// libFuzzer's own, and absent in other builds.
extern "C" [[gnu::weak]] size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t max_size);

namespace strait::fuzz {
namespace {

void list_values(Json& value, std::vector<Json*>& values) {
  values.push_back(&value);
  if (!value.is_structured()) return;
  for (Json& inner : value) list_values(inner, values);
}

std::string mutated(std::string text) {
  const size_t size = text.size();
  text.resize(size + 32);
  text.resize(LLVMFuzzerMutate(reinterpret_cast<uint8_t*>(text.data()), size, text.size()));
  return text;
}

void change_a_value(Json& document, std::minstd_rand& random) {
  static const Json kOddValues = Json::parse(R"([null, true, false, -1, 0, 1, 2, 3, 8, 32, 128, 0.5,
      65536, 2147483647, 2147483648, -2147483649, 18446744073709551615, 1e300, "", "\u0000", "é",
      [], [null], [[]], {}, {"": {}}])");
  std::vector<Json*> values;
  list_values(document, values);
  Json& value = *values[random() % values.size()];
  Json other = *values[random() % values.size()];
  const auto any_of = [&](Json& items) {
    return std::next(items.begin(), random() % items.size());
  };

  const unsigned way = random() % 4;
  if (way == 0) {
    value = std::move(other);
  } else if (way == 1 || !(value.is_string() || value.is_structured()) || value.empty()) {
    value = kOddValues[random() % kOddValues.size()];
  } else if (value.is_string()) {
    value = mutated(value.get<std::string>());
  } else if (way == 2) {
    value.erase(any_of(value));
  } else if (value.is_array()) {
    value.push_back(Json(*any_of(value)));
  } else {
    value[mutated(any_of(value).key())] = std::move(other);
  }
}

}  // namespace
}  // namespace strait::fuzz

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t max_size,
                                          unsigned seed) {
  std::minstd_rand random(seed);
  std::string input(reinterpret_cast<const char*>(data), size);
  std::vector<std::string_view> objects;
  for (std::string_view rest = input; !rest.empty();) {
    const std::string_view part = strait::fuzz::take_part(rest);
    if (part.starts_with("{\"")) objects.push_back(part);
  }
  if (!objects.empty() && random() % 2 == 0) {
    const std::string_view part = objects[random() % objects.size()];
    auto document = strait::Json::parse(part, nullptr, /*allow_exceptions=*/false);
    if (document.is_object()) {
      strait::fuzz::change_a_value(document, random);
      input.replace(part.data() - input.data(), part.size(),
                    document.dump(-1, ' ', false, strait::Json::error_handler_t::ignore));
      return input.copy(reinterpret_cast<char*>(data), max_size);
    }
  }
  return LLVMFuzzerMutate(data, size, max_size);
}
