#include "server/api/responses_tools.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "base/quote.h"
#include "server/api/history.h"

namespace strait::server {
namespace {

using Choice = ToolUse::Choice;

// A namespace's name is repeated for each of its tools.
constexpr size_t kMaxNameBytes = 256;

std::string read_name(const Field& field) {
  const std::string_view name = *field.required().view();
  if (name.empty() || name.size() > kMaxNameBytes) {
    field.expect(fmt::format("a name of 1 to {} bytes", kMaxNameBytes));
  }
  return std::string(name);
}

std::string joined_name(const std::string& space, const std::string& name) {
  return space.empty() || space.ends_with("__") ? space + name : space + "__" + name;
}

Json custom_parameters(const Field& format) {
  std::string description = "The tool's input, as raw text.";
  if (format && format["type"].required().one_of({"text", "grammar"}) == "grammar") {
    description += fmt::format(" It must follow this {} grammar:\n{}",
                               *format["syntax"].required().one_of({"lark", "regex"}),
                               *format["definition"].required().view());
  }
  Json schema;
  schema["type"] = "object";
  Json& input = schema["properties"][kCustomParameter];
  input["type"] = "string";
  input["description"] = std::move(description);
  schema["required"].push_back(kCustomParameter);
  return schema;
}

// The bytes of the escape that starts the text, with both halves of a surrogate pair. It may be
// more than the text has.
size_t escape_length(std::string_view text) {
  if (!text.starts_with("\\u")) return 2;
  const bool high = text.size() > 3 && (text[2] == 'd' || text[2] == 'D') &&
                    std::string_view("89abAB").find(text[3]) != std::string_view::npos;
  return high ? 12 : 6;
}

}  // namespace

void ResponsesTools::add(const Field& tools, const ApiContext& context) {
  for (const Field& tool : tools.items()) {
    const std::string_view type = *tool["type"].required().view();
    if (type == "function" || type == "custom") {
      add_tool(tool, "", "");
    } else if (type == "namespace") {
      const std::string space = read_name(tool["name"]);
      // Its first tool carries a namespace's description.
      std::string_view preface = tool["description"].view().value_or("");
      for (const Field& member : tool["tools"].required().items()) {
        add_tool(member, space, std::exchange(preface, ""));
      }
    } else {
      context.notice(
          fmt::format("skipping a tool of type {}, which is not hosted here", quote(type)));
    }
  }
}

void ResponsesTools::add_tool(const Field& tool, const std::string& space,
                              std::string_view preface) {
  const bool custom = tool["type"].required().one_of({"function", "custom"}) == "custom";
  const std::string name = read_name(tool["name"]);
  std::string function = joined_name(space, name);
  while (by_function_.contains(function)) function += fmt::format("_{}", functions_.size() + 1);
  if (!by_client_name_.try_emplace({space, name}, function).second) {
    tool["name"].refuse(fmt::format("repeats {}; give each tool its own name", quote(name)));
  }
  by_function_[function] = {space, name, custom};

  std::optional<std::string> description = tool["description"].take_string();
  if (!preface.empty()) description = fmt::format("{}\n\n{}", preface, description.value_or(""));
  std::optional<Json> parameters = tool["parameters"].take_object();
  if (custom) parameters.emplace(custom_parameters(tool["format"]));
  functions_.push_back(function_tool(std::move(function), std::move(description),
                                     std::move(parameters), tool["strict"].flag()));
}

ToolUse ResponsesTools::take_tool_use(const Field& choice) {
  ToolUse use;
  use.tools = std::move(functions_);
  std::optional<std::string_view> mode;
  if (!choice.is_object()) {
    mode = choice.one_of({"auto", "none", "required"});
  } else if (choice["type"].required().one_of({"function", "custom", "allowed_tools"}) !=
             "allowed_tools") {
    use.choice = Choice::kNamed;
    use.name = chosen_function(choice);
  } else {
    mode = choice["mode"].one_of({"auto", "required"});
    std::set<std::string> allowed;
    for (const Field& tool : choice["tools"].required().items()) {
      const std::string_view type = *tool["type"].required().view();
      if (type == "function" || type == "custom") allowed.insert(chosen_function(tool));
    }
    std::erase_if(use.tools.get_ref<Json::array_t&>(), [&](const Json& tool) {
      return !allowed.contains(tool["function"]["name"].get_ref<const std::string&>());
    });
  }
  if (mode == "none") use.choice = Choice::kNone;
  if (mode == "required") use.choice = Choice::kRequired;
  return use;
}

std::string ResponsesTools::chosen_function(const Field& reference) const {
  std::string function = function_name(reference);
  if (!by_function_.contains(function)) {
    reference["name"].expect("the name of one of the tools, with its namespace if it has one");
  }
  return function;
}

std::string ResponsesTools::function_name(const Field& reference) const {
  const std::string space(reference["namespace"].view().value_or(""));
  const std::string name(*reference["name"].required().view());
  const auto found = by_client_name_.find({space, name});
  return found == by_client_name_.end() ? joined_name(space, name) : found->second;
}

ClientTool ResponsesTools::client_tool(const std::string& function_name) const {
  const auto found = by_function_.find(function_name);
  return found == by_function_.end() ? ClientTool{.name = function_name} : found->second;
}

void CustomInput::find_start(std::string_view arguments) {
  static const std::string opening = fmt::format(R"({{"{}":")", kCustomParameter);
  while (state_ == State::kBefore && position_ < arguments.size()) {
    const char byte = arguments[position_++];
    if (byte == opening[matched_]) {
      if (++matched_ == opening.size()) state_ = State::kInside;
    } else if (std::string_view(" \t\r\n").find(byte) == std::string_view::npos) {
      state_ = State::kElsewhere;
    }
  }
}

std::string CustomInput::read(std::string_view arguments) {
  find_start(arguments);
  const size_t start = position_;
  size_t end = start;
  while (state_ == State::kInside && end < arguments.size()) {
    const size_t length = arguments[end] == '\\' ? escape_length(arguments.substr(end)) : 1;
    if (end + length > arguments.size()) break;
    if (arguments[end] == '"') {
      state_ = State::kAfter;
    } else {
      end += length;
    }
  }
  position_ = end;
  const std::string_view escaped = arguments.substr(start, end - start);
  if (escaped.find('\\') == std::string_view::npos) return std::string(escaped);
  const Json text = Json::parse(fmt::format("\"{}\"", escaped), nullptr, false);
  return text.is_string() ? text.get<std::string>() : std::string(escaped);
}

std::string CustomInput::read_last(std::string_view arguments) {
  std::string text = read(arguments);
  if (state_ != State::kElsewhere) return text;
  const Json members = Json::parse(arguments, nullptr, false);
  if (!members.is_object()) return std::string(arguments);
  if (members.empty()) return "";
  const auto input = members.size() == 1 ? members.begin() : members.find(kCustomParameter);
  if (input == members.end()) return std::string(arguments);
  return input->is_string() ? input->get<std::string>() : input->dump();
}

}  // namespace strait::server
