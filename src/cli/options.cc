#include "cli/options.h"

#include <fmt/format.h>

#include <charconv>
#include <cmath>

#include "cli/speculative_config.h"

namespace strait {
namespace {

void add_choice(CLI::App& command, const std::string& name, const std::vector<std::string>& choices,
                const std::function<void(const std::string&)>& take, const std::string& help) {
  command.add_option_function<std::string>(name, take, help)->check(CLI::IsMember(choices));
}

}  // namespace

CLI::Validator between(int64_t least, int64_t most) {
  return {[least, most](std::string& text) -> std::string {
            int64_t value = 0;
            const char* const end = text.data() + text.size();
            const auto parsed = std::from_chars(text.data(), end, value);
            if (parsed.ec != std::errc() || parsed.ptr != end || value < least || value > most) {
              return fmt::format("'{}' is not a whole number from {} to {}", text, least, most);
            }
            text = std::to_string(value);
            return "";
          },
          ""};
}

std::string expand_suffix(const std::string& text) {
  constexpr std::string_view kSuffixes = "kmgKMG";
  const size_t suffix = text.empty() ? std::string::npos : kSuffixes.find(text.back());
  if (suffix == std::string::npos) return text;
  const bool binary = suffix >= 3;
  double number = 0;
  const auto parsed = std::from_chars(text.data(), &text.back(), number, std::chars_format::fixed);
  if (parsed.ec != std::errc() || parsed.ptr != &text.back()) return text;
  if (binary && number != std::floor(number)) return text;
  return fmt::format("{:.0f}", number * std::pow(binary ? 1024 : 1000, suffix % 3 + 1));
}

void add_amount(CLI::App& command, const std::string& name, double& target, double most,
                const std::string& help) {
  command.add_option_function<double>(
      name,
      [name, &target, most](double amount) {
        if (!(amount > 0 && amount <= most)) {
          throw CLI::ValidationError(name, fmt::format("must be above 0 and at most {}", most));
        }
        target = amount;
      },
      help);
}

void add_model_options(CLI::App& command, ModelName& model, EngineOptions& engine) {
  command.add_option("MODEL", model.name, "A folder, a GGUF file, or ORG/NAME[:TAG] on the hub")
      ->required(model.name.empty())
      ->capture_default_str();
  command.option_defaults()->group("Model and engine");
  command.add_option("--revision", model.revision, "Branch, tag or commit on the hub");
  command
      .add_option("--hf-overrides", model.config_overrides, "Changes to config.json, as for YaRN")
      ->type_name("JSON");
  add_choice(
      command, "--load-format", {"auto", "safetensors", "dummy"},
      [&](const std::string& format) { model.dummy_weights = format == "dummy"; },
      "dummy makes random weights from the config alone");
  add_choice(
      command, "--device", {"auto", "cpu", "cuda"},
      [&](const std::string& name) {
        if (name != "auto") engine.device = name == "cpu" ? Device::kCpu : Device::kCuda;
      },
      "Default: the GPU if there is one");
  add_choice(
      command, "--dtype", {"auto", "bfloat16", "float32"},
      [&](const std::string& name) {
        engine.dtype = name == "float32" ? DType::kF32 : DType::kBF16;
      },
      "Of activations; float32 runs on the CPU");
  command.add_option("--quantization", model.quantisation,
                     "fp8 or q8_0 quantises floats as they load; dummy weights take any format");
  add_choice(
      command, "--kv-cache-dtype", {"auto", "fp8"},
      [&](const std::string& name) {
        if (name == "fp8") engine.kv_dtype = DType::kFP8;
      },
      "Default (auto): that of activations");
  add_number(command, "--threads", engine.threads, 1, 1024, "CPU threads. Default: one a core");
  command
      .add_option("--max-model-len", engine.max_model_len,
                  "Tokens of prompt and reply. Default (auto): the model's, cut to what fits")
      ->transform(between(0, kMostTokens))
      ->transform([](const std::string& text) {
        return text == "auto" || text == "-1" ? std::string("0") : expand_suffix(text);
      });
  add_number(command, "--max-num-batched-tokens", engine.max_num_batched_tokens, 1, kMostRows,
             "Rows of a step. Default: 512 on the CPU, 8192 on a GPU")
      ->transform(expand_suffix);
  add_number(command, "--max-num-seqs", engine.max_num_seqs, 1, kMostSequences,
             "Sequences that run at once");
  add_amount(command, "--gpu-memory-utilization", engine.gpu_memory_utilization, 1,
             "Share of the GPU's free memory to use at most. Default: 0.9");

  engine.speculation = kDefaultSpeculation;
  command
      .add_option_function<std::string>(
          "--speculative-config",
          [&](const std::string& text) { engine.speculation = read_speculative_config(text); },
          "As vLLM's. Default: the model's MTP head, if any, and prompt lookup")
      ->type_name("JSON");
  command.add_flag_callback(
      "--no-speculative", [&] { engine.speculation = {}; }, "Decode one token a step");
}

}  // namespace strait
