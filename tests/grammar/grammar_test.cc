#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <future>
#include <random>
#include <set>

#include "base/refusal.h"
#include "text/grammar/factory.h"
#include "text/reply_parser.h"
#include "text/unicode.h"

namespace strait {
namespace {

using testing::AllOf;
using testing::AnyOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::MatchesRegex;
using testing::Not;
using testing::StartsWith;
using testing::ThrowsMessage;
using Choice = ToolUse::Choice;
using Kind = AnswerFormat::Kind;
using Reasoning = ReplyRules::Reasoning;
using Tokens = std::vector<int32_t>;

// Each byte is the token with its own number. Longer tokens cross the borders of the markup.
constexpr std::array kLongTokens = {"\n</", "parameter", ">\n",  "\",",  "\"}", "\": \"",
                                    "{\"",  ">x",        "\n\n", "    ", "ab",  "\n</parameter>\n"};
constexpr int32_t kEnd = 256 + kLongTokens.size();
constexpr int32_t kOtherSpecial = kEnd + 1;
constexpr int32_t kThink = kEnd + 2;
constexpr int32_t kThinkEnd = kEnd + 3;
constexpr int32_t kCall = kEnd + 4;
constexpr int32_t kCallEnd = kEnd + 5;
constexpr int kHeadRows = 352;  // the last ones are padding

struct Vocabulary {
  explicit Vocabulary(bool has_tags) : tokenizer(spec(has_tags)) {}

  static TokenizerSpec spec(bool has_tags) {
    TokenizerSpec spec{.added_tokens = {{"<|end|>", kEnd, true}, {"<|pad|>", kOtherSpecial, true}}};
    for (int byte = 0, stand_in = 256; byte < 256; ++byte) {
      const bool hidden = byte <= 0x20 || (byte >= 0x7F && byte <= 0xA0) || byte == 0xAD;
      spec.tokens.push_back(to_utf8(hidden ? stand_in++ : byte));
    }
    for (const std::string_view text : kLongTokens) {
      std::string letters;
      for (const char byte : text) letters += spec.tokens[byte];
      spec.tokens.push_back(letters);
    }
    if (has_tags) {
      spec.added_tokens.insert(spec.added_tokens.end(), {{"<think>", kThink},
                                                         {"</think>", kThinkEnd},
                                                         {"<tool_call>", kCall},
                                                         {"</tool_call>", kCallEnd}});
    }
    return spec;
  }

  Tokenizer tokenizer;
  std::unique_ptr<FilterFactory> factory = make_filter_factory(tokenizer);
};

const Vocabulary& vocabulary(bool has_tags) {
  static const Vocabulary with(true);
  static const Vocabulary without(false);
  return has_tags ? with : without;
}

Tokens allowed_by(TokenFilter& filter) {
  std::vector<uint32_t> mask(mask_words(kHeadRows), ~0U);
  const bool said_free = filter.free_tokens() > 0;
  filter.restrict(mask);
  Tokens tokens;
  for (int32_t token = 0; token < kHeadRows; ++token) {
    if ((mask[token / 32] >> token % 32 & 1) != 0) tokens.push_back(token);
  }
  EXPECT_TRUE(!said_free || tokens.size() == kHeadRows);
  return tokens;
}

bool has(const Tokens& tokens, int32_t token) { return std::ranges::count(tokens, token) > 0; }

struct Rules {
  Constraints constraints;
  ToolUse tool_use;
  ToolFormat tool_format = ToolFormat::kXml;
  Reasoning reasoning = Reasoning::kNone;
  bool has_tags = true;
  Tokens end_tokens{kEnd};

  const Tokenizer& tokenizer() const { return vocabulary(has_tags).tokenizer; }

  FilterMaker compile() const {
    return vocabulary(has_tags).factory->compile(
        {constraints, tool_use, tool_format, reasoning, end_tokens});
  }

