#pragma once

#include <cstdint>
#include <string>
#include <utility>

#include "text/tokenizer.h"

namespace strait {

// Turns a reply's tokens into valid UTF-8 as they come. Joined, its results equal decode().
class Detokenizer {
 public:
  explicit Detokenizer(Tokenizer tokenizer, bool skip_special = true)
      : tokenizer_(std::move(tokenizer)), skip_special_(skip_special) {}

  // The characters that this token completes: often one word, sometimes nothing.
  std::string push(int32_t id);
  // U+FFFD if the reply ends inside a character.
  std::string finish();

 private:
  Tokenizer tokenizer_;
  bool skip_special_;
  std::string held_;
};

}  // namespace strait
