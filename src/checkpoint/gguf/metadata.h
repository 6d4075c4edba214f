#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/gguf/cursor.h"

namespace strait::gguf {

// The keys of a GGUF file. Values stay in the file until they are asked for. One that is absent
// reads as empty; one of the wrong type is an error that names the file and the key.
class Metadata {
 public:
  // Passes over `count` keys, and checks that their values lie within the file.
  Metadata(const InputFile& file, Cursor& cursor, uint64_t count);

  bool contains(const std::string& key) const { return values_.contains(key); }

  // Integers may have any width. A bool is 0 or 1.
  std::optional<int> integer(const std::string& key, int low, int high) const;
  std::optional<bool> flag(const std::string& key) const;
  std::optional<double> number(const std::string& key, double low, double high) const;
  std::optional<std::string> text(const std::string& key) const;

  // A single value reads as a list of one.
  std::vector<int> integers(const std::string& key, int low, int high) const;
  std::vector<int64_t> wide_integers(const std::string& key) const;  // exact in all 64 bits
  std::vector<std::string> texts(const std::string& key) const;

  // Throws, saying what is wrong with the key: "is missing", for instance.
  [[noreturn]] void reject(const std::string& key, std::string_view cause) const;

  const std::string& file_name() const { return file_.name(); }

 private:
  struct Value {
    uint32_t type;  // of the elements, if it is an array
    uint64_t count;
    int64_t offset;
  };

  template <class Item, class Read>
  std::vector<Item> list(const std::string& key, bool of_texts, Read read) const;
  bool has_one(const std::string& key) const;

  const InputFile& file_;
  std::map<std::string, Value> values_;
};

}  // namespace strait::gguf
