#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "text/calls/json_stream.h"
#include "text/calls/signatures.h"

namespace strait {

// Turns the bare text of one <parameter> into a member of a JSON object while it arrives. Text that
// is not of another type that the schema allows becomes a string, so none is lost.
class ArgumentWriter {
 public:
  // Appends the key. `type` outlives the writer.
  ArgumentWriter(std::string_view key, const ArgumentType& type, std::string& out);

  void push(std::string_view text, std::string& out);
  void finish(std::string& out);

 private:
  enum class Form : uint8_t { kUndecided, kContainer, kString };

  bool allows_string() const { return type_->allows(ArgumentType::kString); }
  bool push_undecided(char c);
  bool push_in_container(char c, std::string& out);
  std::string_view as_word() const;
  void become_string(std::string& out);

  const ArgumentType* type_;
  std::string key_;  // as JSON, with its colon
  Form form_ = Form::kUndecided;
  std::string text_;  // all of it, until it is known to be a string
  JsonStream container_;
  std::string held_json_;
  bool streaming_container_ = false;
};

}  // namespace strait
