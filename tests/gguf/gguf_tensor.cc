// Usage: gguf_tensor FILE NAME
// Writes the numbers of a stored tensor to standard output as f32, for the tests in this folder.

#include <cstdio>

#include "checkpoint/gguf/container.h"

int main(int argc, char** argv) {
  try {
    if (argc != 3) strait::fail("usage: gguf_tensor FILE NAME");
    const std::vector<float> values = strait::gguf::Container(argv[1]).at(argv[2]).floats();
    return std::fwrite(values.data(), sizeof(float), values.size(), stdout) == values.size() ? 0
                                                                                             : 1;
  } catch (const strait::Error& error) {
    fmt::print(stderr, "error: {}\n", error.what());
    return 1;
  }
}
