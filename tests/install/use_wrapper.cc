// Prints what the parts of the C++ wrapper give that its example does not use.

#include <iostream>
#include <strait/strait.hpp>

int main(int /*argc*/, char** argv) {
  using namespace std::chrono_literals;
  strait::Model model(argv[1], {"--max-model-len", "100000", "--max-num-seqs", "1"});
  std::cout << model.context_length() << '\n' << model.detokenize(model.tokenize("né")) << '\n';

  strait::Request endless = model.complete("Hi", R"({"max_tokens": 90000, "ignore_eos": true})");
  std::cout << endless.next()->prompt_tokens << '\n';
  strait::Request queued =
      model.complete("", R"({"prompt": [1], "allowed_token_ids": [97], "max_tokens": 3})");
  const strait::Event* event = nullptr;
  if (queued.next(event, 1ms) == STRAIT_TIMEOUT) std::cout << "waiting\n";
  endless.cancel();
  if (endless.next() == nullptr) std::cout << "cancelled\n";
  std::cout << queued.answer() << '\n';

  try {
    model.complete(std::string(100000, 'x'));
  } catch (const strait::Error& error) {
    if (error.status() == STRAIT_PROMPT_TOO_LONG) std::cout << "long\n";
  }
  try {
    model.chat({{"user", std::string("a\0b", 3)}});
  } catch (const std::invalid_argument&) {
    std::cout << "zero\n";
  }
}
