#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "text/tools.h"

namespace strait::server {

// Makes a conversation's messages from blocks or items. The assistant's reasoning, text and calls
// merge into one turn for as long as nobody else speaks.
class History {
 public:
  void add_message(std::string_view role, std::string text);
  void add_reasoning(std::string_view text);
  void add_answer(std::string_view text);
  // The arguments are an object, or its JSON text.
  void add_call(std::string_view id, std::string name, Json arguments);
  // A prompt holds no ids, so results that follow each other take the order of their calls.
  void add_result(std::string_view call_id, std::string text);

  Json take_messages() &&;

 private:
  struct Result {
    size_t call = 0;  // its place among all calls
    Json message;
  };

  Json& assistant_turn();
  void place_results();

  Json messages_ = Json::array();
  std::map<std::string, size_t, std::less<>> call_places_;
  size_t calls_ = 0;
  std::vector<Result> results_;
};

// A tool as ToolUse holds it.
Json function_tool(std::string name, std::optional<std::string> description,
                   std::optional<Json> parameters, std::optional<bool> strict);

}  // namespace strait::server
