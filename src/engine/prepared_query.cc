#include "engine/prepared_query.h"

#include <algorithm>
#include <utility>

#include "base/refusal.h"
#include "engine/request_check.h"
#include "engine/sampling_choice.h"

namespace strait {
namespace {

template <class... Args>
[[noreturn]] void refuse(std::string_view field, fmt::format_string<Args...> format,
                         Args&&... args) {
  throw Refusal(Refusal::Kind::kInvalid, fmt::format(format, std::forward<Args>(args)...),
                std::string(field));
}

void check_range(std::string_view field, int64_t value, int64_t least, int64_t most) {
  if (value >= least && value <= most) return;
  refuse(field, "{} is {}; give a value from {} to {}", field, value, least, most);
}

void check_count(std::string_view field, size_t count, size_t most) {
  if (count > most) refuse(field, "{} has {} entries; give at most {}", field, count, most);
}

// The rest is check_request()'s to check.
void check_counts(const Query& query) {
  if (query.prompts.empty()) refuse("prompt", "there is no prompt; give at least one");
  check_range("n", query.replies_each, 1, kMaxRepliesEach);
  if (const int64_t replies = std::ssize(query.prompts) * query.replies_each;
      replies > kMaxReplies) {
    refuse("prompt", "the request asks for {} replies and may ask for {}; split it", replies,
           kMaxReplies);
  }
  check_range("max_tokens", query.generation.max_new_tokens.value_or(0), 0, INT32_MAX);
  check_count("logit_bias", query.biases.size(), kMaxQueryBiases);
  check_range("top_logprobs", query.top_logprobs, 0, kMaxTopLogprobs);
  check_range("prompt_logprobs", query.prompt_logprobs.value_or(0), 0, kMaxTopLogprobs);
  if (const int keep = query.truncate_prompt_tokens.value_or(-1); keep != -1) {
    check_range("truncate_prompt_tokens", keep, 1, INT32_MAX);
  }
}

void check_endings(const Query& query, int vocabulary) {
  check_count("stop", query.stops.size(), kMaxStops);
  for (const std::string& stop : query.stops) {
    if (stop.size() <= kMaxStopBytes) continue;
    refuse("stop", "a stop string has {} bytes; give at most {}", stop.size(), kMaxStopBytes);
  }
  check_count("stop_token_ids", query.generation.stop_tokens.size(), kMaxStopTokens);
  for (const int32_t token : query.generation.stop_tokens) {
    if (token >= 0 && token < vocabulary) continue;
    refuse("stop_token_ids", "token id {} is not in the vocabulary; use ids from 0 to {}", token,
           vocabulary - 1);
  }
  const LoopDetection& loop = query.loop_detection;
  check_range("repetition_detection.max_pattern_size", loop.max_pattern_size, 0, kMaxLoopPattern);
  if (loop.max_pattern_size == 0) return;
  check_range("repetition_detection.min_pattern_size", loop.min_pattern_size, 1,
              loop.max_pattern_size);
  check_range("repetition_detection.min_count", loop.min_count, 2, INT32_MAX);
}

std::vector<int32_t> merged(std::vector<int32_t> tokens, const std::vector<int32_t>& more) {
  tokens.insert(tokens.end(), more.begin(), more.end());
  std::ranges::sort(tokens);
  tokens.erase(std::unique(tokens.begin(), tokens.end()), tokens.end());
  return tokens;
}

bool needs_filter(const Constraints& constraints, const ToolUse& tool_use) {
  return constraints.format.kind != AnswerFormat::Kind::kFree || constraints.thinking_budget ||
         !constraints.bad_words.empty() || !constraints.allowed_tokens.empty() ||
         constrains_calls(tool_use);
}

class Preparation {
 public:
  Preparation(const Query& query, const TextModel& model, const Schedule& schedule,
              const FilterFactory* filters)
      : query_(query),
        model_(model),
        filters_(filters),
        context_(schedule.options.limits.context),
        vocabulary_(schedule.plan.vocabulary),
        all_end_tokens_(merged(model.defaults().stop_tokens, query.generation.stop_tokens)),
        common_(common_request()) {}

