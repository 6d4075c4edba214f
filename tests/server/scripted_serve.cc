// `strait serve`, with a model that says what the file $SCRIPT_FILE tells it to. The file has a
// serial number, then a line of token ids for each reply. Those tokens only get a large bias, so
// the model, the cache, the masks and the sampler all run as they do for users.

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <fstream>
#include <iterator>
#include <map>
#include <sstream>
#include <utility>

#include "base/error.h"
#include "cli/serve.h"

namespace strait {
namespace {

constexpr float kFavour = 1000;

// In place of a token.
constexpr int32_t kDeviceFailure = -1;
constexpr int32_t kNanLogprob = -2;

class ScriptedBackend final : public Backend {
 public:
  ScriptedBackend(std::unique_ptr<Backend> real, std::string file)
      : real_(std::move(real)), file_(std::move(file)) {}

  // For the CPU, which has one step in flight and so states every position.
  void submit(const Step& step) override {
    Step scripted = step;
    scripted.biases.clear();
    spoilt_outputs_.clear();
    for (Sequence& sequence : scripted.sequences) {
      const std::span<const TokenBias> own = step.biases_of(sequence);
      std::vector<TokenBias> biases(own.begin(), own.end());
      if (const std::optional<int32_t> token = next_token(sequence)) {
        if (*token == kDeviceFailure) fail("the device has failed, as scripted");
        if (*token == kNanLogprob) {
          spoilt_outputs_.push_back(sequence.first_output + sequence.outputs - 1);
        } else {
          favour(*token, biases);
        }
      }
      sequence.first_bias = static_cast<int32_t>(scripted.biases.size());
      sequence.biases = static_cast<int32_t>(biases.size());
      scripted.biases.insert(scripted.biases.end(), biases.begin(), biases.end());
    }
    real_->submit(scripted);
  }

  const StepResult& collect() override {
    result_ = real_->collect();
    for (const int output : spoilt_outputs_) result_.logprobs[output] = NAN;
    return result_;
  }

  std::vector<double> profile(const Step& step) override { return real_->profile(step); }
  Ceilings measure_ceilings() override { return real_->measure_ceilings(); }
  void read_arena(int64_t offset, std::span<std::byte> target) override {
    real_->read_arena(offset, target);
  }
  void poison(bool cache_too) override { real_->poison(cache_too); }

 private:
  static void favour(int32_t token, std::vector<TokenBias>& biases) {
    const auto found = std::ranges::find(biases, token, &TokenBias::token);
    if (found == biases.end()) {
      biases.push_back({token, kFavour});
    } else {
      found->bias += kFavour;
    }
  }

  std::optional<int32_t> next_token(const Sequence& sequence) {
    const Sampling& sampling = sequence.sampling;
    const int index = sequence.position + sequence.rows - sampling.prompt_length;
    if (sequence.outputs == 0 || index < 0) return std::nullopt;
    // A reply may change slots, and keeps these two.
    std::vector<int32_t>& reply = replies_[{sampling.seed, sampling.prompt_length}];
    if (index == 0) reply = read_next_reply();
    return index < std::ssize(reply) ? std::optional(reply[index]) : std::nullopt;
  }

  std::vector<int32_t> read_next_reply() {
    std::ifstream file(file_);
    std::vector<std::string> lines;
    for (std::string line; std::getline(file, line);) lines.push_back(line);
    if (lines.size() < 2) return {};
    if (std::exchange(serial_, lines[0]) != lines[0]) line_ = 0;
    line_ = std::min(line_ + 1, lines.size() - 1);
    std::istringstream ids(lines[line_]);
    return {std::istream_iterator<int32_t>(ids), {}};
  }

  std::unique_ptr<Backend> real_;
  std::string file_;
  std::string serial_;
  size_t line_ = 0;
  std::map<std::pair<uint64_t, int32_t>, std::vector<int32_t>> replies_;
  std::vector<int> spoilt_outputs_;
  StepResult result_;
};

}  // namespace
}  // namespace strait

int main(int argc, char** argv) {
  const char* const file = std::getenv("SCRIPT_FILE");
  return strait::serve_main(argc, argv, [file](std::unique_ptr<strait::Backend> real) {
    return std::make_unique<strait::ScriptedBackend>(std::move(real), file ? file : "");
  });
}
