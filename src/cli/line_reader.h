#pragma once

#include <histedit.h>

#include <memory>
#include <optional>
#include <string>

namespace strait {

// The user's messages: from a terminal with editing and history, or else a line each.
class LineReader {
 public:
  LineReader();

  bool interactive() const { return editor_ != nullptr; }

  // Without its line end. Ctrl-C gives an empty line, and the end of the input gives nothing.
  std::optional<std::string> read();

 private:
  std::optional<std::string> read_edited();

  std::unique_ptr<History, decltype(&history_end)> history_{nullptr, history_end};
  std::unique_ptr<EditLine, decltype(&el_end)> editor_{nullptr, el_end};
};

}  // namespace strait
