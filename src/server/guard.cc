#include "server/guard.h"

#include <arpa/inet.h>
#include <openssl/crypto.h>

#include <algorithm>
#include <cctype>

#include "base/quote.h"

namespace strait::server {
namespace {

bool equal_ignoring_case(std::string_view a, std::string_view b) {
  return std::ranges::equal(
      a, b, [](unsigned char x, unsigned char y) { return std::tolower(x) == std::tolower(y); });
}

// "[::1]:8000" gives "::1", and "localhost:8000" gives "localhost".
std::string_view host_name(std::string_view host) {
  if (host.starts_with('[')) return host.substr(1, host.find(']') - 1);
  return host.find(':') == host.rfind(':') ? host.substr(0, host.find(':')) : host;
}

bool is_local(std::string_view name) {
  in_addr address{};
  if (inet_pton(AF_INET, std::string(name).c_str(), &address) == 1) {
    return ntohl(address.s_addr) >> 24 == IN_LOOPBACKNET || address.s_addr == INADDR_ANY;
  }
  return name == "::1" || equal_ignoring_case(name, "localhost");
}

bool is_address(std::string_view name) {
  in6_addr address{};
  const int family = name.find(':') == std::string_view::npos ? AF_INET : AF_INET6;
  return inet_pton(family, std::string(name).c_str(), &address) == 1;
}

std::string_view bearer_token(std::string_view authorization) {
  constexpr std::string_view kScheme = "Bearer ";
  if (!equal_ignoring_case(authorization.substr(0, kScheme.size()), kScheme)) return {};
  return authorization.substr(
      std::min(authorization.find_first_not_of(' ', kScheme.size()), authorization.size()));
}

}  // namespace

bool Guard::knows_host(std::string_view name) const {
  return is_local(name) || equal_ignoring_case(name, settings_.host) ||
         std::ranges::any_of(settings_.allowed_hosts, [&](std::string_view allowed) {
           return equal_ignoring_case(name, host_name(allowed));
         });
}

Headers Guard::check_source(const RequestHead& head) const {
  // A page can point its own domain at this address, and then differs only in the Host.
  const std::string_view name = host_name(head.host);
  const bool known_host = knows_host(name);
  if (checks_host_ && !known_host && !head.host.empty() &&
      std::ranges::count(settings_.allowed_hosts, "*") == 0) {
    throw Refusal(Refusal::Kind::kForbidden,
                  fmt::format("the Host {} is not this server's; use localhost, or add the name to "
                              "--allowed-hosts",
                              quote(head.host)));
  }
  if (head.origin.empty()) return {};
  // The server's own page. A name that may have been pointed here counts only if a key guards it.
  const bool own_origin = equal_ignoring_case(head.origin, "http://" + head.host) ||
                          equal_ignoring_case(head.origin, "https://" + head.host);
  if (own_origin && (known_host || is_address(name) || !settings_.api_keys.empty())) return {};
  if (std::ranges::none_of(settings_.allowed_origins, [&](std::string_view allowed) {
        if (allowed.ends_with('/')) allowed.remove_suffix(1);  // as an address bar shows it
        return allowed == "*" || equal_ignoring_case(allowed, head.origin);
      })) {
    throw Refusal(Refusal::Kind::kForbidden,
                  fmt::format("pages from {} may not call this server; add the origin to "
                              "--allowed-origins",
                              quote(head.origin)));
  }

  Headers cors{{"Access-Control-Allow-Origin", head.origin}, {"Vary", "Origin"}};
  if (settings_.allow_credentials) cors.emplace_back("Access-Control-Allow-Credentials", "true");
  if (is_preflight(head)) {
    cors.emplace_back("Access-Control-Allow-Methods", "GET, POST");
    cors.emplace_back("Access-Control-Allow-Headers", head.preflight_headers);
    cors.emplace_back("Access-Control-Max-Age", "600");
  } else {
    cors.emplace_back("Access-Control-Expose-Headers", "Retry-After");
  }
  return cors;
}

void Guard::check_key(const RequestHead& head) const {
  bool accepted = settings_.api_keys.empty();
  for (const std::string& key : settings_.api_keys) {
    for (const std::string_view given : {bearer_token(head.authorization), {head.api_key}}) {
      accepted |=
          given.size() == key.size() && CRYPTO_memcmp(given.data(), key.data(), key.size()) == 0;
    }
  }
  if (accepted) return;
  throw Refusal(Refusal::Kind::kUnauthorised,
                "the API key is missing or wrong; send it as a bearer token or in x-api-key");
}

std::string Guard::without_keys(std::string text) const {
  for (const std::string& key : settings_.api_keys) {
    for (size_t at = 0; (at = text.find(key, at)) != std::string::npos; ++at) {
      text.replace(at, key.size(), "*");
    }
  }
  return text;
}

bool is_preflight(const RequestHead& head) {
  return head.method == "OPTIONS" && !head.origin.empty() && !head.preflight_method.empty();
}

}  // namespace strait::server
