#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "server/api/field.h"

// A template knows one flat list of functions. The Responses API also has custom tools, whose input
// is raw text, and namespaces. The model sees each as a function: a custom tool has one string
// parameter, and a tool in a namespace is named NAMESPACE__NAME.
namespace strait::server {

inline constexpr std::string_view kCustomParameter = "input";

// A tool as the client knows it.
struct ClientTool {
  std::string space;  // empty outside any namespace
  std::string name;
  bool custom = false;
};

class ResponsesTools {
 public:
  // Takes the definitions out of the request. Hosted tools are skipped, with a notice.
  void add(const Field& tools, const ApiContext& context);
  // Moves the definitions into the result. The names stay.
  ToolUse take_tool_use(const Field& choice);

  // These also answer for a tool that is not on offer, as one in the history may be.
  std::string function_name(const Field& reference) const;
  ClientTool client_tool(const std::string& function_name) const;

 private:
  void add_tool(const Field& tool, const std::string& space, std::string_view preface);
  std::string chosen_function(const Field& reference) const;

  Json functions_ = Json::array();
  std::map<std::string, ClientTool> by_function_;
  std::map<std::pair<std::string, std::string>, std::string> by_client_name_;
};

// Finds a custom tool's input in the arguments of its function, while they grow.
class CustomInput {
 public:
  // Each takes all the arguments so far and returns the text that is new.
  std::string read(std::string_view arguments);
  // Also copes with a model that has named the parameter otherwise.
  std::string read_last(std::string_view arguments);

 private:
  void find_start(std::string_view arguments);

  enum class State : uint8_t { kBefore, kInside, kAfter, kElsewhere };
  State state_ = State::kBefore;
  size_t position_ = 0;
  size_t matched_ = 0;  // bytes of the opening
};

}  // namespace strait::server
