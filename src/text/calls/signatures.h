#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>
#include <vector>

namespace strait {

// What a schema lets an argument be, as far as it decides how bare text is read.
struct ArgumentType {
  enum Bit : uint8_t {
    kString = 1,
    kInteger = 2,
    kFraction = 4,
    kBoolean = 8,
    kNull = 16,
    kObject = 32,
    kArray = 64,
    kAny = 127,
  };

  uint8_t bits = kAny;
  // Strings of an enum, such as "None" or "1", that would otherwise be read as another type.
  std::vector<std::string> string_words;

  bool allows(uint8_t bit) const { return (bits & bit) != 0; }
};

struct ToolSignature {
  std::map<std::string, ArgumentType, std::less<>> declared;
  ArgumentType others;

  const ArgumentType& type_of(std::string_view parameter) const {
    const auto found = declared.find(parameter);
    return found == declared.end() ? others : found->second;
  }
};

using ToolSignatures = std::map<std::string, ToolSignature, std::less<>>;

// From ToolUse::tools, by name. What a schema leaves open or gets wrong may be of any type.
ToolSignatures read_signatures(const nlohmann::ordered_json& tools);

}  // namespace strait
