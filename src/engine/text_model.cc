#include "engine/text_model.h"

#include <algorithm>
#include <array>
#include <random>
#include <utility>

#include "base/quote.h"
#include "base/refusal.h"
#include "checkpoint/gguf/container.h"
#include "checkpoint/gguf/tokenizer.h"
#include "engine/sampling_choice.h"

namespace strait {
namespace {

// Normalising to NFC leaves at least a third of a text's bytes.
constexpr size_t kMostShrinking = 3;

template <class T>
struct Setting {
  std::string_view name;
  std::optional<T> GenerationConfig::* field;
};
constexpr std::array<Setting<float>, 6> kRealSettings{
    {{"temperature", &GenerationConfig::temperature},
     {"top_p", &GenerationConfig::top_p},
     {"min_p", &GenerationConfig::min_p},
     {"repetition_penalty", &GenerationConfig::repetition_penalty},
     {"presence_penalty", &GenerationConfig::presence_penalty},
     {"frequency_penalty", &GenerationConfig::frequency_penalty}}};
constexpr std::array<Setting<int>, 2> kWholeSettings{
    {{"top_k", &GenerationConfig::top_k}, {"max_new_tokens", &GenerationConfig::max_new_tokens}}};

void for_each_setting(auto visit) {
  for (const auto& setting : kRealSettings) visit(setting.name, setting.field);
  for (const auto& setting : kWholeSettings) visit(setting.name, setting.field);
}

Json parse_object(const std::string& text, std::string_view flag) {
  if (text.empty()) return Json::object();
  Json object = Json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (!object.is_object()) fail("{} is {}; give a JSON object", flag, quote(text));
  return object;
}

void apply_overrides(const std::string& text, GenerationConfig& defaults) {
  constexpr std::string_view kFlag = "--override-generation-config";
  Json overrides = parse_object(text, kFlag);
  std::string known;
  for_each_setting([&]<class T>(std::string_view name, std::optional<T> GenerationConfig::* field) {
    known += fmt::format("{}{}", known.empty() ? "" : ", ", name);
    const auto found = overrides.find(name);
    if (found == overrides.end()) return;
    const Json& value = *found;
    constexpr bool kWhole = std::is_integral_v<T>;
    if (value.is_null()) {
      (defaults.*field).reset();
    } else if ((kWhole ? value.is_number_integer() : value.is_number()) &&
               std::abs(value.get<double>()) <= INT32_MAX) {
      defaults.*field = value.get<T>();
    } else {
      fail("{} sets {} to {}; give a {}number", kFlag, name, quote(value.dump()),
           kWhole ? "whole " : "");
    }
    overrides.erase(found);
  });
  if (!overrides.empty()) {
    fail("{} has the key {}; use any of {}", kFlag, quote(overrides.begin().key()), known);
  }
  if (defaults.max_new_tokens.value_or(1) < 1) {
    fail("{} leaves a reply no tokens; give a max_new_tokens of 1 or more", kFlag);
  }
  if (!text.empty()) choose_sampling({}, defaults);
}

GenerationConfig choose_defaults(const ModelFiles& files, const TextOptions& options) {
  GenerationConfig defaults = files.generation_config();
  if (options.generation_config != "auto") {
    std::vector<int32_t> end_tokens = std::move(defaults.stop_tokens);
    defaults = options.generation_config == "vllm"
                   ? GenerationConfig()
                   : read_sampling_defaults(options.generation_config);
    defaults.stop_tokens = std::move(end_tokens);
  }
  apply_overrides(options.generation_overrides, defaults);
  if (!options.greedy_by_default && !defaults.temperature) defaults.temperature = 1;
  return defaults;
}

ChatTemplate own_template(const ModelFiles& files) {
  if (!files.gguf) return ChatTemplate::load(files.path);
  const gguf::Metadata& keys = files.gguf->keys();
  const std::optional<std::string> source = gguf::read_chat_template(keys);
  if (!source) fail("{} has no chat template; use an instruction-tuned model", keys.file_name());
  return ChatTemplate(*source, gguf::read_named_tokens(keys));
}

ChatTemplate given_template(const ModelFiles& files, const std::string& given) {
  return ChatTemplate::from_file_or_text(given, files.gguf
                                                    ? gguf::read_named_tokens(files.gguf->keys())
                                                    : ChatTemplate::read_named_tokens(files.path));
}

uint64_t fresh_seed() {
  std::random_device device;
  return std::uniform_int_distribution<uint64_t>()(device);
}

}  // namespace

Tokenizer load_tokenizer(const ModelFiles& files) {
  if (files.gguf) return Tokenizer(gguf::read_tokenizer_spec(files.gguf->keys()));
  if (!std::filesystem::is_directory(files.path)) {
    fail("text needs a tokenizer and {} is only a config; name the model's folder",
         files.path.string());
  }
  return Tokenizer::load(files.path);
}

TextModel::TextModel(const ModelFiles& files, const TextOptions& options)
    : tokenizer_(load_tokenizer(files)),
      defaults_(choose_defaults(files, options)),
      seed_(options.seed ? *options.seed : fresh_seed()) {
  for (int32_t id = tokenizer_.size() - 1; id >= 0; --id) {
    longest_token_ = std::max(longest_token_, tokenizer_.token_bytes(id).size());
  }
  load_chat(files, options);

  // Qwen's configs may name only the end of a document, and not the end of a turn.
  add_end_token("<|im_end|>");
  if (files.gguf) {
    for (const std::string_view text : gguf::kEndTokens) add_end_token(text);
  }
  std::erase_if(defaults_.stop_tokens, [&](int32_t id) { return id >= files.config.vocabulary; });
}

void TextModel::load_chat(const ModelFiles& files, const TextOptions& options) {
  const Json variables = parse_object(options.template_variables, "--default-chat-template-kwargs");
  const bool own = options.chat_template.empty();
  try {
    if (own) {
      has_chat_template_ = files.gguf ? gguf::read_chat_template(files.gguf->keys()).has_value()
                                      : ChatTemplate::exists(files.path);
    }
    const ChatTemplate chosen =
        own ? own_template(files) : given_template(files, options.chat_template);
    chat_.emplace(tokenizer_, chosen, variables);
    const ChatTemplate::NamedTokens& named = chosen.named_tokens();
    if (const auto end = named.find("eos_token"); end != named.end()) add_end_token(end->second);
  } catch (const Error& error) {
    if (!own || !variables.empty()) throw;
    chat_problem_ = error.what();
  }
}

void TextModel::add_end_token(std::string_view text) {
  const std::optional<int32_t> id = tokenizer_.find(text);
  if (id && std::ranges::count(defaults_.stop_tokens, *id) == 0) {
    defaults_.stop_tokens.push_back(*id);
  }
}

ChatPrompt TextModel::encode(const Prompt& prompt, bool with_text) const {
  if (const auto* conversation = std::get_if<Conversation>(&prompt)) {
    if (!chat_) throw Refusal(Refusal::Kind::kInvalid, chat_problem_, "messages");
    return chat_->encode(*conversation, with_text);
  }
  if (const auto* bare = std::get_if<TextPrompt>(&prompt)) {
    return {.ids = tokenizer_.encode(bare->text, bare->add_special_tokens),
            .text = with_text ? bare->text : ""};
  }
  const auto& ids = std::get<std::vector<int32_t>>(prompt);
  return {.ids = ids, .text = with_text ? tokenizer_.decode(ids, /*skip_special=*/false) : ""};
}

int64_t TextModel::least_tokens(const Prompt& prompt) const {
  if (const auto* ids = std::get_if<std::vector<int32_t>>(&prompt)) return std::ssize(*ids);
  size_t bytes = 0;
  if (const auto* bare = std::get_if<TextPrompt>(&prompt)) {
    bytes = bare->text.size();
  } else {
    // A template may cut the reasoning out of an assistant's text.
    for (const Json& message : std::get<Conversation>(prompt).messages) {
      const auto text = message.find("content");
      if (text != message.end() && text->is_string() &&
          message.value("role", Json()) != "assistant") {
        bytes += text->get_ref<const std::string&>().size();
      }
    }
  }
  return static_cast<int64_t>(bytes / (kMostShrinking * longest_token_));
}

std::string TextModel::describe_defaults() const {
  std::string text;
  for_each_setting([&](std::string_view name, auto field) {
    if (const auto& value = defaults_.*field) {
      text += fmt::format("{}{} {}", text.empty() ? "" : ", ", name, *value);
    }
  });
  return text;
}

uint64_t TextModel::draw_seed() const { return random_bits(seed_, seeds_drawn_++); }

}  // namespace strait
