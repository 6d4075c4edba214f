#pragma once

#include <filesystem>
#include <functional>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

namespace strait {

// Takes the two long lists of a tokenizer.json as they are parsed: as a tree they would need over
// 60 MB for Qwen's vocabulary.
struct VocabularySink {
  std::function<void(std::string token, long long id)> token;
  std::function<void(std::string merge)> merge;
};

// Parses one of the tokenizer's files, which holds an object. With a sink, model.vocab and
// model.merges go there instead of into the result.
nlohmann::json read_tokenizer_file(const std::filesystem::path& path,
                                   const VocabularySink* sink = nullptr);

// Null if `object` is not an object or lacks the key.
const nlohmann::json& member(const nlohmann::json& object, std::string_view key);

}  // namespace strait
