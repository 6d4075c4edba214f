#include <gtest/gtest.h>

#include <cmath>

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

// Streams the pieces, each a token, and then an end token whose text must not show.
ReplyText read_reply(std::vector<std::string> pieces, const std::vector<std::string>& stops,
                     std::optional<ReasoningSplitter> splitter) {
  pieces.emplace_back("END");
  TokenizerSpec spec;
  for (const std::string& piece : pieces) {
    spec.added_tokens.push_back({piece, static_cast<int32_t>(spec.added_tokens.size())});
  }
  Reply reply(Tokenizer(spec), stops, std::move(splitter));
  ReplyText all;
  const auto append = [&](const ReplyText& text) {
    all.reasoning += text.reasoning;
    all.answer += text.answer;
  };
  for (const AddedToken& token : spec.added_tokens) {
    append(reply.push(
        {.token = token.id, .finish = token.text == "END" ? Finish::kEndToken : Finish::kNotYet}));
  }
  append(reply.finish());
  return all;
}

TEST(Reply, StopStringsEndTheAnswerButNotTheReasoning) {
  const ReplyText text = read_reply({"halt?", "\n</think>", "\n\nYes, ha", "lt now"}, {"halt"},
                                    ReasoningSplitter(true));
  EXPECT_EQ(text.reasoning, "halt?");
  EXPECT_EQ(text.answer, "Yes, ");
}

TEST(Reply, WhatWasHeldBackComesOutAtTheEnd) {
  EXPECT_EQ(read_reply({"<th"}, {"thin"}, ReasoningSplitter(false)).answer, "<th");
}

TEST(Reply, RawTextKeepsItsTags) {
  EXPECT_EQ(read_reply({"<think>", "a", "</think>"}, {}, std::nullopt).answer, "<think>a</think>");
}

}  // namespace
}  // namespace strait
