#pragma once

#include <functional>
#include <memory>
#include <string_view>

#include "text/ascii_split.h"

struct pcre2_real_code_8;

namespace strait {

// One regular expression of a pre-tokenizer.
class SplitPattern {
 public:
  explicit SplitPattern(std::string_view pattern);

  // Calls `visit` with each match, and each stretch between matches, of valid UTF-8, in order.
  void split(std::string_view text, const std::function<void(std::string_view)>& visit) const;

 private:
  std::shared_ptr<pcre2_real_code_8> code_;
  AsciiSplit ascii_split_;
  bool compiled_ = false;  // to machine code
};

}  // namespace strait
