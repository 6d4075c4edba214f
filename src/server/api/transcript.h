#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "engine/event.h"

namespace strait::server {

// A run of one choice's events, joined: all of them for a whole reply, or those of one chunk.
struct Transcript {
  // Reasoning, answer text or one call.
  struct Part {
    enum class Kind : uint8_t { kReasoning, kAnswer, kCall };

    Kind kind = Kind::kAnswer;
    std::string text;    // a call's arguments
    std::string name;    // a call's tool; empty if the call started before this run
    bool ended = false;  // a call that has not is cut off, or goes on after this run
  };

  void add(const Event& event);
  // The text of all the parts of one kind.
  std::string text(Part::Kind kind) const;

  std::optional<event::Started> started;
  std::vector<event::Token> prompt_tokens;
  std::vector<event::Token> tokens;
  std::vector<Part> parts;
  std::optional<event::Finished> finished;
};

}  // namespace strait::server
