// Usage: write_logits MODEL < WINDOWS
// Each line of the input has token ids. Writes the logits that follow each token but the last of a
// line to standard output as f32, for bench/gguf_divergence.py.

#include <cstdio>
#include <iostream>
#include <iterator>
#include <sstream>

#include "base/error.h"
#include "engine/engine.h"
#include "engine/model_files.h"

namespace strait {
namespace {

constexpr int kRows = 256;

void write_logits(const std::string& model) {
  const EngineOptions options{.device = Device::kCpu,
                              .max_model_len = 2048,
                              .max_num_batched_tokens = kRows,
                              .scores = true,
                              .keep = Keep::kEverything};
  const ModelFiles files = open_model({model}, options);
  Engine engine(prepare_schedule(files.config, files.tensors.get(), options), files.weights());
  const ValueId logits = std::get<op::Sample>(engine.schedule().plan.ops.back()).logits;

  for (std::string line; std::getline(std::cin, line);) {
    std::istringstream ids(line);
    engine.add(
        {.prompt = {std::istream_iterator<int32_t>(ids), {}}, .max_tokens = 0, .score = true});
    while (!engine.idle()) {
      const auto rows = static_cast<int>(engine.step().size());
      const StepShape shape{.long_sequences = 1, .long_rows = rows, .outputs = rows};
      const std::vector<float> values =
          read_value(engine.backend(), engine.schedule(), shape, logits);
      std::fwrite(values.data(), sizeof(float), values.size(), stdout);
    }
  }
}

}  // namespace
}  // namespace strait

int main(int argc, char** argv) {
  try {
    if (argc != 2) strait::fail("usage: write_logits MODEL < WINDOWS");
    strait::write_logits(argv[1]);
    return 0;
  } catch (const std::exception& error) {
    fmt::print(stderr, "error: {}\n", error.what());
    return 1;
  }
}