  // The filter after `text`, or null if it bars the way.
  std::unique_ptr<TokenFilter> after(const std::string& text) const {
    std::unique_ptr<TokenFilter> filter = compile()();
    for (const int32_t token : tokenizer().encode(text)) {
      if (!has(allowed_by(*filter), token)) return nullptr;
      filter->accept(token);
    }
    return filter;
  }

  Tokens next(const std::string& text) const {
    const std::unique_ptr<TokenFilter> filter = after(text);
    return filter ? allowed_by(*filter) : Tokens{};
  }

  bool accepts(const std::string& text) const { return has(next(text), kEnd); }

  // A whole reply of random allowed tokens. Those that close something are likelier, so it ends.
  Tokens walk(int seed) const {
    static const std::set<std::string_view> kClosing = {
        "<|end|>", "\"", "}", "]", "</think>", "\n</parameter>\n", "\"}"};
    std::mt19937 random(seed);
    const std::unique_ptr<TokenFilter> filter = compile()();
    Tokens reply;
    while (reply.size() < 5000) {
      const Tokens allowed = allowed_by(*filter);
      Tokens closing = allowed;
      std::erase_if(closing,
                    [&](int32_t id) { return !kClosing.contains(tokenizer().token_bytes(id)); });
      const Tokens& pool = !closing.empty() && random() % 4 == 0 ? closing : allowed;
      const int32_t token = pool[random() % pool.size()];
      if (token == kEnd) return reply;
      filter->accept(token);
      reply.push_back(token);
    }
    ADD_FAILURE() << "no end after " << tokenizer().decode(reply);
    return reply;
  }

  std::string walk_text(int seed) const {
    const Tokens reply = walk(seed);
    for (const int32_t token : reply) {
      EXPECT_TRUE(token < tokenizer().size() && !tokenizer().is_special(token)) << token;
    }
    return tokenizer().decode(reply);
  }

