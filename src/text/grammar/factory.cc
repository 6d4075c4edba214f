#include "text/grammar/factory.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <list>
#include <mutex>
#include <utility>

#include "base/refusal.h"
#include "text/grammar/call_grammar.h"
#include "text/grammar/compiler.h"
#include "text/grammar/ebnf.h"
#include "text/grammar/regex.h"
#include "text/grammar/reply_filter.h"
#include "text/grammar/schema_rules.h"

namespace strait {
namespace grammar {
namespace {

using Choice = ToolUse::Choice;
using Kind = AnswerFormat::Kind;

constexpr size_t kCacheBytes = 256 << 20;
constexpr size_t kMaxCachedGrammars = 256;
constexpr size_t kMaxBadWords = 1024;
constexpr size_t kMaxBadWordBytes = 1024;

[[noreturn]] void refuse(const std::string& field, std::string_view cause) {
  throw Refusal(Refusal::Kind::kInvalid, fmt::format("{}: {}", field, cause), field);
}

// Runs `work`, and blames `field` for its Errors.
template <class Work>
auto on_behalf_of(const std::string& field, const Work& work) {
  try {
    return work();
  } catch (const Refusal&) {
    throw;
  } catch (const Error& error) {
    refuse(field, error.what());
  }
}

std::string schema_grammar(const std::string& source) {
  // Schemas nest in objects and lists, so their own limit is reached first.
  const auto limit_depth = [](int depth, Json::parse_event_t, const Json&) {
    if (depth > 4 * kMaxNesting) fail("the schema's JSON nests too deeply; flatten it");
    return true;
  };
  const Json schema = Json::parse(source, limit_depth, /*allow_exceptions=*/false);
  if (schema.is_discarded()) fail("the schema is not valid JSON");
  SchemaRules rules(Spacing::kFree);
  const std::string root =
      rules.add_rule(rules.simplify(schema, SchemaRules::Unsupported::kRefuse));
  return fmt::format("root ::= {}\n{}", root, rules.ebnf());
}

std::string choice_grammar(const std::vector<std::string>& choices) {
  if (choices.empty()) fail("it lists no choice; add one");
  SizeBudget budget;
  std::vector<std::string> literals;
  for (const std::string& choice : choices) {
    budget.spend(1 + static_cast<int64_t>(choice.size()) / 32);
    literals.push_back(literal(choice));
  }
  return fmt::format("root ::= {}", fmt::join(literals, " | "));
}

std::string format_grammar(const AnswerFormat& format) {
  if (format.source.size() > kMaxSourceBytes) {
    fail("it is over {} KiB; make it smaller", kMaxSourceBytes >> 10);
  }
  if (format.kind == Kind::kJsonObject) return schema_grammar(R"({"type": "object"})");
  if (format.kind == Kind::kJsonSchema) return schema_grammar(format.source);
  if (format.kind == Kind::kChoice) return choice_grammar(format.choices);
  if (format.kind == Kind::kRegex) {
    SizeBudget budget;
    return "root ::= " + regex_expression(format.source, RegexUse::kAnswer, budget);
  }
  check_grammar(format.source);
  return format.source;
}

// The grammars that were used last.
class GrammarCache {
 public:
  std::shared_ptr<const CompiledGrammar> find(const std::string& key) {
    const std::scoped_lock lock(mutex_);
    const auto entry = std::ranges::find(entries_, key, &Entry::key);
    if (entry == entries_.end()) return nullptr;
    entries_.splice(entries_.begin(), entries_, entry);
    return entry->grammar;
  }

  void add(std::string key, std::shared_ptr<const CompiledGrammar> grammar) {
    const size_t bytes = key.size() + grammar->bytes();
    const std::scoped_lock lock(mutex_);
    if (std::ranges::find(entries_, key, &Entry::key) != entries_.end()) return;
    entries_.push_front({std::move(key), std::move(grammar), bytes});
    for (bytes_ += bytes; bytes_ > kCacheBytes || entries_.size() > kMaxCachedGrammars;) {
      bytes_ -= entries_.back().bytes;
      entries_.pop_back();
    }
  }

 private:
  struct Entry {
    std::string key;
    std::shared_ptr<const CompiledGrammar> grammar;
    size_t bytes;
  };

  std::mutex mutex_;
  std::list<Entry> entries_;
  size_t bytes_ = 0;
};

class Factory final : public FilterFactory {
 public:
  explicit Factory(Tokenizer tokenizer) : tokenizer_(std::move(tokenizer)) {}

  FilterMaker compile(const ReplyRules& rules) const override {
    const ToolUse& tool_use = rules.tool_use;
    const bool offers_tools = !tool_use.tools.empty() && rules.tool_format != ToolFormat::kNone;
    auto plan = std::make_shared<FilterPlan>(
        FilterPlan{.tokenizer = tokenizer_,
                   .end_tokens = rules.end_tokens,
                   .in_reasoning = rules.reasoning == ReplyRules::Reasoning::kOpen,
                   .may_open_reasoning = rules.reasoning == ReplyRules::Reasoning::kOptional,
                   .banned_sequences = bad_sequences(rules.constraints.bad_words),
                   .allowed = allowed_mask(rules.constraints.allowed_tokens)});
    if (rules.constraints.thinking_budget.value_or(0) < 0) {
      refuse("thinking_token_budget", "it must be 0 or more");
    }
    if (rules.reasoning != ReplyRules::Reasoning::kNone) {
      plan->thinking_budget = rules.constraints.thinking_budget;
    }
    plan->answer = answer_grammar(rules, offers_tools);
    if (offers_tools && !plan->answer && constrains_calls(tool_use))
      plan->call = chosen_call(rules);
    if (offers_tools && tool_use.choice == Choice::kNone) {
      plan->banned_sequences.push_back(call_opening());
    } else if (offers_tools && !tool_use.parallel && !plan->answer) {
      plan->last_text = rules.tool_format == ToolFormat::kXml ? "</function>" : "}";
      plan->last_text += kCallClose;
    }
    if (!plan->answer && !plan->call && !plan->thinking_budget && plan->last_text.empty() &&
        plan->banned_sequences.empty() && plan->allowed.empty()) {
      return {};
    }
    return [plan] { return make_reply_filter(plan); };
  }

