#include "text/marked_text.h"

#include <utility>

namespace strait {

MarkedText::MarkedText(std::string text, Origin origin)
    : text_(std::move(text)), origins_(text_.size(), static_cast<char>(origin)) {}

Origin MarkedText::origin(size_t begin, size_t count) const {
  const std::string_view range = std::string_view(origins_).substr(begin, count);
  for (const Origin origin : {Origin::kUser, Origin::kAssistant}) {
    if (range.find(static_cast<char>(origin)) != std::string_view::npos) return origin;
  }
  return Origin::kTemplate;
}

MarkedText MarkedText::substr(size_t begin, size_t count) const {
  MarkedText part;
  part.append(*this, begin, count);
  return part;
}

size_t MarkedText::find(std::string_view needle, Origin least_trusted, size_t from) const {
  size_t at = needle.empty() ? std::string::npos : text_.find(needle, from);
  while (at != std::string::npos && origin(at, needle.size()) > least_trusted) {
    at = text_.find(needle, at + 1);
  }
  return at;
}

size_t MarkedText::rfind(std::string_view needle, Origin least_trusted, size_t end) const {
  while (!needle.empty() && end > 0) {
    end = text_.rfind(needle, end - 1);
    if (end == std::string::npos || origin(end, needle.size()) <= least_trusted) return end;
  }
  return std::string::npos;
}

size_t MarkedText::start_of_last_insert() const {
  constexpr auto kTemplate = static_cast<char>(Origin::kTemplate);
  const size_t last = origins_.find_last_not_of(kTemplate);
  return last == std::string::npos ? 0 : origins_.rfind(kTemplate, last) + 1;
}

void MarkedText::reserve(size_t bytes) {
  text_.reserve(bytes);
  origins_.reserve(bytes);
}

void MarkedText::append(std::string_view text, Origin origin) {
  text_ += text;
  origins_.append(text.size(), static_cast<char>(origin));
}

void MarkedText::append(const MarkedText& other, size_t begin, size_t count) {
  text_.append(other.text_, begin, count);
  origins_.append(other.origins_, begin, count);
}

}  // namespace strait