  // The name and the arguments of each call that the parser finds in a reply of only calls.
  std::vector<std::pair<std::string, Json>> calls(const std::string& reply) const {
    ReplyParser parser({.tool_format = tool_format, .constrained = true}, tool_use);
    std::vector<ReplyPiece> pieces = parser.push(reply);
    std::ranges::move(parser.finish(ReplyParser::Ending::kEndOfTurn), std::back_inserter(pieces));
    std::vector<std::pair<std::string, Json>> found;
    std::string name;
    std::string arguments;
    for (const ReplyPiece& piece : pieces) {
      EXPECT_NE(piece.kind, ReplyPiece::Kind::kAnswer) << reply;
      if (piece.kind == ReplyPiece::Kind::kCallStart) name = piece.text;
      if (piece.kind == ReplyPiece::Kind::kCallArguments) arguments += piece.text;
      if (piece.kind == ReplyPiece::Kind::kCallEnd) {
        found.emplace_back(name, Json::parse(std::exchange(arguments, {})));
      }
    }
    return found;
  }
};

Rules format(Kind kind, const std::string& source = {}) {
  return {.constraints = {.format = {.kind = kind, .source = source, .field = "format"}}};
}

Rules schema(const std::string& source) { return format(Kind::kJsonSchema, source); }

Rules tools(Choice choice, ToolFormat tool_format = ToolFormat::kXml) {
  return {.tool_use = {.tools = Json::parse(R"([
      {"type": "function", "function": {"name": "write", "parameters": {
        "type": "object",
        "properties": {
          "path": {"type": "string"},
          "mode": {"enum": ["new", "add"]},
          "line": {"anyOf": [{"type": "integer", "minimum": 1, "maximum": 99}, {"type": "null"}]},
          "force": {"type": "boolean"},
          "owner": {"$ref": "#/$defs/User"},
          "day": {"type": "string", "format": "date"},
          "tags": {"type": "array", "items": {"type": "string"}, "uniqueItems": true}},
        "required": ["path", "mode"],
        "$defs": {"User": {"properties": {"id": {"const": 7}}, "required": ["id"]}}}}},
      {"type": "function", "function": {"name": "wait"}}])"),
                       .choice = choice},
          .tool_format = tool_format};
}

constexpr const char* kWait = "<tool_call>\n<function=wait>\n</function>\n</tool_call>";

void expect_refusal(const Rules& rules, const std::string& cause) {
  EXPECT_THAT(
      [&] { rules.compile(); },
      ThrowsMessage<Refusal>(AllOf(HasSubstr(cause), Not(HasSubstr(".cc")), Not(HasSubstr("\n")))));
}

std::string repeated(const std::string& text, int count) {
  std::string all;
  for (int i = 0; i < count; ++i) all += text;
  return all;
}

TEST(Factory, MakesNoFilterWhereNothingRestricts) {
  EXPECT_FALSE(Rules{}.compile());
  EXPECT_FALSE(tools(Choice::kAuto).compile());
  EXPECT_FALSE((Rules{.constraints = {.thinking_budget = 5}}).compile());
}

TEST(Factory, CompilesOnManyThreadsAtOnce) {
  std::vector<std::future<bool>> results;
  results.reserve(8);
  for (int i = 0; i < 8; ++i) {
    results.push_back(std::async(std::launch::async, [i] {
      const std::string value = std::to_string(i % 3);
      return schema(R"({"const": )" + value + "}").accepts(value);
    }));
  }
  for (std::future<bool>& result : results) EXPECT_TRUE(result.get());
}

TEST(Schema, RandomRepliesAreValid) {
  const Rules rules = schema(R"({
      "type": "object",
      "properties": {
        "name": {"type": "string", "minLength": 2, "maxLength": 5},
        "note": {"type": "string", "minLength": 1},
        "code": {"type": "string", "pattern": "^[^é]{2}\\d$"},
        "age": {"type": "integer", "minimum": -3, "exclusiveMaximum": 120},
        "scores": {"type": "array", "items": {"type": "number", "minimum": 0, "maximum": 1},
                   "minItems": 1, "maxItems": 3},
        "next": {"anyOf": [{"$ref": "#/$defs/Node"}, {"type": "null"}]}},
      "required": ["name", "note", "code", "age", "scores"],
      "$defs": {"Node": {"properties": {"next": {"$ref": "#/$defs/Node"}}}}})");
  for (int seed = 0; seed < 40; ++seed) {
    const std::string text = rules.walk_text(seed);
    SCOPED_TRACE(text);
    const Json value = Json::parse(text);
    EXPECT_GE(value.at("name").get<std::string>().size(), 2);
    EXPECT_FALSE(value.at("note").get<std::string>().empty());
    EXPECT_TRUE(std::isdigit(value.at("code").get<std::string>().back()));
    EXPECT_TRUE(value.at("age").is_number_integer() && value["age"] >= -3 && value["age"] < 120);
    EXPECT_THAT(value.at("scores").size(), AnyOf(1, 2, 3));
    for (const Json& score : value["scores"]) EXPECT_TRUE(score >= 0 && score <= 1);
  }
}

