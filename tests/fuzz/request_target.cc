// A request's whole way through the server, but for the socket and the engine.

#include "engine/prepared_query.h"
#include "fuzz/targets.h"
#include "server/api.h"
#include "server/json_body.h"
#include "text/grammar/factory.h"

namespace strait::fuzz {
namespace {

struct Served {
  Served() {
    schedule.options.limits.context = context.context;
    schedule.plan.vocabulary = files.config.vocabulary;
  }

  ModelFiles files = open_model_description({.name = "model", .dummy_weights = true});
  TextModel model{files, {.seed = 0}};
  server::ApiContext context{model, {"hybrid"}, 4096, [](std::string_view) {}};
  std::unique_ptr<FilterFactory> filters = make_filter_factory(model.tokenizer());
  Schedule schedule;
};

const server::Route& find_route(std::string_view path) {
  for (const auto routes :
       {server::openai_routes(), server::responses_routes(), server::anthropic_routes()}) {
    const auto found = std::ranges::find(routes, path, &server::Route::path);
    if (found != routes.end()) return *found;
  }
  fail("there is no such route");
}

void require_json(std::string_view text) {
  require(Json::accept(text), fmt::format("a response is JSON: {}", text));
}

void require_events(std::string_view text) {
  for (size_t end = 0; (end = text.find('\n')) != kNpos; text.remove_prefix(end + 1)) {
    const std::string_view line = text.substr(0, end);
    if (line.empty() || line.starts_with("event: ") || line == "data: [DONE]") continue;
    require(line.starts_with("data: "), "a stream has only events");
    require_json(line.substr(6));
  }
}

event::Token scored(int32_t id, int likeliest) {
  return {id, -1, 1, std::vector<TokenLogprob>(likeliest, {id, -1})};
}

// What the service would report if the model said `tokens`.
std::vector<Event> play(const PreparedQuery& query, int choice, const Tokenizer& tokenizer,
                        const std::vector<int32_t>& tokens) {
  const ReadingPlan& plan = query.reading;
  const auto& [prompt, request] = query.orders[choice];
  const auto& [started, parser] = plan.prompts[choice / plan.replies_each];
  std::vector<Event> events{{choice, started}};
  for (size_t at = 1; request.score && at < prompt->size(); ++at) {
    events.push_back({choice, event::PromptToken{scored((*prompt)[at], plan.prompt_logprobs)}});
  }
  if (request.max_tokens == 0) {
    events.push_back({choice, event::Finished{.reason = event::Finished::Reason::kMaxTokens}});
    return events;
  }
  Reply reply(choice, tokenizer, parser, plan.rules);
  for (int at = 0; !reply.finished(); ++at) {
    const Finish finish = at + 1 == std::ssize(tokens)   ? Finish::kEndToken
                          : at + 1 == request.max_tokens ? Finish::kMaxTokens
                                                         : Finish::kNotYet;
    reply.push(scored(tokens[at], plan.top_logprobs), finish, events);
  }
  return events;
}

void answer(const server::Route& route, std::string_view body, std::string_view reply) {
  static const Served served;
  server::Outcome outcome = route.handle({server::parse_body(body)}, served.context);
  if (const auto* text = std::get_if<std::string>(&outcome)) return require_json(*text);

  auto& [query, stream, writer] = std::get<server::Exchange>(outcome);
  const PreparedQuery prepared =
      prepare_query(query, served.model, served.schedule, served.filters.get());
  if (prepared.orders.size() > 4) return;  // more would only be slower
  const Tokenizer& tokenizer = served.model.tokenizer();
  const std::vector<int32_t> tokens = tokenizer.encode(fmt::format("{}<|im_end|>", reply));
  std::string out;
  for (int choice = 0; choice < std::ssize(prepared.orders); ++choice) {
    writer->take(play(prepared, choice, tokenizer, tokens), out);
  }
  writer->finish(out);
  stream ? require_events(out) : require_json(out);
}

}  // namespace

void api_request(std::string_view input) {
  const server::Route& route = find_route(take_part(input));
  const std::string_view body = take_part(input);
  try {
    answer(route, body, input);
  } catch (const Refusal& refusal) {
    require(server::http_status(refusal.kind()) < 500, "no request is the server's fault");
    require_json(route.error_body(refusal));
    throw;
  } catch (const Error& error) {
    require_json(route.error_body({Refusal::Kind::kInvalid, error.what()}));
    throw;
  }
}

}  // namespace strait::fuzz
