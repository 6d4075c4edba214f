// Usage: fuzz FILE...
// Stands in for libFuzzer in other builds. It fails unless the target accepts each file.

#include <fstream>
#include <sstream>

#include "base/error.h"
#include "fuzz/targets.h"

int main(int argc, char** argv) {
  int status = 0;
  for (int index = 1; index < argc; ++index) {
    std::ostringstream input;
    input << std::ifstream(argv[index], std::ios::binary).rdbuf();
    try {
      strait::fuzz::run_target(input.view());
    } catch (const strait::Error& error) {
      fmt::print(stderr, "{} is refused: {}\n", argv[index], error.what());
      status = 1;
    }
  }
  return status;
}
