#include "server/api/common_fields.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <utility>

#include "base/quote.h"

namespace strait::server {
namespace {

using Format = AnswerFormat::Kind;

constexpr size_t kMaxChoices = 4096;
constexpr double kMaxBias = 100;

void read_distribution(Body& body, GenerationConfig& generation) {
  generation.temperature = body["temperature"].number(0, 100);
  generation.top_p = body["top_p"].number(0, 1);
  generation.top_k = body["top_k"].integer(-1);
  if (generation.top_k == -1) generation.top_k = 0;
  // The smallest nucleus is the likeliest token alone.
  if (generation.top_p == 0.0F) {
    generation.top_p = 1;
    generation.top_k = 1;
  }
  generation.min_p = body["min_p"].number(0, 1);
  generation.repetition_penalty = body["repetition_penalty"].number(0.01, 100);
  generation.presence_penalty = body["presence_penalty"].number(-2, 2);
  generation.frequency_penalty = body["frequency_penalty"].number(-2, 2);
}

// As in vLLM, -1 asks for a fresh seed.
std::optional<uint64_t> read_seed(const Field& seed) {
  if (seed.integer().value_or(-1) == -1) return std::nullopt;
  if (seed.json().is_number_integer()) return seed.json().get<uint64_t>();
  if (std::abs(seed.json().get<double>()) >= 0x1p63) seed.expect("an integer of 64 bits");
  return seed.json().get<int64_t>();
}

std::vector<TokenBias> read_biases(const Field& field) {
  std::vector<TokenBias> biases;
  Json members = field.take_object().value_or(Json::object());
  for (auto member = members.begin(); member != members.end(); ++member) {
    const std::string& key = member.key();
    const char* end = key.data() + key.size();
    int32_t token = -1;
    if (std::from_chars(key.data(), end, token).ptr != end || token < 0) {
      field.refuse(fmt::format("has the key {}; use token ids as keys", quote(key)));
    }
    const Field bias(&*member, fmt::format("{}.{}", field.path(), token));
    if (!member->is_number()) bias.expect("a number from -100 to 100");
    const double value = std::clamp(member->get<double>(), -kMaxBias, kMaxBias);
    biases.push_back({token, static_cast<float>(value)});
  }
  return biases;
}

LoopDetection read_loop_detection(const Field& field) {
  LoopDetection loop;
  loop.max_pattern_size = field["max_pattern_size"].integer(0).value_or(0);
  if (loop.max_pattern_size == 0) return loop;
  loop.min_pattern_size = std::max(field["min_pattern_size"].integer(0).value_or(1), 1);
  loop.min_count = *field["min_count"].required().integer();
  return loop;
}

void set_source(const Field& source, Format kind, Query& query) {
  if (!source) return;
  set_format(source, kind, query);
  query.constraints.format.source = *source.take_string();
}

void set_choices(const Field& choices, Query& query) {
  if (!choices) return;
  if (!choices.is_list() || choices.json().empty()) choices.expect("a list of strings");
  set_format(choices, Format::kChoice, query);
  query.constraints.format.choices = choices.take_strings(kMaxChoices);
}

void read_structured_output(Body& body, Query& query) {
  const Field outputs = body["structured_outputs"];
  set_schema(outputs["json"], query);
  set_source(outputs["regex"], Format::kRegex, query);
  set_choices(outputs["choice"], query);
  set_source(outputs["grammar"], Format::kGrammar, query);
  if (const Field any = outputs["json_object"]; any.flag().value_or(false)) {
    set_format(any, Format::kJsonObject, query);
  }
  if (outputs && !outputs.json().empty() && query.constraints.format.kind == Format::kFree) {
    outputs.refuse("names no form that is supported; give json, regex, choice or grammar");
  }
  for (const char* option : {"structural_tag", "whitespace_pattern", "disable_any_whitespace",
                             "disable_additional_properties"}) {
    outputs[option].unsupported();
  }

  set_schema(body["guided_json"], query);
  set_source(body["guided_regex"], Format::kRegex, query);
  set_choices(body["guided_choice"], query);
  set_source(body["guided_grammar"], Format::kGrammar, query);
  body["guided_whitespace_pattern"].unsupported();
  body["structural_tag"].unsupported();
  body.ignore({"guided_decoding_backend"});
}

void read_constraints(Body& body, Constraints& constraints) {
  constraints.thinking_budget = body["thinking_token_budget"].integer(-1);
  if (constraints.thinking_budget == -1) constraints.thinking_budget.reset();
  constraints.bad_words = body["bad_words"].take_strings();
  const Field allowed = body["allowed_token_ids"];
  constraints.allowed_tokens = allowed.token_ids();
  if (allowed && constraints.allowed_tokens.empty()) allowed.expect("at least one token id");
}

}  // namespace

void read_sampling(Body& body, Query& query) {
  read_distribution(body, query.generation);
  query.seed = read_seed(body["seed"]);
  query.biases = read_biases(body["logit_bias"]);
  read_constraints(body, query.constraints);
  read_structured_output(body, query);
  query.truncate_prompt_tokens = body["truncate_prompt_tokens"].integer();
  body["truncation_side"].one_of({"left"});

  query.stops = read_stops(body["stop"]);
  query.generation.stop_tokens = body["stop_token_ids"].token_ids();
  query.include_stop = body["include_stop_str_in_output"].flag().value_or(false);
  query.min_tokens = body["min_tokens"].integer(0).value_or(0);
  query.ignore_eos = body["ignore_eos"].flag().value_or(false);
  query.skip_special_tokens = body["skip_special_tokens"].flag().value_or(true);
  query.loop_detection = read_loop_detection(body["repetition_detection"]);

  query.priority = body["priority"].integer().value_or(0);
  query.cache_salt = body["cache_salt"].take_string().value_or("");

  for (const char* name : {"use_beam_search", "logits_processors", "logprob_token_ids",
                           "watermarking", "kv_transfer_params", "ec_transfer_params"}) {
    body[name].unsupported();
  }
  // These bear only on beam search, media and tokenizers of another kind.
  body.ignore({"length_penalty", "mm_processor_kwargs", "media_io_kwargs",
               "spaces_between_special_tokens"});
}

void read_template_options(Body& body, Conversation& conversation) {
  body["chat_template"].unsupported("start the server with --chat-template");
  conversation.variables = body["chat_template_kwargs"].take_object().value_or(Json::object());

  const Field resume = body["continue_final_message"];
  conversation.continue_final_message = resume.flag().value_or(false);
  conversation.add_generation_prompt =
      body["add_generation_prompt"].flag().value_or(!conversation.continue_final_message);
  if (conversation.continue_final_message && conversation.add_generation_prompt) {
    resume.refuse("contradicts add_generation_prompt; set only one of them");
  }
}

std::optional<std::string> read_effort(const Field& effort) {
  if (!effort) return std::nullopt;
  return std::string(*effort.one_of({"none", "minimal", "low", "medium", "high", "xhigh", "max"}));
}

std::vector<std::string> read_stops(const Field& stops) {
  std::vector<std::string> strings = stops.take_strings();
  std::erase(strings, "");
  return strings;
}

void set_format(const Field& field, AnswerFormat::Kind kind, Query& query) {
  AnswerFormat& format = query.constraints.format;
  if (format.kind != Format::kFree) {
    field.refuse(fmt::format("and {} both set the answer's form; keep one", format.field));
  }
  format.kind = kind;
  format.field = field.path();
}

void set_schema(const Field& schema, Query& query) {
  if (!schema) return;
  if (!schema.is_object() && !schema.is_string()) schema.expect("a JSON schema");
  set_format(schema, Format::kJsonSchema, query);
  query.constraints.format.source =
      schema.is_string() ? *schema.take_string() : schema.json().dump();
}

void refuse_media(const Field& part) {
  constexpr std::array<std::pair<std::string_view, std::string_view>, 5> kMedia{{
      {"image", "an image"},
      {"audio", "audio"},
      {"video", "video"},
      {"file", "a file"},
      {"document", "a document"},
  }};
  const std::optional<std::string_view> type = part["type"].view();
  for (const auto& [word, name] : kMedia) {
    // vLLM lets a part leave its type out.
    if (type ? type->find(word) != std::string_view::npos
             : part[word] || part[fmt::format("{}_url", word)]) {
      part.refuse(fmt::format("is {}, which is not supported; send text only", name));
    }
  }
}

}  // namespace strait::server
