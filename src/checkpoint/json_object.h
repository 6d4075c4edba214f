#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace strait {

// An object in one of a checkpoint's JSON files. A member that is absent or null reads as empty;
// one of the wrong type is an error that names the file and the key.
class JsonObject {
 public:
  using Visitor = std::function<void(const std::string& key, const JsonObject& member)>;

  static JsonObject read(const std::filesystem::path& path);

  // Parses an object of flat objects one member at a time, so that a long one needs no tree.
  static void visit(const std::string& text, const std::string& file, const Visitor& visitor);

  // A changed copy, which errors call `file`.
  JsonObject edited(std::string file, const std::function<void(nlohmann::json&)>& edit) const;

  bool contains(std::string_view key) const;  // even as null
  bool is_flag(std::string_view key) const;
  std::vector<std::string> keys() const;

  std::optional<JsonObject> object(std::string_view key) const;
  std::optional<bool> flag(std::string_view key) const;
  std::optional<double> number(std::string_view key) const;
  std::optional<int> integer(std::string_view key) const;
  std::optional<std::string> text(std::string_view key) const;

  // A single value reads as a list of one.
  std::optional<std::vector<int64_t>> integers(std::string_view key) const;
  std::optional<std::vector<std::string>> texts(std::string_view key) const;

  // Throws, saying what the member should have been: "a positive number", for instance.
  [[noreturn]] void reject(std::string_view key, std::string_view expected) const;

  const std::string& file() const { return document_->file; }

 private:
  struct Document {
    std::string file;
    std::shared_ptr<const nlohmann::json> root;
  };

  JsonObject(std::shared_ptr<const Document> document, const nlohmann::json& object)
      : document_(std::move(document)), object_(&object) {}

  const nlohmann::json* find(std::string_view key) const;

  std::shared_ptr<const Document> document_;
  const nlohmann::json* object_;
};

}  // namespace strait
