#include "text/tokenizer_spec.h"

#include <algorithm>
#include <charconv>
#include <map>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/error.h"
#include "text/json_file.h"

namespace strait {
namespace {

using nlohmann::json;

constexpr long long kMaxIds = 1 << 21;
constexpr size_t kMaxPatterns = 16;

[[noreturn]] void refuse(std::string_view part, std::string_view name) {
  fail("the tokenizer's {} {:?} is not supported; use a model with byte-level BPE like Qwen's",
       part, name);
}

int32_t checked_id(long long id) {
  if (id < 0 || id >= kMaxIds) {
    fail("the tokenizer has id {}, outside 0 to {}; download the model again", id, kMaxIds - 1);
  }
  return static_cast<int32_t>(id);
}

long long whole_id(const json& id) {
  if (!id.is_number_integer())
    fail("the tokenizer has an id that is no integer; download the model again");
  return id;
}

std::string type_of(const json& step) { return step.at("type"); }

// Fails if any of `options` is set to something that has an effect.
void refuse_options(const json& step, std::string_view part,
                    std::initializer_list<const char*> options) {
  for (const char* option : options) {
    const json& value = member(step, option);
    const bool is_off =
        value.is_string() ? value.get<std::string>().empty() : value == false || value == 0;
    if (!value.is_null() && !is_off) refuse(part, option);
  }
}

// The steps of a stage, which is null, one step, or a Sequence with its steps under `list_key`.
std::vector<const json*> steps_of(const json& stage, const char* list_key) {
  if (stage.is_null()) return {};
  if (type_of(stage) != "Sequence") return {&stage};
  std::vector<const json*> steps;
  for (const json& inner : stage.at(list_key)) {
    for (const json* step : steps_of(inner, list_key)) steps.push_back(step);
  }
  return steps;
}

void read_model(const json& model, TokenizerSpec& spec) {
  // Files from before 2021 do not name the type.
  if (model.contains("type") && type_of(model) != "BPE") refuse("model", type_of(model));
  refuse_options(
      model, "BPE option",
      {"byte_fallback", "dropout", "unk_token", "continuing_subword_prefix", "end_of_word_suffix"});
  if (spec.tokens.empty()) fail("the tokenizer has no vocabulary; download the model again");
  spec.ignore_merges = member(model, "ignore_merges") == true;
}

void read_normalizer(const json& stage, TokenizerSpec& spec) {
  for (const json* step : steps_of(stage, "normalizers")) {
    if (type_of(*step) != "NFC") refuse("normalizer", type_of(*step));
    spec.nfc = true;
  }
}

std::string split_pattern(const json& split) {
  const std::string behavior = split.at("behavior");
  if (behavior != "Isolated") refuse("Split behavior", behavior);
  refuse_options(split, "Split option", {"invert"});
  if (!split.at("pattern").contains("Regex")) refuse("Split pattern", "String");
  return split.at("pattern").at("Regex");
}

void read_pre_tokenizer(const json& stage, TokenizerSpec& spec) {
  bool byte_level = false;
  for (const json* step : steps_of(stage, "pretokenizers")) {
    const std::string type = type_of(*step);
    if (byte_level) refuse("pre-tokenizer", type + " after ByteLevel");
    if (type == "Split") {
      spec.split_patterns.push_back(split_pattern(*step));
    } else if (type == "Digits") {
      const bool one_by_one = member(*step, "individual_digits") == true;
      spec.split_patterns.emplace_back(one_by_one ? R"(\p{N})" : R"(\p{N}+)");
    } else if (type == "ByteLevel") {
      refuse_options(*step, "ByteLevel option", {"add_prefix_space"});
      if (member(*step, "use_regex") != false) spec.split_patterns.emplace_back(kGpt2Pattern);
      byte_level = true;
    } else {
      refuse("pre-tokenizer", type);
    }
  }
  if (!byte_level) refuse("pre-tokenizer", "without ByteLevel");
  if (spec.split_patterns.size() > kMaxPatterns) refuse("pre-tokenizer", "with over 16 patterns");
}

void read_post_processor(const json& stage, TokenizerSpec& spec) {
  for (const json* step : steps_of(stage, "processors")) {
    const std::string type = type_of(*step);
    if (type == "ByteLevel") continue;  // it only adjusts offsets
    if (type != "TemplateProcessing") refuse("post-processor", type);
    std::vector<int32_t>* side = &spec.prefix_ids;
    for (const json& item : step->at("single")) {
      if (item.contains("Sequence")) {
        side = &spec.suffix_ids;
        continue;
      }
      const std::string name = item.at("SpecialToken").at("id");
      for (const json& id : step->at("special_tokens").at(name).at("ids"))
        side->push_back(checked_id(whole_id(id)));
    }
  }
}

void check_decoder(const json& stage) {
  for (const json* step : steps_of(stage, "decoders")) {
    if (type_of(*step) != "ByteLevel") refuse("decoder", type_of(*step));
  }
}

void read_added_tokens(const json& root, const json& config, TokenizerSpec& spec) {
  std::map<int32_t, AddedToken> tokens;
  const auto add = [&](const json& entry, long long id) {
    refuse_options(entry, "added-token option", {"lstrip", "rstrip", "single_word"});
    const AddedToken token{entry.at("content"), checked_id(id), member(entry, "special") == true,
                           member(entry, "normalized") == true};
    AddedToken& known = tokens.try_emplace(token.id, token).first->second;
    if (known.text != token.text) {
      fail("the tokenizer's files give id {} to both {:?} and {:?}; take them from one model", id,
           known.text, token.text);
    }
    known.special |= token.special;
  };
  for (const json& entry : member(root, "added_tokens")) add(entry, whole_id(entry.at("id")));
  for (const auto& entry : member(config, "added_tokens_decoder").items()) {
    long long id = -1;
    std::from_chars(entry.key().data(), entry.key().data() + entry.key().size(), id);
    add(entry.value(), id);
  }
  for (auto& [id, token] : tokens) spec.added_tokens.push_back(std::move(token));
}

}  // namespace

TokenizerSpec read_tokenizer_spec(const std::filesystem::path& folder) {
  TokenizerSpec spec;
  const VocabularySink sink{
      .token =
          [&](std::string token, long long id) {
            spec.tokens.resize(std::max<size_t>(spec.tokens.size(), checked_id(id) + 1));
            spec.tokens[id] = std::move(token);
          },
      .merge =
          [&](std::string merge) {
            if (spec.merges.empty()) spec.merges.reserve(spec.tokens.size());
            spec.merges.push_back(std::move(merge));
          }};
  const json root = read_tokenizer_file(folder / "tokenizer.json", &sink);
  const auto config_path = folder / "tokenizer_config.json";
  const json config =
      std::filesystem::exists(config_path) ? read_tokenizer_file(config_path) : json();
  try {
    read_model(root.at("model"), spec);
    read_normalizer(member(root, "normalizer"), spec);
    read_pre_tokenizer(member(root, "pre_tokenizer"), spec);
    read_post_processor(member(root, "post_processor"), spec);
    check_decoder(member(root, "decoder"));
    read_added_tokens(root, config, spec);
  } catch (const json::exception& error) {
    fail("the tokenizer in {} is malformed ({}); download the model again", folder.string(),
         error.what());
  }
  return spec;
}

}  // namespace strait
