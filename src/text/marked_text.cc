#include "text/marked_text.h"

#include <algorithm>
#include <utility>

namespace strait {

MarkedText::MarkedText(std::string text, Origin origin)
    : text_(std::move(text)), origins_(text_.size(), static_cast<char>(origin)) {}

Origin MarkedText::origin(size_t begin, size_t count) const {
  const std::string_view range = std::string_view(origins_).substr(begin, count);
  if (range.empty()) return Origin::kTemplate;
  return static_cast<Origin>(*std::max_element(range.begin(), range.end()));
}

MarkedText MarkedText::substr(size_t begin, size_t count) const {
  MarkedText part;
  part.append(*this, begin, count);
  return part;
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