  void add(const Prompt& prompt, PreparedQuery& prepared) {
    const auto* conversation = std::get_if<Conversation>(&prompt);
    const std::string field = conversation ? "messages" : "prompt";
    ChatPrompt encoded = encode(prompt, field);
    Request request = request_for(encoded, field);
    count_tokens(request, field);
    count_scores(request);
    const auto ids = std::make_shared<const std::vector<int32_t>>(std::move(request.prompt));

    const ToolUse no_tools;
    const ToolUse& tool_use = conversation ? conversation->tool_use : no_tools;
    const ToolFormat tool_format = conversation ? model_.tool_format() : ToolFormat::kNone;
    // Bare prompts all have the same rules.
    if (!conversation && !bare_filter_) bare_filter_ = compile(encoded, tool_use, tool_format);
    const FilterMaker make_filter =
        conversation ? compile(encoded, tool_use, tool_format) : *bare_filter_;
    for (int reply = 0; reply < query_.replies_each; ++reply) {
      Request& added = prepared.orders.emplace_back(ids, request).request;
      added.sampling.seed = seed_of(reply);
      if (make_filter) added.filter = make_filter();
    }
    const bool constrained = query_.constraints.format.kind != AnswerFormat::Kind::kFree;
    prepared.reading.prompts.push_back(
        {{ids, std::move(encoded.text)},
         ReplyParser({encoded.in_reasoning, encoded.may_open_reasoning, tool_format, constrained},
                     tool_use)});
  }

 private:
  Request common_request() const {
    const GenerationConfig& defaults = model_.defaults();
    const int usual_length =
        std::max(defaults.max_new_tokens.value_or(INT32_MAX), query_.min_tokens);
    Request request{.sampling = choose_sampling(query_.generation, defaults),
                    .max_tokens = query_.generation.max_new_tokens.value_or(usual_length),
                    .end_tokens = query_.ignore_eos ? merged(query_.generation.stop_tokens, {})
                                                    : all_end_tokens_,
                    .min_tokens = query_.min_tokens,
                    .biases = query_.biases,
                    .top_logprobs = query_.top_logprobs,
                    .priority = query_.priority,
                    .cache_salt = query_.cache_salt};
    request.sampling.token_limit = model_.tokenizer().size();
    if (query_.prompt_logprobs) {
      // At least one, since ranks come only with it.
      request.top_logprobs = std::max({request.top_logprobs, *query_.prompt_logprobs, 1});
    }
    return request;
  }

  ChatPrompt encode(const Prompt& prompt, const std::string& field) const {
    const std::optional<int> keep = query_.truncate_prompt_tokens;
    if (const int64_t least = model_.least_tokens(prompt);
        !keep && !std::holds_alternative<std::vector<int32_t>>(prompt) && least > context_) {
      throw Refusal(Refusal::Kind::kPromptTooLong,
                    fmt::format("prompt is too long: at least {} tokens > {} maximum; shorten it",
                                least, context_ - 1),
                    field);
    }
    ChatPrompt encoded = model_.encode(prompt, query_.report_prompt_text);
    if (keep) truncate(encoded, *keep == -1 ? room_for_prompt() : *keep);
    return encoded;
  }

  int room_for_prompt() const {
    const int reply = query_.generation.max_new_tokens.value_or(1);
    return context_ - (reply > 0 && reply < context_ ? reply : 1);
  }

  void truncate(ChatPrompt& prompt, int keep) const {
    if (std::ssize(prompt.ids) <= keep) return;
    prompt.ids.erase(prompt.ids.begin(), prompt.ids.end() - keep);
    prompt.fork_points.clear();
    if (query_.report_prompt_text) prompt.text = model_.encode(prompt.ids, /*with_text=*/true).text;
  }

