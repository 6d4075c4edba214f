#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/token_filter.h"
#include "text/grammar/compiler.h"
#include "text/tokenizer.h"

namespace strait::grammar {

// What the replies to one prompt share.
struct FilterPlan {
  Tokenizer tokenizer;
  std::vector<int32_t> end_tokens;

  bool in_reasoning = false;
  bool may_open_reasoning = false;
  std::optional<int> thinking_budget;

  std::shared_ptr<const CompiledGrammar> answer;  // null if it is free
  std::shared_ptr<const CompiledGrammar> call;    // if set, binds each call in a free answer
  // Text that ends a free answer, with its blanks left out. Empty if none does.
  std::string last_text;

  // The last token of each may not follow the others.
  std::vector<std::vector<int32_t>> banned_sequences;
  std::vector<uint32_t> allowed;  // a mask; empty allows all
};

std::unique_ptr<TokenFilter> make_reply_filter(std::shared_ptr<const FilterPlan> plan);

}  // namespace strait::grammar
