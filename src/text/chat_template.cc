#include "text/chat_template.h"

#include <fstream>
#include <nlohmann/json.hpp>
#include <optional>
#include <utility>

#include "base/error.h"
#include "text/jinja/evaluator.h"
#include "text/json_file.h"

namespace strait {
namespace {

using jinja::Value;
using nlohmann::json;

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

std::string read_template_file(const std::filesystem::path& path) {
  // An editor's byte-order mark is no part of the prompt.
  constexpr std::string_view kMark = "\uFEFF";
  // Of a file that is too large, this is enough for the parser to refuse.
  std::string text(kMark.size() + jinja::kMaxSourceBytes + 1, '\0');
  text.resize(std::ifstream(path, std::ios::binary).read(text.data(), std::ssize(text)).gcount());
  if (text.empty()) {
    fail("{} is empty or cannot be read; replace it with a chat template", path.string());
  }
  return text.substr(text.starts_with(kMark) ? kMark.size() : 0);
}

ChatTemplate::NamedTokens named_tokens_in(const json& config) {
  ChatTemplate::NamedTokens tokens;
  for (const auto& [name, entry] : config.items()) {
    const json& text = entry.is_object() ? member(entry, "content") : entry;
    if (name.ends_with("_token") && text.is_string()) tokens[name] = text;
  }
  return tokens;
}

std::optional<std::string> read_source(const std::filesystem::path& folder, const json& config) {
  if (const auto path = folder / "chat_template.jinja"; std::filesystem::exists(path)) {
    return read_template_file(path);
  }
  if (auto source = template_in(config)) return source;
  return template_in(read_if_present(folder / "chat_template.json"));
}

}  // namespace

struct ChatTemplate::Program {
  std::string source;
  jinja::Node root;
};

ChatTemplate::ChatTemplate(std::string_view source, NamedTokens named_tokens)
    : program_(std::make_shared<Program>(std::string(source), jinja::parse(source))),
      named_tokens_(std::move(named_tokens)) {}

ChatTemplate ChatTemplate::load(const std::filesystem::path& folder) {
  const json config = read_if_present(folder / "tokenizer_config.json");
  const std::optional<std::string> source = read_source(folder, config);
  if (!source) {
    fail("{} has no chat template; use an instruction-tuned model, or add chat_template.jinja",
         folder.string());
  }
  return ChatTemplate(*source, named_tokens_in(config));
}

bool ChatTemplate::exists(const std::filesystem::path& folder) {
  return read_source(folder, read_if_present(folder / "tokenizer_config.json")).has_value();
}

ChatTemplate ChatTemplate::from_file_or_text(const std::string& given, NamedTokens named_tokens) {
  std::error_code not_a_path;
  if (!std::filesystem::exists(given, not_a_path)) {
    if (given.find("{{") == std::string::npos && given.find("{%") == std::string::npos) {
      fail("the chat template {:?} is neither a file nor Jinja; check the path", given);
    }
    return ChatTemplate(given, std::move(named_tokens));
  }
  if (!given.ends_with(".json")) {
    const std::string source = read_template_file(given);
    // Blanks that an editor has left after the last statement would end every prompt.
    const std::string bare = source.substr(0, source.find_last_not_of(" \t\r\n") + 1);
    const bool is_whole = source.size() <= jinja::kMaxSourceBytes;
    return ChatTemplate(is_whole && bare.ends_with("%}") ? bare : source, std::move(named_tokens));
  }
  const std::optional<std::string> source = template_in(read_tokenizer_file(given));
  if (!source) fail("{} has no chat_template; give the Jinja file instead", given);
  return ChatTemplate(*source, std::move(named_tokens));
}

ChatTemplate::NamedTokens ChatTemplate::read_named_tokens(const std::filesystem::path& folder) {
  return named_tokens_in(read_if_present(folder / "tokenizer_config.json"));
}

bool ChatTemplate::mentions(std::string_view text) const {
  return program_->source.find(text) != std::string::npos;
}

MarkedText ChatTemplate::render(const jinja::Dict& variables) const {
  jinja::Dict globals;
  globals.set("tools", Value::none());
  globals.set("documents", Value::none());
  for (const auto& [name, text] : named_tokens_) globals.set(name, Value::of_string(text));
  for (const auto& [name, value] : variables.entries()) globals.set(name, value);
  return jinja::render(program_->root, std::move(globals));
}

}  // namespace strait