 private:
  std::vector<int32_t> encode(std::string_view text) const {
    return tokenizer_.encode(MarkedText(std::string(text)));
  }

  // Where the tag is spelled out, its '>' may share a token with what follows.
  std::vector<int32_t> call_opening() const {
    return encode(tokenizer_.find(kCallOpen) ? kCallOpen
                                             : kCallOpen.substr(0, kCallOpen.size() - 1));
  }

  // A word has other tokens after a space than at the start of a text.
  std::vector<std::vector<int32_t>> bad_sequences(const std::vector<std::string>& words) const {
    if (words.size() > kMaxBadWords) {
      refuse("bad_words", fmt::format("it lists over {} words; list fewer", kMaxBadWords));
    }
    std::vector<std::vector<int32_t>> sequences;
    for (const std::string& word : words) {
      const size_t start = word.find_first_not_of(" \t\r\n");
      if (word.empty() || word.size() > kMaxBadWordBytes) {
        refuse("bad_words", fmt::format("each word must have 1 to {} bytes", kMaxBadWordBytes));
      }
      const std::string bare = start == std::string::npos ? word : word.substr(start);
      sequences.push_back(encode(bare));
      sequences.push_back(encode(" " + bare));
    }
    return sequences;
  }

  std::vector<uint32_t> allowed_mask(const std::vector<int32_t>& tokens) const {
    std::vector<uint32_t> mask(tokens.empty() ? 0 : mask_words(tokenizer_.size()));
    for (const int32_t token : tokens) {
      if (token < 0 || token >= tokenizer_.size()) {
        refuse("allowed_token_ids",
               fmt::format("{} is no token; ids run from 0 to {}", token, tokenizer_.size() - 1));
      }
      mask[token / 32] |= 1U << token % 32;
    }
    return mask;
  }

  std::shared_ptr<const CompiledGrammar> answer_grammar(const ReplyRules& rules,
                                                        bool offers_tools) const {
    const AnswerFormat& format = rules.constraints.format;
    const ToolUse& tool_use = rules.tool_use;
    const bool forced = tool_use.choice == Choice::kRequired || tool_use.choice == Choice::kNamed;
    const bool has_format = !forced && format.kind != Kind::kFree;
    const bool has_calls =
        forced || (has_format && offers_tools && tool_use.choice == Choice::kAuto);
    if (!has_format && !has_calls) return nullptr;
    if (forced && rules.tool_format == ToolFormat::kNone) {
      refuse("tool_choice", "this model's chat template has no tool calls; use one that has");
    }

    Json parts = Json::array();
    if (has_format) parts.push_back({format.kind, format.source, format.choices});
    if (has_calls) {
      parts.push_back({rules.tool_format, tool_use.choice, tool_use.name, tool_use.parallel});
    }
    std::string key = parts.dump(-1, ' ', false, Json::error_handler_t::replace);
    if (has_calls) key += tool_use.tools.dump();

    std::string field = format.field.empty() ? "response_format" : format.field;
    if (!has_format) field = "tools";
    return compile_once(std::move(key), field, [&] {
      std::vector<std::string> alternatives;
      if (has_format) alternatives.push_back(format_grammar(format));
      if (has_calls) alternatives.push_back(call_grammar(tool_use, rules.tool_format, tokenizer_));
      return alternatives;
    });
  }

  std::shared_ptr<const CompiledGrammar> chosen_call(const ReplyRules& rules) const {
    const Json key = Json::array({"chosen", rules.tool_format, rules.tool_use.tools});
    return compile_once(key.dump(), "tools", [&] {
      return std::vector{chosen_call_grammar(rules.tool_use, rules.tool_format, tokenizer_)};
    });
  }

  // `write` gives the grammar's alternatives.
  std::shared_ptr<const CompiledGrammar> compile_once(
      std::string key, const std::string& field,
      const std::function<std::vector<std::string>()>& write) const {
    if (std::shared_ptr<const CompiledGrammar> cached = cache_.find(key)) return cached;
    std::shared_ptr<const CompiledGrammar> compiled = on_behalf_of(field, [&] {
      const std::vector<std::string> alternatives = write();
      std::call_once(made_compiler_, [&] { compiler_.emplace(tokenizer_, kCacheBytes); });
      return compiler_->compile(alternatives);
    });
    cache_.add(std::move(key), compiled);
    return compiled;
  }

  Tokenizer tokenizer_;
  mutable std::once_flag made_compiler_;
  mutable std::optional<Compiler> compiler_;
  mutable GrammarCache cache_;
};

}  // namespace
}  // namespace grammar

std::unique_ptr<FilterFactory> make_filter_factory(Tokenizer tokenizer) {
  return std::make_unique<grammar::Factory>(std::move(tokenizer));
}

}  // namespace strait
