#pragma once

#include <cstdint>
#include <memory>
#include <string_view>
#include <vector>

#include "text/reply_piece.h"
#include "text/tools.h"

namespace strait {

// Parts a streamed reply into reasoning, answer and tool calls. However the text is cut up, the
// pieces join to the same reply, in time linear in its length.
class ReplyParser {
 public:
  // The defaults make all text an answer, as a bare prompt needs.
  struct Options {
    bool in_reasoning = false;  // these two are the ChatPrompt's
    bool may_open_reasoning = false;
    ToolFormat tool_format = ToolFormat::kNone;
    // A grammar shapes the answer, so it passes untouched unless it begins with a call.
    bool constrained = false;
  };

  enum class Ending : uint8_t {
    kEndOfTurn,  // the model chose to stop
    kCutOff,     // a limit, a stop string or a loop stopped it
  };

  // Keeps no reference to `tool_use`. Copies are cheap and independent.
  explicit ReplyParser(const Options& options, const ToolUse& tool_use = {});
  ReplyParser(const ReplyParser& other);
  ReplyParser(ReplyParser&& other) noexcept;
  ReplyParser& operator=(ReplyParser other) noexcept;
  ~ReplyParser();

  // The pieces that `text`, which is whole characters, completes.
  std::vector<ReplyPiece> push(std::string_view text);
  // What was held back. Nothing may be pushed afterwards.
  std::vector<ReplyPiece> finish(Ending ending);

  // From <think>, in the prompt or the reply, until </think> has been pushed.
  bool in_reasoning() const;
  int whole_calls() const;
  // Whether a call began and was cut off or went wrong.
  bool has_broken_call() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace strait
