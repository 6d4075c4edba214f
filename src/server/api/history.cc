#include "server/api/history.h"

#include <algorithm>
#include <utility>

namespace strait::server {
namespace {

Json make_message(std::string_view role, std::string text) {
  Json message;
  message["role"] = role;
  message["content"] = std::move(text);
  return message;
}

void append(Json& member, std::string_view text) {
  if (member.is_null()) member = "";
  member.get_ref<std::string&>() += text;
}

}  // namespace

void History::add_message(std::string_view role, std::string text) {
  place_results();
  messages_.push_back(make_message(role, std::move(text)));
}

void History::add_reasoning(std::string_view text) {
  if (!text.empty()) append(assistant_turn()["reasoning_content"], text);
}

void History::add_answer(std::string_view text) { append(assistant_turn()["content"], text); }

void History::add_call(std::string_view id, std::string name, Json arguments) {
  Json call;
  call["id"] = id;
  call["type"] = "function";
  call["function"]["name"] = std::move(name);
  call["function"]["arguments"] = std::move(arguments);
  assistant_turn()["tool_calls"].push_back(std::move(call));
  call_places_[std::string(id)] = calls_++;
}

void History::add_result(std::string_view call_id, std::string text) {
  Json message = make_message("tool", std::move(text));
  message["tool_call_id"] = call_id;
  const auto place = call_places_.find(call_id);
  results_.push_back({place == call_places_.end() ? calls_ : place->second, std::move(message)});
}

Json History::take_messages() && {
  place_results();
  return std::move(messages_);
}

Json& History::assistant_turn() {
  place_results();
  if (messages_.empty() || messages_.back()["role"] != "assistant") add_message("assistant", "");
  return messages_.back();
}

void History::place_results() {
  std::ranges::stable_sort(results_, {}, &Result::call);
  for (Result& result : results_) messages_.push_back(std::move(result.message));
  results_.clear();
}

Json function_tool(std::string name, std::optional<std::string> description,
                   std::optional<Json> parameters, std::optional<bool> strict) {
  Json tool;
  tool["type"] = "function";
  Json& function = tool["function"];
  function["name"] = std::move(name);
  if (description) function["description"] = std::move(*description);
  if (parameters) function["parameters"] = std::move(*parameters);
  if (strict == true) function["strict"] = true;
  return tool;
}

}  // namespace strait::server
