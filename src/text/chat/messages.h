#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "text/chat/template_traits.h"
#include "text/conversation.h"
#include "text/jinja/value.h"
#include "text/marked_text.h"

namespace strait {

// A conversation's messages in the form that its template accepts. What the template cannot do
// itself is marked in them, and done to its output.
class TemplateMessages {
 public:
  // `traits` outlives it.
  TemplateMessages(const Conversation& conversation, const TemplateTraits& traits);

  jinja::Value list() const { return jinja::Value::of_list(messages_); }
  // The prompt, from what the template made of list().
  MarkedText complete(MarkedText rendered) const;

  // That of the leading system messages, merged.
  const std::string& system_text() const { return system_text_; }
  size_t replies_since_query() const { return replies_since_query_; }
  bool ends_with_tool_result() const { return ends_with_tool_result_; }

 private:
  void add_system(std::string_view text);
  void add_turn(const jinja::Dict& fields, std::string_view role, size_t index);
  void mark_final_message();
  MarkedText insert_late_systems(const MarkedText& rendered) const;

  const TemplateTraits& traits_;
  jinja::List messages_;
  std::string system_text_;
  std::vector<std::string> late_systems_;
  bool in_leading_system_ = true;
  bool continues_ = false;
  size_t replies_since_query_ = 0;
  bool ends_with_tool_result_ = false;
};

}  // namespace strait
