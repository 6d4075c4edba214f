#include "text/grammar/compiler.h"

#include <xgrammar/xgrammar.h>

#include <algorithm>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/token_filter.h"
#include "text/grammar/time_limit.h"

namespace {

// xgrammar's first warning on this thread since `checked` began.
thread_local std::string warning;

}  // namespace

// The two hooks of XGRAMMAR_LOG_CUSTOMIZE.
namespace xgrammar {

[[noreturn]] void LogFatalImpl(const std::string& /*file*/, int /*line*/,
                               const std::string& message) {
  constexpr size_t kMaxLength = 300;
  // It may start with the C++ condition that failed, or quote a whole regex.
  std::string cause = message;
  for (const std::string_view lead : {") is false: ", "Regex parsing "}) {
    const size_t start = cause.find(lead);
    if (start != std::string::npos) cause.erase(0, start + lead.size());
  }
  cause.resize(std::min({cause.size(), cause.find('\n'), kMaxLength}));
  // It may quote part of a character.
  std::ranges::replace_if(cause, [](unsigned char byte) { return byte >= 0x80; }, '?');
  throw strait::Error(cause);
}

void LogMessageImpl(const std::string& /*file*/, int /*line*/, int /*level*/,
                    const std::string& message) {
  if (warning.empty()) warning = message;
}

}  // namespace xgrammar

namespace strait::grammar {
namespace {

// Enough for a line break and the indentation of a deep document, and too few to loop on.
constexpr int kMaxBlanks = 16;
constexpr TimeLimit::Seconds kMaxCompileTime{20};
// The engine's thread makes the masks, so every other reply waits for them. A reply has a store of
// time for that, to which each token adds a little.
constexpr TimeLimit::Seconds kMostMatchingTime{0.5};
constexpr TimeLimit::Seconds kMatchingTimePerToken{0.025};
constexpr const char* kTooSlow =
    "the grammar takes over 25 ms a token to match; make it less ambiguous";

// Each of xgrammar's warnings says that it ignores part of its input.
template <class Work>
auto checked(const Work& work) {
  warning.clear();
  try {
    auto result = work();
    if (!warning.empty()) xgrammar::LogFatalImpl({}, 0, "cannot be enforced: " + warning);
    return result;
  } catch (const Error&) {
    throw;
  } catch (const std::exception& error) {
    xgrammar::LogFatalImpl({}, 0, error.what());
  }
}

// The tokens that have a NUL, for a grammar that ends with kEndMark. Null for any other.
using MarkTokens = std::shared_ptr<const std::vector<int32_t>>;

class EarleyMatcher final : public Matcher {
 public:
  EarleyMatcher(const xgrammar::CompiledGrammar& grammar, MarkTokens mark_tokens)
      : matcher_(grammar),
        mark_tokens_(std::move(mark_tokens)),
        vocabulary_(grammar.GetTokenizerInfo().GetVocabSize()),
        mask_(mask_words(vocabulary_)) {}

  std::span<const uint32_t> next_tokens() override {
    auto words = static_cast<int64_t>(mask_.size());
    DLTensor tensor{.data = mask_.data(),
                    .device = {kDLCPU, 0},
                    .ndim = 1,
                    .dtype = xgrammar::GetBitmaskDLType(),
                    .shape = &words};
    const TimeLimit limit(std::exchange(time_left_, kCutShort), kTooSlow);
    matcher_.FillNextTokenBitmask(&tensor);
    time_left_ = limit.left();
    // xgrammar may set the last word's spare bits, which are a model's padding.
    mask_.back() &= ~0U >> (words * 32 - vocabulary_);
    if (mark_tokens_) {
      for (const int32_t token : *mark_tokens_) mask_[token / 32] &= ~(1U << token % 32);
    }
    return mask_;
  }

  bool accept(int32_t token) override {
    if (mark_tokens_ && std::ranges::binary_search(*mark_tokens_, token)) return false;
    const TimeLimit limit(std::exchange(time_left_, kCutShort) + kMatchingTimePerToken, kTooSlow);
    const bool accepted = matcher_.AcceptToken(token);
    time_left_ = std::min(limit.left(), kMostMatchingTime);
    return accepted;
  }

  void roll_back(int tokens) override {
    if (time_left_ == kCutShort) throw Error(kTooSlow);
    if (tokens > 0) matcher_.Rollback(tokens);
  }

  bool complete() const override {
    if (matcher_.IsCompleted()) return true;
    if (!mark_tokens_ || !matcher_.AcceptString(std::string(1, '\0'))) return false;
    const bool completed = matcher_.IsCompleted();
    matcher_.Rollback();
    return completed;
  }

 private:
  // Stays in `time_left_` if a call throws, which leaves the matcher in no known state.
  static constexpr TimeLimit::Seconds kCutShort = TimeLimit::Seconds::min();

