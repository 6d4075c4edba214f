#include "text/grammar/call_grammar.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <vector>

#include "base/refusal.h"
#include "text/grammar/ebnf.h"
#include "text/grammar/schema_rules.h"

namespace strait::grammar {
namespace {

constexpr std::string_view kSharedRules = R"(
text ::= TagDispatch(excludes=("\n</parameter>"), loop_after_dispatch=false)
any_parameter ::= "<parameter=" [^<>\x00-\x20]+ ">\n" text "\n</parameter>\n"
)";

// The model knows a tag as its own token, if it has one. Replies leave special tokens out.
std::string tag(std::string_view text, const Tokenizer& tokenizer) {
  const std::optional<int32_t> token = tokenizer.find(text);
  return token && !tokenizer.is_special(*token) ? fmt::format("Token({})", *token) : literal(text);
}

std::string any_of(const std::vector<std::string>& expressions) {
  return fmt::format("({})", fmt::join(expressions, " | "));
}

std::string bare_string(const SchemaRules::StringLimits& limits) {
  if (!limits.expression.empty()) return limits.expression;
  if (limits.max_length < 0) return fmt::format("[^\\n]{{{}}} text", limits.min_length);
  return fmt::format("[^\\n]{{{},{}}}", limits.min_length, limits.max_length);
}

// A parameter's value and closing tag. A string is bare, and anything else is JSON.
std::string xml_value(const Json& plain, SchemaRules& rules) {
  const std::string close = " " + literal("\n</parameter>\n");
  std::vector<std::string> values;
  Json as_json = Json::array();
  for (const Json& option : rules.alternatives(plain)) {
    const std::string type = option.value("type", "");
    if (option.contains("enum")) {
      for (const Json& value : option["enum"]) {
        values.push_back(literal(value.is_string() ? value.get<std::string>() : value.dump()));
      }
    } else if (const SchemaRules::StringLimits* limits = rules.limits(option)) {
      values.push_back(bare_string(*limits));
    } else if (type == "string" || type.empty()) {
      return "text" + close;
    } else if (type == "boolean") {
      // Some templates write these as Python does.
      values.emplace_back(R"(("true" | "false" | "True" | "False"))");
    } else if (type == "null") {
      values.emplace_back(R"(("null" | "None"))");
    } else {
      as_json.push_back(option);
    }
  }
  if (!as_json.empty()) values.push_back(rules.add_rule({{"anyOf", as_json}}));
  for (std::string& value : values) value += close;
  return any_of(values);
}

// Each parameter is a rule of its own, added to `ebnf`, so that tools share the work on it.
std::string xml_parameters(const Json& object, SchemaRules& rules, std::string& ebnf) {
  std::vector<std::string> needed, optional;
  const Json& required = object["required"];
  for (const auto& [name, plain] : object["properties"].items()) {
    const std::string rule = fmt::format("parameter_{}", ebnf.size());
    ebnf += fmt::format("{} ::= {} {}\n", rule, literal(fmt::format("<parameter={}>\n", name)),
                        xml_value(plain, rules));
    const bool is_needed = std::find(required.begin(), required.end(), name) != required.end();
    (is_needed ? needed : optional).push_back(rule);
  }
  // In a fixed order, an optional parameter that the model meant to write later would be lost.
  std::string gap = "\"\"";
  if (!optional.empty()) {
    gap = fmt::format("optional_{}", ebnf.size());
    ebnf += fmt::format("{} ::= {}*\n", gap, any_of(optional));
  }
  std::string parameters = gap;
  for (const std::string& rule : needed) parameters += fmt::format(" {} {}", rule, gap);
  // An unlisted name could repeat a listed one, with any value.
  const bool open = object["properties"].empty() && object["additionalProperties"] != false;
  return open ? "any_parameter*" : parameters;
}

bool is_strict(const Json& function) { return function.value("strict", Json()) == true; }

// The plain schemas of the objects that a function takes as its arguments.
std::vector<Json> argument_objects(const Json& function, SchemaRules& rules) {
  Json parameters = function.value("parameters", Json());
  if (parameters.is_null()) parameters = Json::object();
  if (!parameters.is_object()) fail("it must be a JSON schema");
  if (!parameters.contains("type") && !parameters.contains("$ref")) parameters["type"] = "object";
  // A function that lists no parameter takes none.
  const std::array keys = {"$ref", "allOf", "anyOf", "oneOf", "additionalProperties"};
  if (parameters.value("required", Json()).empty() &&
      std::ranges::none_of(keys, [&](const char* key) { return parameters.contains(key); })) {
    parameters["additionalProperties"] = false;
  }
  // Agents pass on any schema that their tools have, and only `strict` asks for all of it to hold.
  const bool strict = is_strict(function);
  std::vector<Json> objects = rules.alternatives(rules.simplify(
      parameters, strict ? SchemaRules::Unsupported::kRefuse : SchemaRules::Unsupported::kSkip));
  std::erase_if(objects, [](const Json& plain) { return plain.value("type", "") != "object"; });
  if (objects.empty()) fail("it must describe an object");
  return objects;
}

// What stands between the tags of a call to the function.
std::string call_body(const Json& function, ToolFormat format, SchemaRules& rules,
                      std::string& ebnf) {
  const std::string name = function.at("name");
  const std::vector<Json> objects = argument_objects(function, rules);
  if (format == ToolFormat::kJson) {
    return fmt::format("{} {} \"}}\"",
                       literal(fmt::format(R"({{"name": {}, "arguments": )", Json(name).dump())),
                       rules.add_rule({{"anyOf", objects}}));
  }
  std::vector<std::string> lists;
  lists.reserve(objects.size());
  for (const Json& object : objects) lists.push_back(xml_parameters(object, rules, ebnf));
  return fmt::format("{} {} \"</function>\"", literal(fmt::format("<function={}>\n", name)),
                     any_of(lists));
}

Json with_any_arguments(const Json& function) {
  return {{"name", function.at("name")}, {"parameters", {{"additionalProperties", true}}}};
}

// All rules but the root. `opened_call` is a call without its opening tag.
std::string call_rules(const ToolUse& tool_use, ToolFormat format, const Tokenizer& tokenizer,
                       bool only_strict) {
  const bool named = tool_use.choice == ToolUse::Choice::kNamed;
  SchemaRules rules(Spacing::kTemplate);
  std::string ebnf(kSharedRules);
  std::vector<std::string> functions;
  for (size_t i = 0; i < tool_use.tools.size(); ++i) {
    const Json& function = tool_use.tools[i].at("function");
    if (named && function.at("name") != tool_use.name) continue;
    try {
      const std::string body =
          call_body(only_strict && !is_strict(function) ? with_any_arguments(function) : function,
                    format, rules, ebnf);
      functions.push_back(fmt::format("function_{}", i));
      ebnf += fmt::format("{} ::= {}\n", functions.back(), body);
    } catch (const Error& error) {
      throw Refusal(
          Refusal::Kind::kInvalid,
          fmt::format("the parameters of tool {}: {}", function.at("name").dump(), error.what()),
          fmt::format("tools[{}]", i));
    }
  }
  if (functions.empty()) {
    throw Refusal(Refusal::Kind::kInvalid,
                  named ? fmt::format("tool_choice names {}, which is not among the tools",
                                      Json(tool_use.name).dump())
                        : "tool_choice demands a call, but there are no tools; add one",
                  "tool_choice");
  }
  ebnf += fmt::format("opened_call ::= \"\\n\" {} \"\\n\" {}\n", any_of(functions),
                      tag(kCallClose, tokenizer));
  return ebnf + rules.ebnf();
}

}  // namespace

std::string call_grammar(const ToolUse& tool_use, ToolFormat format, const Tokenizer& tokenizer) {
  const bool several = tool_use.parallel && tool_use.choice != ToolUse::Choice::kNamed;
  return fmt::format("root ::= call{}\ncall ::= {} opened_call\n{}",
                     several ? R"( ("\n" call)*)" : "", tag(kCallOpen, tokenizer),
                     call_rules(tool_use, format, tokenizer, /*only_strict=*/false));
}

std::string chosen_call_grammar(const ToolUse& tool_use, ToolFormat format,
                                const Tokenizer& tokenizer) {
  return "root ::= opened_call\n" + call_rules(tool_use, format, tokenizer, /*only_strict=*/true);
}

}  // namespace strait::grammar
