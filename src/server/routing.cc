#include "server/routing.h"

#include <array>

#include "server/page/chat_page.h"
#include "text/percent_decode.h"

namespace strait::server {
namespace {

Response health(const Site& site) {
  require_ready(site);
  return {};
}

Response version(const Site&) {
  return {.content_type = "application/json", .body = R"({"version":")" STRAIT_VERSION "\"}"};
}

Response metrics(const Site& site) {
  require_ready(site);
  return {.content_type = "text/plain; version=0.0.4; charset=utf-8",
          .body = site.loaded->metrics.scrape(site.loaded->service.load())};
}

Response root(const Site&) { return chat_page(); }

struct StatusRoute {
  std::string_view method;
  std::string_view path;
  Response (*answer)(const Site& site);
};
constexpr auto kStatusRoutes = std::to_array<StatusRoute>({
    {"GET", "/", root},
    {"GET", "/health", health},
    {"GET", "/ping", health},
    {"POST", "/ping", health},
    {"GET", "/version", version},
    {"GET", "/metrics", metrics},
});

}  // namespace

Destination find_destination(std::string_view method, std::string_view path) {
  if (method == "HEAD") method = "GET";
  Destination found;
  const auto offer = [&](std::string_view taken) {
    found.methods += fmt::format("{}, {}", taken, taken == "GET" ? "HEAD, " : "");
    return taken == method;
  };
  for (const StatusRoute& route : kStatusRoutes) {
    if (route.path == path && offer(route.method)) found.status = route.answer;
  }
  found.is_chat_page = found.status == root;
  for (const auto routes : {openai_routes(), responses_routes(), anthropic_routes()}) {
    for (const Route& route : routes) {
      if (route.path.ends_with('/') ? !path.starts_with(route.path) : path != route.path) continue;
      found.error_body = route.error_body;
      if (!offer(route.method)) continue;
      found.api = &route;
      found.rest = percent_decode(path.substr(route.path.size()));
    }
  }
  if (!found.methods.empty()) found.methods += "OPTIONS";
  return found;
}

void require_ready(const Site& site) {
  if (site.loaded == nullptr) {
    throw Refusal(Refusal::Kind::kUnavailable, "the model is still loading; try again shortly");
  }
  if (site.loaded->service.fault()) {
    throw Refusal(Refusal::Kind::kUnavailable, "the engine has failed; see the server's log");
  }
}

}  // namespace strait::server