  mutable xgrammar::GrammarMatcher matcher_;
  MarkTokens mark_tokens_;
  int vocabulary_;
  std::vector<uint32_t> mask_;
  TimeLimit::Seconds time_left_ = kMostMatchingTime;
};

class EarleyGrammar final : public CompiledGrammar {
 public:
  EarleyGrammar(xgrammar::CompiledGrammar grammar, MarkTokens mark_tokens)
      : grammar_(std::move(grammar)), mark_tokens_(std::move(mark_tokens)) {}

  std::unique_ptr<Matcher> start() const override {
    return std::make_unique<EarleyMatcher>(grammar_, mark_tokens_);
  }
  size_t bytes() const override { return grammar_.MemorySizeBytes(); }

 private:
  xgrammar::CompiledGrammar grammar_;
  MarkTokens mark_tokens_;
};

// xgrammar never allows a token without text.
xgrammar::TokenizerInfo vocabulary(const Tokenizer& tokenizer) {
  std::vector<std::string> tokens(tokenizer.size());
  for (int32_t id = 0; id < tokenizer.size(); ++id) {
    if (!tokenizer.is_special(id)) tokens[id] = tokenizer.token_bytes(id);
  }
  return {tokens, xgrammar::VocabType::RAW, tokenizer.size(), std::vector<int32_t>()};
}

MarkTokens tokens_with_nul(const Tokenizer& tokenizer) {
  auto tokens = std::make_shared<std::vector<int32_t>>();
  for (int32_t id = 0; id < tokenizer.size(); ++id) {
    if (tokenizer.token_bytes(id).find('\0') != std::string_view::npos) tokens->push_back(id);
  }
  return tokens;
}

xgrammar::CompiledGrammar compile_without_tokens(const std::string& ebnf) {
  const xgrammar::TokenizerInfo no_tokens(std::vector<std::string>{});
  return checked(
      [&] { return xgrammar::GrammarCompiler(no_tokens, 1, false).CompileGrammar(ebnf); });
}

}  // namespace

struct Compiler::State {
  xgrammar::GrammarCompiler compiler;
  MarkTokens mark_tokens;
};

// With one thread it works on the caller's, where the time limit and the warnings are.
Compiler::Compiler(const Tokenizer& tokenizer, size_t cache_bytes)
    : state_(std::make_unique<State>(
          xgrammar::GrammarCompiler(vocabulary(tokenizer), /*max_threads=*/1, true,
                                    static_cast<int64_t>(cache_bytes)),
          tokens_with_nul(tokenizer))) {}

Compiler::~Compiler() = default;

std::shared_ptr<const CompiledGrammar> Compiler::compile(
    std::span<const std::string> alternatives) const {
  return checked([&] {
    const TimeLimit limit(
        kMaxCompileTime,
        "the grammar takes over 20 s to compile; use fewer or shorter repetitions");
    // Parsing comes first because the compiler's cache would keep each failure.
    std::vector<xgrammar::Grammar> parsed;
    for (const std::string& text : alternatives)
      parsed.push_back(xgrammar::Grammar::FromEBNF(text));
    const std::string ebnf =
        parsed.size() == 1 ? alternatives.front() : xgrammar::Grammar::Union(parsed).ToString();
    const bool marked = std::ranges::any_of(
        alternatives, [](const std::string& text) { return text.ends_with(kEndMark); });
    auto grammar = std::make_shared<EarleyGrammar>(state_->compiler.CompileGrammar(ebnf),
                                                   marked ? state_->mark_tokens : nullptr);
    const std::unique_ptr<Matcher> matcher = grammar->start();
    if (!matcher->complete() && std::ranges::max(matcher->next_tokens()) == 0) {
      fail("no text matches it");
    }
    return grammar;
  });
}

void validate_ebnf(const std::string& ebnf) { compile_without_tokens(ebnf); }

std::vector<bool> matches_each(const std::string& ebnf, std::span<const std::string> texts) {
  xgrammar::GrammarMatcher matcher(compile_without_tokens(ebnf));
  std::vector<bool> matched;
  for (const std::string& text : texts) {
    matcher.Reset();
    matched.push_back(matcher.AcceptString(text) && matcher.IsCompleted());
  }
  return matched;
}

std::string schema_to_ebnf(const std::string& schema, Spacing spacing) {
  const bool free = spacing == Spacing::kFree;
  return checked([&] {
    return xgrammar::Grammar::FromJSONSchema(schema, free, std::nullopt, std::nullopt,
                                             /*strict_mode=*/true,
                                             free ? std::optional(kMaxBlanks) : std::nullopt)
        .ToString();
  });
}

}  // namespace strait::grammar
