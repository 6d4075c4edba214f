#include <gmock/gmock.h>

#include <random>
#include <string>
#include <vector>

#include "base/error.h"
#include "text/detokenizer.h"
#include "text/reasoning_splitter.h"
#include "text/stop_matcher.h"
#include "text/unicode.h"

namespace strait {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr int32_t kEnd = 256;
constexpr int32_t kThink = 257;

// Each byte is the token with its own number.
Tokenizer byte_tokenizer() {
  TokenizerSpec spec{.added_tokens = {{"<|end|>", kEnd, true}, {"<think>", kThink}}};
  for (int byte = 0, stand_in = 256; byte < 256; ++byte) {
    const bool hidden = byte <= 0x20 || (byte >= 0x7F && byte <= 0xA0) || byte == 0xAD;
    spec.tokens.push_back(to_utf8(hidden ? stand_in++ : byte));
  }
  return Tokenizer(spec);
}

TEST(Tokenizer, FindsTokensByTheirBytes) {
  const Tokenizer tokenizer = byte_tokenizer();
  EXPECT_EQ(tokenizer.find("<|end|>"), kEnd);
  EXPECT_EQ(tokenizer.find(" "), ' ');
  EXPECT_EQ(tokenizer.find("none"), std::nullopt);
}

TEST(Tokenizer, NamesTheFirstByteThatIsNotUtf8) {
  for (const char* text : {"ab\xFF", "ab\xE4\xB8", "ab\xC0\x80", "ab\xED\xA0\x80"}) {
    EXPECT_THAT([&] { byte_tokenizer().encode(text); },
                ThrowsMessage<Error>(HasSubstr("at offset 2")));
  }
}

TEST(Detokenizer, HoldsBackPartOfACharacter) {
  Detokenizer detokenizer(byte_tokenizer());
  std::vector<std::string> pieces;
  for (const unsigned char byte : std::string("a中b")) pieces.push_back(detokenizer.push(byte));
  EXPECT_THAT(pieces, ElementsAre("a", "", "", "中", "b"));
  EXPECT_EQ(detokenizer.finish(), "");
}

TEST(Detokenizer, ReplacesBytesThatMakeNoCharacter) {
  Detokenizer detokenizer(byte_tokenizer());
  EXPECT_EQ(detokenizer.push(0xFF), "\uFFFD");
  EXPECT_EQ(detokenizer.push(0xE4), "");
  EXPECT_EQ(detokenizer.push('a'), "\uFFFDa");
  EXPECT_EQ(detokenizer.push(0xE4), "");
  EXPECT_EQ(detokenizer.finish(), "\uFFFD");
}

TEST(Detokenizer, SkipsSpecialTokensAndPadding) {
  Detokenizer detokenizer(byte_tokenizer());
  for (const int32_t id : {kEnd, 258, 1 << 30, -1}) EXPECT_EQ(detokenizer.push(id), "");
  EXPECT_EQ(detokenizer.push(kThink), "<think>");
  EXPECT_EQ(Detokenizer(byte_tokenizer(), false).push(kEnd), "<|end|>");
}

TEST(StopMatcher, HoldsBackOnlyWhatCouldBecomeAStop) {
  StopMatcher matcher({"END", ""});
  EXPECT_EQ(matcher.push("the E"), "the ");
  EXPECT_EQ(matcher.push("Nvy EN"), "ENvy ");
  EXPECT_FALSE(matcher.stopped());
  EXPECT_EQ(matcher.push("D more"), "");
  EXPECT_EQ(matcher.match(), "END");
  EXPECT_EQ(matcher.push("later") + matcher.finish(), "");
}

// The text before the stop that ends first, by trying every prefix.
std::string until_stop(const std::string& text, const std::vector<std::string>& stops) {
  for (size_t end = 1; end <= text.size(); ++end) {
    size_t longest = 0;
    for (const std::string& stop : stops) {
      if (text.substr(0, end).ends_with(stop)) longest = std::max(longest, stop.size());
    }
    if (longest > 0) return text.substr(0, end - longest);
  }
  return text;
}

TEST(StopMatcher, GivesTheSameTextForAnyChunking) {
  std::mt19937 random(1);
  const auto word = [&](size_t length) {
    std::string text(length, 'a');
    for (char& letter : text) letter = "aab"[random() % 3];
    return text;
  };
  for (int trial = 0; trial < 2000; ++trial) {
    const std::vector<std::string> stops{word(3 + random() % 5), word(3 + random() % 5)};
    StopMatcher matcher(stops);
    std::string text, released;
    for (int chunk = 0; chunk < 10; ++chunk) {
      const std::string piece = word(random() % 5);
      text += piece;
      released += matcher.push(piece);
    }
    ASSERT_EQ(released + matcher.finish(), until_stop(text, stops)) << text;
  }
}

TEST(ReasoningSplitter, GivesTheSamePartsForAnyChunking) {
  const struct {
    bool in_reasoning;
    std::string reply, reasoning, answer;
  } cases[] = {
      {false, "<think>\nplan\n\nmore\n</think>\n\n  answer\n", "plan\n\nmore", "  answer\n"},
      {true, "plan\n</think>\n\nanswer", "plan", "answer"},
      {true, "a </thin b </</think>c </think> d", "a </thin b </", "c </think> d"},
      {true, "cut off\n</thi", "cut off\n</thi", ""},
      {true, "\n</think>", "", ""},
      {false, " \n<think>\n\n</think>\n\nanswer", "", "answer"},
      {false, "\n use <think> and </think>", "", "\n use <think> and </think>"},
      {false, "<thinker>", "", "<thinker>"},
      {false, " <thi", "", " <thi"},
  };
  for (const auto& [in_reasoning, reply, reasoning, answer] : cases) {
    for (size_t chunk = 1; chunk <= reply.size(); ++chunk) {
      ReasoningSplitter splitter(in_reasoning);
      ReplyText whole;
      for (size_t at = 0; at < reply.size() + chunk; at += chunk) {
        const ReplyText part =
            at < reply.size() ? splitter.push(reply.substr(at, chunk)) : splitter.finish();
        whole.reasoning += part.reasoning;
        whole.answer += part.answer;
      }
      EXPECT_EQ(whole.reasoning, reasoning) << reply << " by " << chunk;
      EXPECT_EQ(whole.answer, answer) << reply << " by " << chunk;
    }
  }
}

TEST(ReasoningSplitter, ReleasesTextAtOnce) {
  ReasoningSplitter splitter(true);
  EXPECT_EQ(splitter.push("plan").reasoning, "plan");
  EXPECT_EQ(splitter.push("</think>Yes").answer, "Yes");
  EXPECT_EQ(ReasoningSplitter(false).push("Hello").answer, "Hello");
}

}  // namespace
}  // namespace strait
