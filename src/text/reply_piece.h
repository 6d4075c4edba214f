#pragma once

#include <cstdint>
#include <string>

namespace strait {

// New text of a reply, without markup. Reasoning comes first; after it, answer text and calls may
// alternate. A call is a kCallStart, kCallArguments that join into one JSON object, and a kCallEnd,
// which is missing if the reply is cut off inside it, or if the call goes wrong. In the second case
// its whole text follows as an answer.
struct ReplyPiece {
  enum class Kind : uint8_t { kReasoning, kAnswer, kCallStart, kCallArguments, kCallEnd };

  Kind kind = Kind::kAnswer;
  std::string text;  // valid UTF-8; the tool's name in a kCallStart, and empty only in a kCallEnd

  bool operator==(const ReplyPiece&) const = default;
};

}  // namespace strait