TEST(Schema, EnforcesKeywordsHoweverTheyAreCombined) {
  struct Case {
    const char* schema;
    const char* valid;
    const char* invalid;
  };
  for (const Case& c : std::initializer_list<Case>{
           {R"({"allOf": [{"properties": {"a": {"type": "integer"}}, "required": ["a"]},
                          {"properties": {"b": {"type": "null"}}, "required": ["b"]}]})",
            R"({"a": 1, "b": null})", R"({"a": 1})"},
           {R"({"$ref": "#/$defs/n", "maximum": 5, "$defs": {"n": {"type": "integer"}}})", "5",
            "6"},
           {R"({"properties": {"a": {"type": "null"}, "b": {"type": "null"}},
                "oneOf": [{"required": ["a"]}, {"required": ["b"]}]})",
            R"({"b": null})", "{}"},
           {R"({"type": "object", "required": ["a"]})", R"({"a": [1]})", "{}"},
           {R"({"allOf": [{"type": "number"}, {"type": "integer"}]})", "1", "1.5"},
           {R"({"type": "string", "enum": ["a", 1]})", R"("a")", "1"},
           {R"({"type": ["string", "null"], "maxLength": 2})", "null", R"("abc")"},
           {R"({"maxLength": 2})", R"("é中")", "\"\t\""},
           {R"({"minLength": 1})", R"("a\n\"")", R"("")"},
           {R"({"pattern": "^https://"})", R"("https://a.b")", R"("http://a.b")"},
           {R"({"pattern": "^a$|^b$"})", R"("b")", R"("ab")"},
           {R"({"format": "date"})", R"("2031-12-01")", R"("2031-13-01")"},
           {R"({"type": "integer", "multipleOf": 3})", "12", "13"},
           {R"({"items": [{"type": "null"}, {"const": 1}], "minItems": 2, "maxItems": 2})",
            "[null, 1]", "[null]"},
           {R"({"patternProperties": {"^x\\d$": {"type": "null"}}})", R"({"x1": null})",
            R"({"y": null})"},
           {R"({"additionalProperties": {"type": "integer"}, "propertyNames": {"enum": ["k"]}})",
            R"({"k": 1})", R"({"j": 1})"},
           {R"({"type": "array", "description": "any"})", R"([{"a": "b"}])", "{}"},
           {R"({"$ref": "#/$defs/a%20b~1c", "$defs": {"a b/c": {"type": "null"}}})", "null",
            "1"}}) {
    const Rules rules = schema(c.schema);
    EXPECT_TRUE(rules.accepts(c.valid)) << c.schema;
    EXPECT_FALSE(rules.accepts(c.invalid)) << c.schema;
  }
}

