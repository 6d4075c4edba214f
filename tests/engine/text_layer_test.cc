#include <gtest/gtest.h>

#include <cmath>
#include <random>

#include "base/error.h"
#include "engine/reply.h"
#include "engine/sampling_choice.h"

namespace strait {
namespace {

TEST(SamplingChoice, TheUsersValuesWinEvenAtZero) {
  const GenerationConfig model{.temperature = 0.6F, .top_k = 20, .top_p = 0.95F};
  const Sampling chosen = choose_sampling({.top_k = 0, .presence_penalty = 1.5F}, model);
  EXPECT_EQ(chosen.temperature, 0.6F);
  EXPECT_EQ(chosen.top_k, 0);
  EXPECT_EQ(chosen.top_p, 0.95F);
  EXPECT_EQ(chosen.presence_penalty, 1.5F);
  EXPECT_EQ(choose_sampling({.temperature = 0}, model).temperature, 0);
}

TEST(SamplingChoice, IsGreedyUnlessSomebodySpeaksOfSampling) {
  EXPECT_EQ(choose_sampling({}, {}).temperature, 0);
  EXPECT_EQ(choose_sampling({.top_p = 0.9F}, {}).temperature, 1);
}

TEST(SamplingChoice, RefusesValuesOutOfRange) {
  const std::vector<GenerationConfig> bad{{.temperature = -1},
                                          {.temperature = NAN},
                                          {.top_k = -2},
                                          {.top_p = 0},
                                          {.top_p = 1.5F},
                                          {.min_p = 2},
                                          {.repetition_penalty = 0},
                                          {.presence_penalty = 3},
                                          {.frequency_penalty = NAN}};
  for (const GenerationConfig& wants : bad) EXPECT_THROW(choose_sampling(wants, {}), Error);
}

using Reason = event::Finished::Reason;

struct ReadReply {
  std::string reasoning;
  std::string answer;
  std::string arguments;
  event::Finished finished;
};

// Streams the pieces, each a token, until the reply ends. The last one comes with `finish`.
ReadReply read_reply(const std::vector<std::string>& pieces, const ReadingRules& rules,
                     const ReplyParser::Options& options = {}, Finish finish = Finish::kEndToken) {
  TokenizerSpec spec;
  for (const std::string& piece : pieces) {
    spec.added_tokens.push_back({piece, static_cast<int32_t>(spec.added_tokens.size())});
  }
  const ToolUse tool_use{Json::parse(R"([{"type": "function", "function": {"name": "f"}}])")};
  Reply reply(0, Tokenizer(spec), ReplyParser(options, tool_use), rules);
  std::vector<Event> events;
  for (int32_t id = 0; !reply.finished(); ++id) {
    reply.push({.id = id}, id + 1 == std::ssize(pieces) ? finish : Finish::kNotYet, events);
  }

  ReadReply all{.finished = std::get<event::Finished>(events.back().what)};
  for (const Event& event : events) {
    const auto* piece = std::get_if<ReplyPiece>(&event.what);
    if (piece == nullptr) continue;
    if (piece->kind == ReplyPiece::Kind::kReasoning) all.reasoning += piece->text;
    if (piece->kind == ReplyPiece::Kind::kAnswer) all.answer += piece->text;
    if (piece->kind == ReplyPiece::Kind::kCallArguments) all.arguments += piece->text;
  }
  return all;
}

TEST(Reply, StopStringsEndTheAnswerButNotTheReasoning) {
  const ReadReply reply =
      read_reply({"halt?", "\n</think>", "\n\nYes, ha", "lt now", "more", "END"},
                 {.stops = {"halt"}}, {.in_reasoning = true});
  EXPECT_EQ(reply.reasoning, "halt?");
  EXPECT_EQ(reply.answer, "Yes, ");
  EXPECT_EQ(reply.finished.stop_string, "halt");
  EXPECT_EQ(reply.finished.reply_tokens, 4);
  EXPECT_EQ(reply.finished.reasoning_tokens, 2);
}

TEST(Reply, StopStringsWaitForTheLeastLength) {
  const std::vector<std::string> pieces{"a;;b;;", "c;", ";d", "END"};
  EXPECT_EQ(read_reply(pieces, {.stops = {";;"}, .min_tokens = 2}).answer, "a;;b;;c");
  EXPECT_EQ(read_reply(pieces, {.stops = {";;"}, .include_stop = true}).answer, "a;;");
}

TEST(Reply, AStopTokenShowsOnlyIfAskedFor) {
  const ReadReply reply = read_reply({"a", "END"}, {.stop_tokens = {1}});
  EXPECT_EQ(reply.answer, "a");
  EXPECT_EQ(reply.finished.stop_token, 1);
  EXPECT_EQ(read_reply({"a", "END"}, {.include_stop = true}).answer, "aEND");
}

TEST(Reply, WhatWasHeldBackComesOutAtTheEnd) {
  EXPECT_EQ(read_reply({"<th", "END"}, {.stops = {"thin"}}, {.may_open_reasoning = true}).answer,
            "<th");
}

TEST(Reply, RawTextKeepsItsTags) {
  EXPECT_EQ(read_reply({"<think>", "a", "</think>", "END"}, {}).answer, "<think>a</think>");
}

TEST(Reply, OnlyWholeCallsEndAsToolCalls) {
  const std::string start = "<tool_call>\n<function=f>\n<parameter=key>\nhalt";
  const std::string rest = "\n</parameter>\n</function>\n</tool_call>";
  const ReplyParser::Options xml{.tool_format = ToolFormat::kXml};
  const ReadReply whole = read_reply({start, rest, "END"}, {.stops = {"halt"}}, xml);
  EXPECT_EQ(Json::parse(whole.arguments), (Json{{"key", "halt"}}));
  EXPECT_EQ(whole.finished.reason, Reason::kToolCalls);

  const std::vector<std::string> second{start, rest, "\n" + start, "END"};
  EXPECT_EQ(read_reply(second, {}, xml, Finish::kMaxTokens).finished.reason, Reason::kMaxTokens);
  EXPECT_EQ(read_reply(second, {}, xml).finished.reason, Reason::kStop);
}

bool ends_in_loop(const std::vector<int32_t>& tokens, const LoopDetection& rule) {
  for (int size = rule.min_pattern_size; size <= rule.max_pattern_size; ++size) {
    if (size * rule.min_count > std::ssize(tokens)) break;
    const auto first = tokens.end() - size * rule.min_count;
    if (std::equal(first + size, tokens.end(), first)) return true;
  }
  return false;
}

TEST(LoopDetector, AgreesWithComparingThePatterns) {
  std::mt19937 random(1);
  for (const LoopDetection rule : {LoopDetection{1, 3, 4}, {2, 6, 2}, {4, 4, 2}}) {
    LoopDetector detector(rule);
    std::vector<int32_t> tokens;
    int loops = 0;
    while (tokens.size() < 2000) {
      tokens.push_back(static_cast<int32_t>(random() % 2));
      const bool expected = ends_in_loop(tokens, rule);
      ASSERT_EQ(detector.push(tokens.back()), expected);
      loops += static_cast<int>(expected);
    }
    EXPECT_GT(loops, 0);
  }
}

}  // namespace
}  // namespace strait
