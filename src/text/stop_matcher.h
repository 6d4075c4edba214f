#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace strait {

// Ends a stream of text just before the first stop string to be completed, however it is cut into
// pieces. Of two that end together the longer counts. Empty stop strings are ignored.
class StopMatcher {
 public:
  explicit StopMatcher(const std::vector<std::string>& stops);

  // The text that can no longer be part of a stop string. Nothing once stopped.
  std::string push(std::string_view text);
  // What was held back, for a reply that ends some other way.
  std::string finish();

  // Disregards the stop string that was met, and gives what followed it, to be pushed again.
  std::string resume() {
    match_.reset();
    finish();
    return std::move(rest_);
  }

  bool stopped() const { return match_.has_value(); }
  // The stop string that was met.
  const std::optional<std::string>& match() const { return match_; }
  // What followed it in the same piece.
  const std::string& rest() const { return rest_; }

 private:
  // Knuth-Morris-Pratt, so that a long stop string costs no more for each byte than a short one.
  struct Stop {
    std::string text;
    std::vector<size_t> fallback;
    size_t matched = 0;

    size_t advance(size_t length, char next) const;
  };

  std::vector<Stop> stops_;
  std::string held_;
  std::optional<std::string> match_;
  std::string rest_;
};

}  // namespace strait
