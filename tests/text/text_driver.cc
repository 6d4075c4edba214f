// Puts the tokenizer, chat templates and reply parser behind one JSON request and one JSON reply a
// line, for the tests that compare them with Hugging Face's and with each other.

#include <iostream>
#include <optional>
#include <string>

#include "base/error.h"
#include "checkpoint/gguf/container.h"
#include "checkpoint/gguf/tokenizer.h"
#include "text/chat_encoder.h"
#include "text/detokenizer.h"
#include "text/jinja/from_json.h"
#include "text/reply_parser.h"

namespace strait {
namespace {

ToolUse tool_use_of(const Json& request) {
  return {request.value("tools", Json::array()), request.value("choice", ToolUse::Choice::kAuto)};
}

struct Driver {
  std::optional<Tokenizer> tokenizer;
  std::optional<ChatTemplate> chat_template;

  Json answer(const Json& request) {
    const std::string op = request.at("op");
    const std::string text = request.value("text", "");
    if (op == "load_tokenizer") return tokenizer.emplace(Tokenizer::load(text)).size();
    if (op == "load_template")
      return chat_template.emplace(ChatTemplate::load(text)).named_tokens();
    if (op == "load_gguf") {
      const gguf::Container file(text);
      const auto source = gguf::read_chat_template(file.keys());
      if (source) chat_template.emplace(*source, gguf::read_named_tokens(file.keys()));
      return tokenizer.emplace(gguf::read_tokenizer_spec(file.keys())).size();
    }
    if (op == "set_template") return chat_template.emplace(text).named_tokens();
    if (op == "give_template") {
      return chat_template.emplace(ChatTemplate::from_file_or_text(text, {})).named_tokens();
    }
    if (op == "encode") return tokenizer.value().encode(text, request.value("add_special", true));
    if (op == "name") return tokenizer.value().token_name(request.at("id"));
    if (op == "decode") {
      return tokenizer.value().decode(request.at("ids").get<std::vector<int32_t>>(),
                                      request.at("skip_special"));
    }
    if (op == "render") return render(request);
    return op == "chat" ? chat(request) : parse(request);
  }

  Json render(const Json& request) const {
    jinja::Dict variables;
    variables.set("messages", jinja::from_json(request.at("messages"), Origin::kUser));
    for (const auto& [name, value] : request.at("variables").items()) {
      variables.set(name, jinja::from_json(value, Origin::kUser));
    }
    return chat_template.value().render(variables).str();
  }

  Json chat(const Json& request) const {
    Conversation conversation{request.at("messages"), tool_use_of(request)};
    if (request.contains("thinking")) conversation.thinking = request.value("thinking", true);
    if (request.contains("effort")) conversation.effort = request.value("effort", "");
    conversation.variables = request.value("variables", Json::object());
    conversation.add_generation_prompt = request.value("add_generation_prompt", true);
    conversation.continue_final_message = request.value("continue_final_message", false);
    const ChatEncoder encoder(tokenizer.value(), chat_template.value(),
                              request.value("defaults", Json::object()));
    const ChatPrompt prompt = encoder.encode(conversation, true);
    return {{"ids", prompt.ids},
            {"text", prompt.text},
            {"in_reasoning", prompt.in_reasoning},
            {"may_open_reasoning", prompt.may_open_reasoning},
            {"fork_points", prompt.fork_points},
            {"tool_format", encoder.tool_format()}};
  }

  // Parses each of several runs of chunks, which are texts or token ids.
  Json parse(const Json& request) const {
    const ReplyParser fresh(
        {request.value("in_reasoning", false), request.value("may_open_reasoning", false),
         request.value("tool_format", ToolFormat::kXml), request.value("constrained", false)},
        tool_use_of(request));
    Json results = Json::array();
    for (const Json& chunks : request.at("runs")) {
      ReplyParser parser = fresh;
      Detokenizer detokenizer(tokenizer.value());
      Json pieces = Json::array();
      int step = 0;
      int reasoning_steps = 0;
      const auto record = [&](const std::vector<ReplyPiece>& more) {
        for (const ReplyPiece& piece : more) pieces.push_back({step, piece.kind, piece.text});
        ++step;
      };
      for (const Json& chunk : chunks) {
        reasoning_steps += parser.in_reasoning();
        record(parser.push(chunk.is_string() ? chunk.get<std::string>() : detokenizer.push(chunk)));
      }
      record(parser.finish(request.value("cut_off", false) ? ReplyParser::Ending::kCutOff
                                                           : ReplyParser::Ending::kEndOfTurn));
      results.push_back({{"pieces", pieces},
                         {"whole_calls", parser.whole_calls()},
                         {"broken", parser.has_broken_call()},
                         {"reasoning_steps", reasoning_steps}});
    }
    return results;
  }
};

}  // namespace
}  // namespace strait

int main() {
  std::ios::sync_with_stdio(false);
  strait::Driver driver;
  for (std::string line; std::getline(std::cin, line);) {
    auto request = strait::Json::parse(line);
    strait::Json reply;
    try {
      reply["result"] = driver.answer(request);
    } catch (const strait::Error& error) {
      reply = {{"error", error.what()}};
    }
    std::cout << reply.dump() << '\n' << std::flush;
  }
}
