#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace strait::hub {

// An http or https address.
struct Url {
  bool secure = false;
  std::string credentials;  // "user:password", still percent-encoded, or empty
  std::string host;         // in lower case; an IPv6 address has no brackets
  int port = 0;
  std::string target;  // path and query

  static std::optional<Url> parse(std::string_view text);

  // Where a `Location` header, absolute or relative, leads from here.
  std::optional<Url> resolve(std::string_view location) const;

  // "scheme://host:port": two addresses name the same server when these are equal.
  std::string origin() const;
};

// The proxy that https_proxy, http_proxy, all_proxy and no_proxy choose for `url`, if any.
std::optional<Url> proxy_for(const Url& url);

}  // namespace strait::hub
