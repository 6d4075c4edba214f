#include <filesystem>

#include "base/error.h"
#include "fuzz/targets.h"
#include "text/chat_encoder.h"
#include "text/jinja/from_json.h"
#include "text/reply_parser.h"
#include "text/unicode.h"

namespace strait::fuzz {
namespace {

using PieceKind = ReplyPiece::Kind;

struct TokenizerPair {
  explicit TokenizerPair(TokenizerSpec spec)
      : nfc(spec.nfc), usual(spec), plain(regex_only(spec)) {}

  // In a group, a pattern is no longer one that has a short cut for ASCII.
  static Tokenizer regex_only(TokenizerSpec& spec) {
    for (std::string& pattern : spec.split_patterns) pattern = fmt::format("(?:{})", pattern);
    return Tokenizer(spec);
  }

  bool nfc;
  Tokenizer usual;
  Tokenizer plain;
};

// Pushes `step` characters at a time, and joins neighbouring pieces of one kind.
std::vector<ReplyPiece> parse_in_steps(ReplyParser parser, std::string_view text, size_t step,
                                       ReplyParser::Ending ending) {
  std::vector<ReplyPiece> joined;
  const auto take = [&](const std::vector<ReplyPiece>& pieces) {
    for (const ReplyPiece& piece : pieces) {
      require(is_utf8(piece.text), "a piece of a reply is UTF-8");
      const bool goes_on = !joined.empty() && joined.back().kind == piece.kind &&
                           piece.kind != PieceKind::kCallStart;
      (goes_on ? joined.back() : joined.emplace_back(piece.kind)).text += piece.text;
    }
  };
  while (!text.empty()) {
    size_t end = 0;
    for (size_t n = 0; n < step && end < text.size(); ++n) end += code_point_at(text, end).length;
    take(parser.push(text.substr(0, end)));
    text.remove_prefix(end);
  }
  take(parser.finish(ending));
  return joined;
}

}  // namespace

void tokenizer_files(std::string_view input) {
  write_file("tokenizer.json", take_part(input));
  write_file("tokenizer_config.json", take_part(input));
  const Tokenizer tokenizer = Tokenizer::load(".");
  ChatTemplate::read_named_tokens(".");
  if (ChatTemplate::exists(".")) ChatTemplate::load(".");
  const std::vector<int32_t> ids = tokenizer.encode(input);
  for (const int32_t id : ids) {
    require(id >= 0, "no id is negative");
    require(is_utf8(tokenizer.token_name(id)), "a token's name is UTF-8");
  }
  require(is_utf8(tokenizer.decode(ids, /*skip_special=*/false)), "decoded text is UTF-8");
}

void tokenizer_text(std::string_view input) {
  static const std::vector<TokenizerPair> pairs = [] {
    std::vector<TokenizerPair> loaded;
    for (const auto& folder : std::filesystem::directory_iterator("tokenizers")) {
      loaded.emplace_back(read_tokenizer_spec(folder));
    }
    return loaded;
  }();
  require(!pairs.empty(), "there are tokenizers");
  for (const auto& [nfc, usual, plain] : pairs) {
    const std::vector<int32_t> bytes_as_ids(input.begin(), input.end());
    require(is_utf8(usual.decode(bytes_as_ids)), "any ids decode to UTF-8");
    const std::vector<int32_t> ids = usual.encode(input, /*add_special_tokens=*/false);
    require(ids == plain.encode(input, false), "the short cut for ASCII changes no id");
    require(nfc || usual.decode(ids, /*skip_special=*/false) == input, "the text comes back");
  }
}

void chat_template(std::string_view input) {
  static const Tokenizer tokenizer = Tokenizer::load("model");
  const ChatTemplate parsed(take_part(input), {{"eos_token", "<|im_end|>"}});
  const std::optional<jinja::Value> variables = jinja::parse_json(input, Origin::kUser);
  if (!variables) fail("the variables are not JSON");
  require(is_utf8(parsed.render(variables->dict()).str()), "a template writes UTF-8");
  if (!parsed.mentions("messages")) return;

  const Conversation conversation{
      Json::parse(R"([{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"},
                      {"role": "system", "content": "c"}, {"role": "user", "content": "d"}])")};
  const ChatPrompt prompt = ChatEncoder(tokenizer, parsed).encode(conversation);
  for (const int point : prompt.fork_points) {
    require(point >= 0 && point <= std::ssize(prompt.ids), "a fork point is within its prompt");
  }
}

void tool_calls(std::string_view input) {
  const Json parameters = Json::parse(take_part(input), nullptr, /*allow_exceptions=*/false);
  if (!parameters.is_object()) fail("the parameters are no JSON object");
  require_utf8(input, "the reply");
  const Json function{{"name", "f"}, {"parameters", parameters}};
  const ToolUse tool_use{Json::array({{{"type", "function"}, {"function", function}}})};

  // The length picks the options, so that a mutation tries others.
  const size_t bits = input.size();
  const auto ending = bits & 1 ? ReplyParser::Ending::kCutOff : ReplyParser::Ending::kEndOfTurn;
  for (const ToolFormat format : {ToolFormat::kXml, ToolFormat::kJson}) {
    const ReplyParser parser({bits % 5 == 0, bits % 5 == 1, format, bits % 7 == 0}, tool_use);
    const std::vector<ReplyPiece> pieces = parse_in_steps(parser, input, SIZE_MAX, ending);
    require(pieces == parse_in_steps(parser, input, 1 + bits % 3, ending),
            "a reply is the same however it is cut up");
    for (size_t at = 1; at < pieces.size(); ++at) {
      if (pieces[at].kind != PieceKind::kCallEnd) continue;
      const std::string& arguments = pieces[at - 1].text;
      require(arguments.starts_with('{') && Json::accept(arguments),
              "a whole call's arguments are a JSON object: " + arguments);
    }
  }
}

}  // namespace strait::fuzz
