#include "text/stop_matcher.h"

#include <algorithm>
#include <utility>

namespace strait {

size_t StopMatcher::Stop::advance(size_t length, char next) const {
  while (length > 0 && text[length] != next) length = fallback[length - 1];
  return text[length] == next ? length + 1 : 0;
}

StopMatcher::StopMatcher(const std::vector<std::string>& stops) {
  for (const std::string& text : stops) {
    if (text.empty()) continue;
    Stop stop{text, std::vector<size_t>(text.size())};
    for (size_t at = 1; at < text.size(); ++at) {
      stop.fallback[at] = stop.advance(stop.fallback[at - 1], text[at]);
    }
    stops_.push_back(std::move(stop));
  }
}

std::string StopMatcher::push(std::string_view text) {
  if (stopped()) return {};
  for (size_t at = 0; at < text.size(); ++at) {
    held_ += text[at];
    for (Stop& stop : stops_) {
      stop.matched = stop.advance(stop.matched, text[at]);
      if (stop.matched == stop.text.size() && (!match_ || stop.matched > match_->size())) {
        match_ = stop.text;
      }
    }
    if (match_) {
      rest_ = text.substr(at + 1);
      held_.resize(held_.size() - match_->size());
      return std::exchange(held_, {});
    }
  }
  size_t keep = 0;
  for (const Stop& stop : stops_) keep = std::max(keep, stop.matched);
  std::string released = held_.substr(0, held_.size() - keep);
  held_.erase(0, released.size());
  return released;
}

std::string StopMatcher::finish() {
  for (Stop& stop : stops_) stop.matched = 0;
  return std::exchange(held_, {});
}

}  // namespace strait
