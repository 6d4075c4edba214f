#include "text/chat_template.h"

#include <fstream>
#include <nlohmann/json.hpp>
#include <sstream>
#include <utility>

#include "base/error.h"
#include "text/jinja/evaluator.h"
#include "text/jinja/strings.h"
#include "text/json_file.h"
#include "text/reasoning_splitter.h"
#include "text/unicode.h"

namespace strait {
namespace {

using jinja::Value;
using nlohmann::json;
using nlohmann::ordered_json;

// Leaves a template room to wrap what it is given.
constexpr int kMaxInputDepth = 100;

Value text_value(std::string_view text, Origin origin) {
  require_utf8(text, "the conversation's text");
  if (text.size() > jinja::kMaxTextBytes) {
    fail("a text in the conversation is larger than {} MiB; shorten it",
         jinja::kMaxTextBytes >> 20);
  }
  return Value::of_string(text, origin);
}

Value to_value(const ordered_json& input, Origin origin, int depth = 0) {
  if (depth > kMaxInputDepth)
    fail("the conversation nests deeper than {} levels; flatten it", kMaxInputDepth);
  if (input.is_string()) return text_value(input.get_ref<const std::string&>(), origin);
  if (input.is_boolean()) return Value::of_bool(input.get<bool>());
  if (input.is_number()) {
    const bool too_large = input.is_number_unsigned() && input.get<uint64_t>() > INT64_MAX;
    if (input.is_number_float() || too_large) return Value::of_float(input.get<double>());
    return Value::of_int(input.get<int64_t>());
  }
  if (input.is_array()) {
    jinja::List items;
    for (const ordered_json& item : input) items.push_back(to_value(item, origin, depth + 1));
    return Value::of_list(std::move(items));
  }
  if (!input.is_object()) return Value::none();
  jinja::Dict entries;
  for (const auto& [key, item] : input.get_ref<const ordered_json::object_t&>()) {
    entries.set(text_value(key, origin), to_value(item, origin, depth + 1));
  }
  return Value::of_dict(std::move(entries));
}

Value message_value(const ordered_json& message) {
  const auto found = message.find("role");
  if (found == message.end() || !found->is_string()) {
    fail("a message has no role; give each one a role such as \"user\"");
  }
  const auto& role = found->get_ref<const std::string&>();
  const bool trusted = role == "system" || role == "developer" || role == "assistant";
  jinja::Dict entries = to_value(message, trusted ? Origin::kMessage : Origin::kUser).dict();
  // Some templates spell a control token from the role, as in '<|' + role + '|>'.
  if (trusted || role == "user" || role == "tool")
    entries.set(Value::of_string("role"), Value::of_string(role));
  return Value::of_dict(std::move(entries));
}

bool ends_in_reasoning(const MarkedText& prompt) {
  const std::string_view text = jinja::strip(prompt.str(), jinja::Ends::kRight);
  return text.ends_with(kThinkOpen) &&
         prompt.origin(text.size() - kThinkOpen.size(), kThinkOpen.size()) != Origin::kUser;
}

json read_if_present(const std::filesystem::path& path) {
  return std::filesystem::exists(path) ? read_tokenizer_file(path) : json();
}

// A config holds one template, or a list of them with names.
std::optional<std::string> template_in(const json& config) {
  const json* source = &member(config, "chat_template");
  for (const json& entry : *source) {
    if (member(entry, "name") == "default") source = &member(entry, "template");
  }
  return source->is_string() ? std::optional(source->get<std::string>()) : std::nullopt;
}

std::optional<std::string> read_source(const std::filesystem::path& folder, const json& config) {
  if (const auto path = folder / "chat_template.jinja"; std::filesystem::exists(path)) {
    std::ostringstream text;
    if (!(text << std::ifstream(path, std::ios::binary).rdbuf())) {
      fail("{} is empty or cannot be read; download it again", path.string());
    }
    // An editor's byte-order mark is no part of the prompt.
    return text.str().substr(text.view().starts_with("\uFEFF") ? 3 : 0);
  }
  if (auto source = template_in(config)) return source;
  return template_in(read_if_present(folder / "chat_template.json"));
}

}  // namespace

struct ChatTemplate::Program {
  jinja::Node root;
};

ChatTemplate::ChatTemplate(std::string_view source, NamedTokens named_tokens)
    : program_(std::make_shared<Program>(jinja::parse(source))),
      named_tokens_(std::move(named_tokens)) {}

ChatTemplate ChatTemplate::load(const std::filesystem::path& folder) {
  const json config = read_if_present(folder / "tokenizer_config.json");
  NamedTokens tokens;
  for (const auto& [name, entry] : config.items()) {
    const json& text = entry.is_object() ? member(entry, "content") : entry;
    if (name.ends_with("_token") && text.is_string()) tokens[name] = text;
  }
  const std::optional<std::string> source = read_source(folder, config);
  if (!source) {
    fail("{} has no chat template; use an instruction-tuned model, or add chat_template.jinja",
         folder.string());
  }
  return ChatTemplate(*source, std::move(tokens));
}

bool ChatTemplate::exists(const std::filesystem::path& folder) {
  return read_source(folder, read_if_present(folder / "tokenizer_config.json")).has_value();
}

MarkedText ChatTemplate::render(const ordered_json& messages, const ordered_json& variables) const {
  if (!messages.is_array())
    fail("the messages are not a list; give a list of objects with role and content");
  if (!variables.is_null() && !variables.is_object())
    fail("the template's variables have no names; give them as an object");
  jinja::Dict globals;
  const auto define = [&](std::string_view name, Value value) {
    globals.set(Value::of_string(name), std::move(value));
  };
  define("tools", Value::none());
  define("documents", Value::none());
  define("add_generation_prompt", Value::of_bool(true));
  for (const auto& [name, text] : named_tokens_) define(name, Value::of_string(text));
  for (const auto& [name, value] : variables.items())
    define(name, to_value(value, Origin::kMessage));
  jinja::List turns;
  for (const ordered_json& message : messages) turns.push_back(message_value(message));
  define("messages", Value::of_list(std::move(turns)));
  return jinja::render(program_->root, std::move(globals));
}

ChatPrompt ChatTemplate::encode(const Tokenizer& tokenizer, const ordered_json& messages,
                                const ordered_json& variables) const {
  const MarkedText prompt = render(messages, variables);
  return {tokenizer.encode(prompt), ends_in_reasoning(prompt)};
}

ChatPrompt ChatTemplate::encode(const Tokenizer& tokenizer, std::span<const ChatMessage> messages,
                                std::optional<bool> enable_thinking) const {
  ordered_json turns = ordered_json::array();
  for (const ChatMessage& message : messages) {
    ordered_json& turn = turns.emplace_back();
    turn["role"] = message.role;
    turn["content"] = message.content;
    if (!message.reasoning_content.empty()) turn["reasoning_content"] = message.reasoning_content;
  }
  ordered_json variables;
  if (enable_thinking) variables["enable_thinking"] = *enable_thinking;
  return encode(tokenizer, turns, variables);
}

}  // namespace strait