  Request request_for(const ChatPrompt& prompt, const std::string& field) const {
    Request request = common_;
    request.prompt = prompt.ids;
    request.fork_points = prompt.fork_points;
    request.score = query_.prompt_logprobs && prompt.ids.size() > 1;
    // A prompt that is only echoed has to be valid too.
    if (!request.score) request.max_tokens = std::max(request.max_tokens, 1);
    try {
      check_request(request, context_, vocabulary_);
    } catch (const Refusal& refusal) {
      if (!refusal.field().empty() && refusal.field() != "prompt") throw;
      throw Refusal(refusal.kind(), refusal.what(), field);
    }
    request.max_tokens = common_.max_tokens;
    return request;
  }

  void count_tokens(const Request& request, const std::string& field) {
    tokens_ += std::ssize(request.prompt) * query_.replies_each;
    if (tokens_ <= kMaxQueryTokens) return;
    refuse(field, "the request's prompts times n have more than {} tokens; split it",
           kMaxQueryTokens);
  }

  void count_scores(const Request& request) {
    if (!request.score) return;
    scores_ += std::ssize(request.prompt) * query_.replies_each * (1 + *query_.prompt_logprobs);
    if (scores_ <= kMaxPromptLogprobs) return;
    refuse("prompt_logprobs",
           "the request asks for more than {} log-probabilities of prompt tokens; split it",
           kMaxPromptLogprobs);
  }

  FilterMaker compile(const ChatPrompt& prompt, const ToolUse& tool_use, ToolFormat format) const {
    if (filters_ == nullptr) {
      if (needs_filter(query_.constraints, tool_use)) {
        refuse("", "only the server constrains replies; use `strait serve`");
      }
      return {};
    }
    using Reasoning = ReplyRules::Reasoning;
    const Reasoning unopened = prompt.may_open_reasoning ? Reasoning::kOptional : Reasoning::kNone;
    return filters_->compile({query_.constraints, tool_use, format,
                              prompt.in_reasoning ? Reasoning::kOpen : unopened, all_end_tokens_});
  }

  // A prompt's replies do not depend on the other prompts of its query.
  uint64_t seed_of(int reply) const {
    if (!query_.seed) return model_.draw_seed();
    return reply == 0 ? *query_.seed : random_bits(~*query_.seed, reply);
  }

  const Query& query_;
  const TextModel& model_;
  const FilterFactory* filters_;
  int context_;
  int vocabulary_;
  std::vector<int32_t> all_end_tokens_;
  Request common_;
  std::optional<FilterMaker> bare_filter_;
  int64_t tokens_ = 0;
  int64_t scores_ = 0;
};

}  // namespace

bool needs_grammar(const Query& query) {
  return query.constraints.format.kind != AnswerFormat::Kind::kFree ||
         std::ranges::any_of(query.prompts, [](const Prompt& prompt) {
           const auto* conversation = std::get_if<Conversation>(&prompt);
           return conversation && constrains_calls(conversation->tool_use);
         });
}

PreparedQuery prepare_query(const Query& query, const TextModel& model, const Schedule& schedule,
                            const FilterFactory* filters) {
  check_counts(query);
  check_endings(query, schedule.plan.vocabulary);

  PreparedQuery prepared{
      .reading = {.replies_each = query.replies_each,
                  .top_logprobs = query.top_logprobs,
                  .prompt_logprobs = query.prompt_logprobs.value_or(0),
                  .rules = {query.stops, query.generation.stop_tokens, query.include_stop,
                            query.min_tokens, query.skip_special_tokens, query.loop_detection}}};
  Preparation preparation(query, model, schedule, filters);
  for (const Prompt& prompt : query.prompts) preparation.add(prompt, prepared);
  return prepared;
}

}  // namespace strait
