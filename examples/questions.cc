// Answers several questions at once. CMakeLists.txt builds it.
//   ./questions HuggingFaceTB/SmolLM2-135M-Instruct "What is 2 + 2?" "Name a fruit."

#include <iostream>
#include <strait/strait.hpp>
#include <vector>

int main(int argc, char** argv) {
  if (argc < 3) {
    std::cerr << "usage: " << argv[0] << " MODEL QUESTION...\n";
    return 2;
  }
  try {
    strait::Model model(argv[1]);
    const std::vector<std::string> questions(argv + 2, argv + argc);

    // The engine runs them in one batch, so all are queued before the first is read.
    std::vector<strait::Request> requests;
    requests.reserve(questions.size());
    for (const std::string& question : questions) {
      requests.push_back(
          model.chat({{"user", question}}, R"({"temperature": 0, "max_tokens": 64})"));
    }
    for (size_t index = 0; index < questions.size(); ++index) {
      std::cout << questions[index] << " (" << model.tokenize(questions[index]).size()
                << " tokens)\n"
                << requests[index].answer() << "\n\n";
    }
  } catch (const strait::Error& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
