#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "text/calls/argument_writer.h"
#include "text/calls/json_stream.h"
#include "text/calls/lookahead.h"
#include "text/calls/signatures.h"
#include "text/reply_piece.h"

namespace strait {

// Adds text to the last piece if that is of the same kind.
void append_piece(std::vector<ReplyPiece>& pieces, ReplyPiece::Kind kind, std::string_view text);

// Finds the calls to declared tools in streamed text. All else comes out as kAnswer, less the
// spaces around a call.
class CallScanner {
 public:
  struct Options {
    std::shared_ptr<const ToolSignatures> tools;
    bool json_form = false;
    bool only_leading_calls = false;  // once there is other text, the rest passes untouched
  };

  explicit CallScanner(Options options) : options_(std::move(options)) {}

  std::vector<ReplyPiece> push(std::string_view text);
  std::vector<ReplyPiece> end_turn();
  std::vector<ReplyPiece> cut_off();

  // How many bytes had been pushed at the end of the last kAnswer.
  size_t answer_end() const { return answer_end_; }
  int whole_calls() const { return whole_calls_; }
  bool has_broken_call() const { return has_broken_call_; }

 private:
  enum class State : uint8_t { kText, kXmlValue, kJsonArguments, kJsonTail, kVerbatim };

  // What follows a function tag or a parameter.
  struct XmlNext {
    std::optional<std::string_view> key;  // none at the end of the call
    bool framed = false;                  // the value starts on a line of its own
  };

  struct Call {
    std::string text;  // as the model wrote it
    const ToolSignature* signature = nullptr;
    std::optional<ArgumentWriter> argument;
    bool framed = false;
    bool value_begun = false;
    JsonStream json;
    std::string early_arguments;  // those that come before the name
  };

  // Each reads some of the unread text, or returns false to wait for more.
  bool scan_text();
  bool scan_xml_opening(Lookahead ahead);
  bool scan_xml_value();
  bool scan_json_opening(Lookahead ahead);
  bool scan_json_arguments();
  bool scan_json_tail();
  void scan();

  static std::optional<XmlNext> take_xml_next(Lookahead& ahead);
  void follow(const XmlNext& next, std::string json);
  bool is_declared(std::optional<std::string_view> name) const;

  std::string_view unread() const { return std::string_view(buffer_).substr(at_); }
  std::string_view read(size_t bytes);
  void add_answer(std::string_view text);
  void open_call(size_t bytes);
  void start_call(std::string_view name);
  void add_arguments(std::string_view json);
  void end_call();
  void abandon_call();
  void release_spaces();

  Options options_;
  State state_ = State::kText;
  std::string buffer_;
  size_t at_ = 0;
  bool turn_ended_ = false;
  Call call_;
  std::string spaces_;  // dropped if a call follows them
  bool after_call_ = false;
  std::vector<ReplyPiece> pieces_;
  size_t bytes_read_ = 0;
  size_t answer_end_ = 0;
  int whole_calls_ = 0;
  bool has_broken_call_ = false;
};

}  // namespace strait