TEST(Schema, RefusalsNameThePlace) {
  testing::internal::CaptureStderr();
  for (const auto& [source, cause] : std::initializer_list<std::pair<const char*, const char*>>{
           {R"({"properties": {"a/b": {"pattern": "(x"}}})",
            "format: at #/properties/a~1b/pattern: "},
           {R"({"items": {"pattern": "(?=a)b"}})", "#/items/pattern: lookahead"},
           {R"({"pattern": "a^b"})", "#/pattern: cannot be enforced"},
           {R"({"anyOf": [{"uniqueItems": true}]})", "#/anyOf/0/uniqueItems: uniqueItems is not"},
           {R"({"not": {}})", "#/not"},
           {R"({"type": "number", "multipleOf": 0.5})", "#/multipleOf"},
           {R"({"minimum": 2, "maximum": 1})", "#/maximum"},
           {R"({"exclusiveMinimum": 1e-30, "maximum": 1e-29})", "6 decimal places"},
           {R"({"$ref": "other.json"})", "#/$ref: it names no part"},
           {R"({"$ref": "#"})", "only back to itself"},
           {R"({"allOf": [{"$ref": "#"}, {"type": "null"}]})", "nest more than 64"},
           {R"({"type": "text"})", "#/type"},
           {R"({"properties": []})", "#/properties: it must be a JSON object"},
           {R"({"maxItems": -1})", "#/maxItems"},
           {R"({"enum": [1], "const": 2})", "no value"},
           {R"({"enum": []})", "no value"},
           {"false", "no value"},
           {"{", "not valid JSON"}}) {
    expect_refusal(schema(source), cause);
  }
  EXPECT_EQ(testing::internal::GetCapturedStderr(), "");
}

TEST(JsonObject, AllowsAnyObjectWithBoundedBlanks) {
  const Rules rules = format(Kind::kJsonObject);
  EXPECT_TRUE(rules.accepts("{\n  \"a\": [1, {\"b\": null}]\n}"));
  EXPECT_FALSE(rules.accepts("[]"));
  EXPECT_FALSE(rules.after("{" + std::string(17, ' ')));
  EXPECT_THAT(rules.next("{}"), ElementsAre(kEnd));
}

TEST(OtherFormats, RandomRepliesMatch) {
  Rules choice = format(Kind::kChoice);
  choice.constraints.format.choices = {"a", "ab", "say \"é\"\\\n"};
  for (int seed = 0; seed < 20; ++seed) {
    EXPECT_THAT(format(Kind::kRegex, R"(^(?:ab|c)+-\d{2,3}\.$)").walk_text(seed),
                MatchesRegex(R"((ab|c)+-[0-9]{2,3}\.)"));
    EXPECT_THAT(choice.walk_text(seed), testing::AnyOfArray(choice.constraints.format.choices));
    EXPECT_THAT(
        format(Kind::kGrammar, "root ::= n (\"+\" n)* # a sum\nn ::= [0-9]").walk_text(seed),
        MatchesRegex(R"([0-9](\+[0-9])*)"));
  }
  EXPECT_TRUE(format(Kind::kRegex, "(?i)^yes$").accepts("Yes"));
  EXPECT_FALSE(format(Kind::kRegex, ".").accepts("\n"));
}

TEST(OtherFormats, LongRepetitionsKeepTheirCounts) {
  const Rules rules = format(Kind::kRegex, "x(?:y|z){100,300}|\\x77{130,}");
  for (const int count : {99, 100, 127, 128, 129, 130, 256, 300, 301}) {
    EXPECT_EQ(rules.accepts("x" + std::string(count, 'y')), count >= 100 && count <= 300);
    EXPECT_EQ(rules.accepts(std::string(count, 'w')), count >= 130);
  }
}

TEST(OtherFormats, ACountedClassKeepsItsCountsAndMembers) {
  const Rules answer = format(Kind::kRegex, "x+[a-c ]{10,300}");
  const Rules string = schema(R"({"type": "string", "pattern": "^x+[a-c ]{10,300}$"})");
  for (const int count : {9, 10, 11, 299, 300, 301}) {
    const std::string text = "xx" + repeated("ab ", 101).substr(0, count);
    EXPECT_EQ(answer.accepts(text), count >= 10 && count <= 300);
    EXPECT_EQ(string.accepts('"' + text + '"'), count >= 10 && count <= 300);
  }
  EXPECT_THAT(answer.next("x" + std::string(300, 'a')), ElementsAre(kEnd));
  EXPECT_TRUE(format(Kind::kRegex, "y|[a-c]{10}").accepts("y"));
  EXPECT_TRUE(schema(R"({"pattern": "[a-c]{9}$"})").accepts(R"("xyabcabcabc")"));
  EXPECT_TRUE(schema(R"({"pattern": "^[a-c]{9}"})").accepts(R"("abcabcabcxy")"));

  // In a group the same class is written out.
  for (const std::string item :
       {".", R"(\S)", R"([\w\s])", R"([^é-я\d])", R"([\u4e00-\u9fa5\x41])", R"([\u{4e00}])"}) {
    const Rules counted = format(Kind::kRegex, "(?i)" + item + "{0,9}");
    const Rules written = format(Kind::kRegex, "(?i)(?:" + item + "){0,9}");
    for (const char* text :
         {"a", "A", "7", "\n", " ", "è", "é", "я", "ѐ", "\u3000", "一", "龥", "龦", "😀"}) {
      EXPECT_EQ(counted.accepts(text), written.accepts(text)) << item << " on " << text;
    }
  }
}

TEST(OtherFormats, BadOnesAreRefused) {
  expect_refusal(format(Kind::kRegex, "a(b"), "position 2");
  expect_refusal(format(Kind::kChoice), "no choice");
  expect_refusal(format(Kind::kGrammar, "root ::= missing"), "line 1");
  expect_refusal(format(Kind::kGrammar, "root ::= root"), "no text matches");
  expect_refusal(format(Kind::kGrammar, "start: \"a\""), "Lark");
  expect_refusal(format(Kind::kGrammar, "root ::= Regex(\"a\")"), "reserved");
  expect_refusal(format(Kind::kGrammar, "root[lazy] ::= \"a\""), "options");
}

TEST(Limits, RefuseWhatIsTooLarge) {
  expect_refusal(format(Kind::kRegex, std::string(300'000, 'a')), "256 KiB");
  expect_refusal(format(Kind::kRegex, std::string(5000, '(')), "nest");
  expect_refusal(format(Kind::kRegex, "((a{99}){99}){99}"), "written out");
  expect_refusal(format(Kind::kRegex, "a{99999999999999999999}"), "repetition count");
  expect_refusal(format(Kind::kRegex, "a" + repeated("{1}", 50'000)), "quantifier");
  expect_refusal(format(Kind::kGrammar, "root ::= " + std::string(5000, '(')), "nest");
  expect_refusal(format(Kind::kGrammar, "root ::= " + repeated("[a]{0,99} ", 999)), "written out");
  expect_refusal(schema(std::string(100'000, '[')), "nests");
  expect_refusal(schema(repeated(R"({"items": )", 99) + "{}" + std::string(99, '}')), "nest");
  expect_refusal(schema(repeated(R"({"type": ["array", "array"], "items": )", 30) + "{}" +
                        std::string(30, '}')),
                 "written out");
}

TEST(Limits, AnAmbiguousGrammarFailsItsReply) {
  const std::unique_ptr<TokenFilter> filter =
      format(Kind::kGrammar, "root ::= [^] | root root | " + repeated("root? ", 200)).compile()();
  const auto go_on = [&] {
    for (int i = 0; i < 100'000; ++i) {
      allowed_by(*filter);
      filter->accept('a');
    }
  };
  EXPECT_THAT(go_on, ThrowsMessage<Error>(HasSubstr("less ambiguous")));
}

TEST(ForcedCalls, RandomRepliesParseAndHaveTheSchemasTypes) {
  for (const ToolFormat tool_format : {ToolFormat::kXml, ToolFormat::kJson}) {
    for (int seed = 0; seed < 40; ++seed) {
      Rules rules = tools(Choice::kRequired, tool_format);
      rules.has_tags = seed % 2 == 0;
      const std::string text = rules.walk_text(seed);
      SCOPED_TRACE(text);
      const auto calls = rules.calls(text);
      EXPECT_FALSE(calls.empty());
      for (const auto& [name, arguments] : calls) {
        if (name == "wait") {
          EXPECT_EQ(arguments, Json::object());
          continue;
        }
        EXPECT_TRUE(arguments.at("path").is_string());
        EXPECT_THAT(arguments.at("mode").get<std::string>(), AnyOf("new", "add"));
        const Json line = arguments.value("line", Json());
        EXPECT_TRUE(line.is_null() || (line.is_number_integer() && line >= 1 && line <= 99));
        EXPECT_TRUE(arguments.value("force", Json(true)).is_boolean());
        EXPECT_EQ(arguments.value("owner", Json{{"id", 7}}).dump(), R"({"id":7})");
        EXPECT_THAT(arguments.value("day", "2031-01-01"), MatchesRegex("[0-9-]{10}"));
        EXPECT_TRUE(arguments.value("tags", Json::array()).is_array());
      }
    }
  }
}

TEST(ForcedCalls, FollowTheTemplatesExactly) {
  const std::string write =
      "<tool_call>\n<function=write>\n<parameter=path>\n  \"a\" </parameter> <think>\n\n"
      "</parameter>\n<parameter=mode>\nnew\n</parameter>\n<parameter=force>\nTrue\n</parameter>\n"
      "<parameter=tags>\n[\"a\", \"b\"]\n</parameter>\n</function>\n</tool_call>";
  Rules rules = tools(Choice::kRequired);
  EXPECT_THAT(rules.next(""), ElementsAre(kCall));
  EXPECT_THAT(rules.next("<tool_call>\n<function=wait>\n</function>\n"), ElementsAre(kCallEnd));
  EXPECT_TRUE(rules.accepts(write + "\n" + kWait));
  EXPECT_FALSE(rules.after("<tool_call>\n<function=write>\n</"));
  rules.tool_use.parallel = false;
  EXPECT_THAT(rules.next(write), ElementsAre(kEnd));

  rules = tools(Choice::kNamed);
  rules.tool_use.name = "write";
  EXPECT_THAT(rules.next(write), ElementsAre(kEnd));
  EXPECT_FALSE(rules.after(kWait));

  EXPECT_TRUE(tools(Choice::kRequired, ToolFormat::kJson)
                  .accepts("<tool_call>\n{\"name\": \"write\", \"arguments\": {\"path\": \"a\", "
                           "\"mode\": \"add\"}}\n</tool_call>"));
}

TEST(ForcedCalls, RefuseWhatCannotBeForced) {
  Rules rules = tools(Choice::kNamed);
  rules.tool_use.name = "read";
  expect_refusal(rules, "\"read\", which is not among the tools");
  expect_refusal(tools(Choice::kRequired, ToolFormat::kNone), "chat template");
  expect_refusal({.tool_use = {.choice = Choice::kRequired}}, "no tools");
  rules = tools(Choice::kRequired);
  rules.tool_use.tools[0]["function"]["strict"] = true;
  expect_refusal(rules, "tool \"write\": at #/properties/tags/uniqueItems");
}

TEST(ToolChoice, NoneBansTheOpeningTag) {
  Rules rules = tools(Choice::kNone);
  EXPECT_EQ(rules.next("hi").size(), kHeadRows - 1);
  EXPECT_FALSE(rules.after("hi<tool_call>"));
  rules.has_tags = false;
  EXPECT_FALSE(rules.after("hi<tool_call>"));
  EXPECT_TRUE(rules.accepts("<tool_cab>"));
}

TEST(ToolChoice, AutoWithoutParallelCallsEndsAfterOne) {
  for (const bool has_tags : {true, false}) {
    Rules rules = tools(Choice::kAuto);
    rules.tool_use.parallel = false;
    rules.has_tags = has_tags;
    rules.reasoning = Reasoning::kOpen;
    const std::string reasoning = std::string("Perhaps ") + kWait + "\n</think>\n\n";
    EXPECT_THAT(rules.next(reasoning + "Sure.\n\n" + kWait), ElementsAre(kEnd));
    EXPECT_EQ(rules.after(reasoning + "It ends with </tool_call> there")->free_tokens(), 2);
    EXPECT_EQ(rules.after(reasoning + "<tool_call>\n<function=wait>\n</function>\n")->free_tokens(),
              1);
  }
}

TEST(ToolChoice, AutoBindsOnlyTheCallsOfStrictTools) {
  for (const bool has_tags : {true, false}) {
    Rules rules = tools(Choice::kAuto);
    rules.tool_use.tools[1]["function"]["strict"] = true;
    rules.has_tags = has_tags;
    EXPECT_TRUE(rules.accepts(std::string("Sure.\n\n") + kWait + "\n" + kWait + " Done."));
    EXPECT_FALSE(rules.after(std::string(kWait) + "<tool_call>\n<function=wait>\n<p"));
    EXPECT_TRUE(rules.after("<tool_call>\n<function=write>\n<parameter=other>\n"));
    EXPECT_FALSE(rules.accepts("<tool_call>\n<function=write>\n"));
    EXPECT_EQ(rules.after("Sure")->free_tokens(), 1);
  }
}

TEST(ToolChoice, AutoWithAFormatAllowsEither) {
  Rules rules = tools(Choice::kAuto);
  rules.constraints.format.kind = Kind::kJsonObject;
  EXPECT_TRUE(rules.accepts("{}"));
  EXPECT_TRUE(rules.accepts(kWait));
  EXPECT_FALSE(rules.after("Hello"));
  rules.tool_use.choice = Choice::kNone;
  EXPECT_FALSE(rules.after("<tool_call>"));
}

TEST(Reasoning, IsFreeAndTheFormatFollowsIt) {
  for (const bool has_tags : {true, false}) {
    Rules rules = format(Kind::kRegex, "yes|no");
    rules.reasoning = Reasoning::kOpen;
    rules.has_tags = has_tags;
    EXPECT_EQ(rules.next("Hm").size(), kHeadRows - 1);
    EXPECT_FALSE(rules.accepts("Hm"));
    EXPECT_THAT(rules.next("Hm</think"), ElementsAre('>'));
    EXPECT_THAT(rules.next("Hm\n</think>\n\n"), ElementsAre('n', 'y'));
    EXPECT_TRUE(rules.accepts("Hm\n</think>\n\nyes"));
  }
}

TEST(Reasoning, TheModelMayOpenIt) {
  Rules rules = format(Kind::kRegex, "yes");
  rules.reasoning = Reasoning::kOptional;
  EXPECT_THAT(rules.next(""), ElementsAre('y', kThink));
  EXPECT_TRUE(rules.accepts("<think>\nHm\n</think>\n\nyes"));
  EXPECT_THAT(rules.next("y"), ElementsAre('e'));
}

TEST(ThinkingBudget, ForcesTheClosingTokenAndThenAnAnswer) {
  for (const int budget : {0, 1, 32}) {
    const Rules rules{.constraints = {.thinking_budget = budget}, .reasoning = Reasoning::kOpen};
    const std::string reasoning(budget, 'x');
    EXPECT_EQ(rules.after("")->free_tokens(), budget);
    EXPECT_THAT(rules.next(reasoning), ElementsAre(kThinkEnd));
    EXPECT_FALSE(rules.accepts(reasoning + "</think>\n\n"));
    EXPECT_GT(rules.after(reasoning + "</think>\n\nA")->free_tokens(), 1'000'000);
  }
}

TEST(ThinkingBudget, CountsOnlyReasoning) {
  for (const bool has_tags : {true, false}) {
    const Rules rules{.constraints = {.thinking_budget = 12},
                      .reasoning = Reasoning::kOptional,
                      .has_tags = has_tags};
    EXPECT_TRUE(rules.accepts("An answer that is longer than the budget"));
    EXPECT_TRUE(rules.accepts("<think>Hm</think>An answer that is longer than the budget"));
    EXPECT_THAT(rules.next("\n<think>123456789012"), ElementsAre(has_tags ? kThinkEnd : '<'));
  }
}

TEST(ThinkingBudget, LeadsIntoAForcedCall) {
  Rules rules = tools(Choice::kRequired);
  rules.reasoning = Reasoning::kOpen;
  rules.constraints.thinking_budget = 3;
  for (int seed = 0; seed < 10; ++seed) {
    const Tokens reply = rules.walk(seed);
    const auto close = std::ranges::find(reply, kThinkEnd);
    EXPECT_LE(close - reply.begin(), 3);
    EXPECT_THAT(rules.tokenizer().decode(Tokens(close, reply.end())),
                StartsWith("</think>\n\n<tool_call>\n<function="));
  }
}

TEST(EndTokens, OrdinaryOnesMayAlsoBeText) {
  Rules rules = format(Kind::kRegex, "a;b");
  rules.end_tokens = {kEnd, ';'};
  EXPECT_THAT(rules.next("a;b"), ElementsAre(';', kEnd));
  EXPECT_THAT(rules.next("a;b<|end|>"), ElementsAre(';', kEnd));
}

TEST(Lists, BadWordsLoseTheirLastToken) {
  const Rules rules{.constraints = {.bad_words = {"cat", " z"}}};
  EXPECT_TRUE(rules.accepts("a cart at"));
  EXPECT_FALSE(rules.after("a cat"));
  EXPECT_FALSE(rules.after("z"));
  expect_refusal({.constraints = {.bad_words = {""}}}, "bad_words");
}

TEST(Lists, AllowedTokensNarrowAFormat) {
  EXPECT_THAT((Rules{.constraints = {.allowed_tokens = {'b', 'a'}}}).next("a"),
              ElementsAre('a', 'b'));
  expect_refusal({.constraints = {.allowed_tokens = {kHeadRows}}}, "allowed_token_ids");
  Rules rules = format(Kind::kRegex, "[ab]|cd");
  rules.constraints.allowed_tokens = {'a', 'c'};
  EXPECT_THAT(rules.next(""), ElementsAre('a', 'c'));
  EXPECT_THAT(rules.next("a"), ElementsAre(kEnd));
  EXPECT_THAT([&] { rules.next("c"); }, ThrowsMessage<Error>(HasSubstr("no token meets")));
}

}  // namespace
}  // namespace strait
