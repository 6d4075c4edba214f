#include "text/grammar/compiler.h"

#include <xgrammar/xgrammar.h>

#include <algorithm>
#include <chrono>
#include <ctime>
#include <thread>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/token_filter.h"

namespace {

// xgrammar's first warning on this thread since `checked` began.
thread_local std::string warning;

}  // namespace

// The two hooks of XGRAMMAR_LOG_CUSTOMIZE.
namespace xgrammar {

[[noreturn]] void LogFatalImpl(const std::string& /*file*/, int /*line*/,
                               const std::string& message) {
  constexpr std::string_view kEndOfCondition = ") is false: ";
  constexpr size_t kMaxLength = 300;
  const size_t condition = message.find(kEndOfCondition);
  std::string cause =
      message.substr(condition == std::string::npos ? 0 : condition + kEndOfCondition.size());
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

using Seconds = std::chrono::duration<double>;

// Enough for a line break and the indentation of a deep document, and too few to loop on.
constexpr int kMaxBlanks = 16;
constexpr int kMaxThreads = 4;
// xgrammar cannot be interrupted, so a grammar is first compiled for one token in so many, and
// refused if the whole vocabulary would take too long.
constexpr int kSampleStride = 128;
constexpr Seconds kMaxCompileTime{30};
// The engine's thread makes the masks, and an ambiguous grammar's get slower with each token.
constexpr Seconds kMaxMaskTime{1};

// Unlike the wall clock, it does not depend on what else the machine is doing.
Seconds thread_time() {
  timespec now{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return std::chrono::seconds(now.tv_sec) + std::chrono::nanoseconds(now.tv_nsec);
}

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

class EarleyMatcher final : public Matcher {
 public:
  explicit EarleyMatcher(const xgrammar::CompiledGrammar& grammar)
      : matcher_(grammar), mask_(mask_words(grammar.GetTokenizerInfo().GetVocabSize())) {}

  std::span<const uint32_t> next_tokens() override {
    auto words = static_cast<int64_t>(mask_.size());
    DLTensor tensor{.data = mask_.data(),
                    .device = {kDLCPU, 0},
                    .ndim = 1,
                    .dtype = xgrammar::GetBitmaskDLType(),
                    .shape = &words};
    const Seconds start = thread_time();
    matcher_.FillNextTokenBitmask(&tensor);
    if (thread_time() - start > kMaxMaskTime) {
      fail("the grammar took over {} s to list one token's choices; make it less ambiguous",
           kMaxMaskTime.count());
    }
    return mask_;
  }

  bool accept(int32_t token) override { return matcher_.AcceptToken(token); }
  bool complete() const override { return matcher_.IsCompleted(); }

 private:
  xgrammar::GrammarMatcher matcher_;
  std::vector<uint32_t> mask_;
};

class EarleyGrammar final : public CompiledGrammar {
 public:
  explicit EarleyGrammar(xgrammar::CompiledGrammar grammar) : grammar_(std::move(grammar)) {}

  std::unique_ptr<Matcher> start() const override {
    return std::make_unique<EarleyMatcher>(grammar_);
  }
  size_t bytes() const override { return grammar_.MemorySizeBytes(); }

 private:
  xgrammar::CompiledGrammar grammar_;
};

xgrammar::TokenizerInfo no_tokens(int ids) { return {{}, xgrammar::VocabType::RAW, ids}; }

// Every `stride`th token. xgrammar never allows one without text.
xgrammar::TokenizerInfo vocabulary(const Tokenizer& tokenizer, int stride) {
  std::vector<std::string> tokens(tokenizer.size());
  for (int32_t id = 0; id < tokenizer.size(); id += stride) {
    if (!tokenizer.is_special(id)) tokens[id] = tokenizer.token_bytes(id);
  }
  return {tokens, xgrammar::VocabType::RAW, tokenizer.size(), std::vector<int32_t>()};
}

Seconds compile_time(const std::string& ebnf, const xgrammar::TokenizerInfo& tokens) {
  const Seconds start = thread_time();
  xgrammar::GrammarCompiler(tokens, 1, /*cache_enabled=*/false).CompileGrammar(ebnf);
  return thread_time() - start;
}

void check_compile_time(const std::string& ebnf, const xgrammar::TokenizerInfo& sample) {
  const Seconds limit = kMaxCompileTime / kSampleStride;
  const Seconds time = compile_time(ebnf, sample);
  if (time <= limit) return;
  // Part of that time does not grow with the vocabulary. Half as much again allows for noise.
  const Seconds fixed = compile_time(ebnf, no_tokens(sample.GetVocabSize()));
  if (time - 1.5 * fixed > limit) {
    fail("it would take over {} s to compile; use fewer or shorter repetitions",
         kMaxCompileTime.count());
  }
}

}  // namespace

struct Compiler::State {
  xgrammar::GrammarCompiler compiler;
  xgrammar::TokenizerInfo sample;
};

Compiler::Compiler(const Tokenizer& tokenizer, size_t cache_bytes) {
  const int threads = std::clamp<int>(std::thread::hardware_concurrency(), 1, kMaxThreads);
  state_ = std::make_unique<State>(State{
      .compiler = {vocabulary(tokenizer, 1), threads, true, static_cast<int64_t>(cache_bytes)},
      .sample = vocabulary(tokenizer, kSampleStride)});
}

Compiler::~Compiler() = default;

std::shared_ptr<const CompiledGrammar> Compiler::compile(
    std::span<const std::string> alternatives) const {
  return checked([&] {
    std::string ebnf = alternatives.front();
    if (alternatives.size() > 1) {
      std::vector<xgrammar::Grammar> parsed;
      for (const std::string& text : alternatives) {
        parsed.push_back(xgrammar::Grammar::FromEBNF(text));
      }
      ebnf = xgrammar::Grammar::Union(parsed).ToString();
    }
    check_compile_time(ebnf, state_->sample);
    auto grammar = std::make_shared<EarleyGrammar>(state_->compiler.CompileGrammar(ebnf));
    const std::unique_ptr<Matcher> matcher = grammar->start();
    if (!matcher->complete() && std::ranges::max(matcher->next_tokens()) == 0) {
      fail("no text matches it");
    }
    return grammar;
  });
}

void validate_ebnf(const std::string& ebnf) {
  checked([&] { return compile_time(ebnf, no_tokens(0)); });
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
