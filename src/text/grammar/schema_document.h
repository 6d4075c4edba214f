#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "base/error.h"
#include "text/grammar/ebnf.h"
#include "text/grammar/schema_keywords.h"

namespace strait::grammar {

// What a schema counts for in the size budget: about the rules that it becomes.
inline constexpr int kElementsOfSchema = 4;

// A user's whole schema: follows its references and combines its parts. What cannot be enforced is
// skipped if `skips` is set, and refused if not.
class SchemaDocument {
 public:
  // The root and the budget outlive it.
  SchemaDocument(const Json& root, bool skips, SizeBudget& budget)
      : root_(root), skips_(skips), budget_(budget) {}

  bool skips() const { return skips_; }
  const Json& find(const std::string& pointer) const {
    return root_.at(Json::json_pointer(pointer));
  }

  // Runs `work`, whose failure means that the keyword at `at` cannot be enforced.
  template <class Work>
  void enforce(const std::string& at, const Work& work) const {
    try {
      work();
    } catch (const Error& error) {
      if (!skips_) fail_at(at, error.what());
    }
  }

  void unsupported(const std::string& at, const std::string& key, std::string_view when = {}) const;

  // The pointer that the schema's $ref names, unless it is skipped.
  std::optional<std::string> target(const Json& schema, const std::string& at) const;

  // Adds the demands of `part` to `merged`.
  void merge(Json& merged, const Json& part, const std::string& at, int depth = 0);

 private:
  void merge_keyword(const std::string& key, Json& merged, const Json& value,
                     const std::string& at) const;

  const Json& root_;
  bool skips_;
  SizeBudget& budget_;
};

}  // namespace strait::grammar
