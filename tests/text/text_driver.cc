// Puts the tokenizer and chat templates behind one JSON request and one JSON reply a line, for the
// tests that compare them with Hugging Face's.

#include <iostream>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>

#include "base/error.h"
#include "checkpoint/gguf/container.h"
#include "checkpoint/gguf/tokenizer.h"
#include "text/chat_template.h"
#include "text/tokenizer.h"

namespace strait {
namespace {

using Json = nlohmann::ordered_json;

struct Driver {
  std::optional<Tokenizer> tokenizer;
  std::optional<ChatTemplate> chat_template;

  Json answer(Json& request) {
    const std::string op = request["op"];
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
    if (op == "encode") return tokenizer.value().encode(text);
    if (op == "decode") {
      return tokenizer.value().decode(request["ids"].get<std::vector<int32_t>>(),
                                      request["skip_special"]);
    }
    const Json& messages = request.at("messages");
    const Json& variables = request.at("variables");
    if (op == "render") return chat_template.value().render(messages, variables).str();
    const ChatPrompt prompt = chat_template.value().encode(tokenizer.value(), messages, variables);
    return {{"ids", prompt.ids}, {"in_reasoning", prompt.in_reasoning}};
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
