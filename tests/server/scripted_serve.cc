// `strait serve`, with a model that says what the file $SCRIPT_FILE tells it to. The file has a
// serial number, then a line of token ids for each reply. A token is taken only where no mask or
// ban forbids it, so the model, the cache, the drafts and the masks all run as they do for users.

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <fstream>
#include <iterator>
#include <map>
#include <sstream>
#include <utility>

#include "base/error.h"
#include "cli/batch.h"
#include "cli/serve.h"
#include "support/forwarding_backend.h"

namespace strait {
namespace {

// The draft head follows the script too, but for one token in so many.
constexpr int kWrongDraftPeriod = 11;

// In place of a token.
constexpr int32_t kDeviceFailure = -1;
constexpr int32_t kNanLogprob = -2;

class ScriptedBackend final : public ForwardingBackend {
 public:
  ScriptedBackend(std::unique_ptr<Backend> real, std::string file)
      : ForwardingBackend(std::move(real)), file_(std::move(file)) {}

  // For the CPU, which has one step in flight and so states every position.
  void submit(const Step& step) override {
    step_ = step;
    for (const Sequence& sequence : step_.sequences) {
      if (sequence.outputs > 0 &&
          sequence.position + sequence.rows == sequence.sampling.prompt_length) {
        replies_[key_of(sequence)] = read_next_reply();
      }
      for (int row = sequence.rows - sequence.outputs; row < sequence.rows; ++row) {
        const std::optional<int32_t> token = token_after(sequence, row);
        if (token == kDeviceFailure && row < sequence.rows - sequence.drafts)
          fail("the device has failed, as scripted");
        if (token >= 0 && allows(sequence, sequence.output_of(row), *token)) {
          step_.targets[sequence.output_of(row)] = *token;
        }
      }
    }
    ForwardingBackend::submit(step_);
  }

  const StepResult& collect() override {
    result_ = ForwardingBackend::collect();
    for (size_t index = 0; const Sequence& sequence : step_.sequences) {
      const int committed = sequence.rows - sequence.drafts;
      int32_t& accepted = result_.accepted[index++];
      for (int row = sequence.rows - sequence.outputs; row < committed + accepted; ++row) {
        const std::optional<int32_t> token = token_after(sequence, row);
        if (token == kNanLogprob) result_.logprobs[sequence.output_of(row)] = NAN;
        if (token == kDeviceFailure)
          accepted = row - committed;  // which leaves it to the next step
      }
      for (int pass = 0; pass < step_.draft_passes && sequence.draft_row != kNoRow; ++pass) {
        const int row = committed + accepted + pass;
        const std::optional<int32_t> token = token_after(sequence, row);
        if (token >= 0 && (sequence.position + row) % kWrongDraftPeriod != 0) {
          result_.drafts[sequence.draft_row * kMaxDrafts + pass] = *token;
        }
      }
    }
    return result_;
  }

 private:
  // A reply may change slots, and keeps these two.
  using Key = std::pair<uint64_t, int32_t>;
  static Key key_of(const Sequence& sequence) {
    return {sequence.sampling.seed, sequence.sampling.prompt_length};
  }

  bool allows(const Sequence& sequence, int output, int32_t token) const {
    const int mask = sequence.mask_of(output);
    int masks = 0;
    for (const Sequence& each : step_.sequences) masks += each.masks;
    if (mask >= 0 &&
        (step_.masks[mask * (step_.masks.size() / masks) + token / 32] >> token % 32 & 1) == 0)
      return false;
    return std::ranges::none_of(step_.biases_of(sequence), [&](const TokenBias& bias) {
      return bias.token == token && bias.bias == -INFINITY;
    });
  }

  std::optional<int32_t> token_after(const Sequence& sequence, int row) {
    const int index = sequence.position + row + 1 - sequence.sampling.prompt_length;
    const std::vector<int32_t>& reply = replies_[key_of(sequence)];
    return index >= 0 && index < std::ssize(reply) ? std::optional(reply[index]) : std::nullopt;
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

  std::string file_;
  std::string serial_;
  size_t line_ = 0;
  std::map<Key, std::vector<int32_t>> replies_;
  Step step_;
  StepResult result_;
};

}  // namespace
}  // namespace strait

int main(int argc, char** argv) {
  const char* const file = std::getenv("SCRIPT_FILE");
  const auto hook = [file](std::unique_ptr<strait::Backend>& backend, strait::Policy& policy) {
    backend = std::make_unique<strait::ScriptedBackend>(std::move(backend), file ? file : "");
    policy.costs = {};  // so that even the shortest reply drafts
  };
  if (argc > 1 && std::string_view(argv[1]) == "batch") {
    return strait::batch_main(argc - 1, argv + 1, hook);
  }
  return strait::serve_main(argc, argv, hook);
}
