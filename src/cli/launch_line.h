#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

// The grammar of vLLM's command line, whatever the flags mean.
namespace strait {

enum class Arity : uint8_t { kNone, kOne, kMany };
using KnownFlags = std::map<std::string, Arity>;  // by full name, such as "--port"

struct Flag {
  std::string name;
  std::vector<std::string> values;
};

// Gives each flag under its full name: that is, with dashes for underscores, short forms and
// abbreviations written out, dotted forms joined into JSON, the model as --model, and the flags of
// a --config file in front. Its errors show no value, since one may be a key.
std::vector<Flag> read_launch_line(std::span<const std::string> words, const KnownFlags& known);

}  // namespace strait
