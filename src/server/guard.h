#pragma once

#include "server/settings.h"
#include "server/transport.h"

namespace strait::server {

// Who may call the server. Each check throws a Refusal.
class Guard {
 public:
  // `settings` outlives it.
  Guard(const Settings& settings, bool on_loopback)
      : settings_(settings), checks_host_(on_loopback || !settings.allowed_hosts.empty()) {}

  // Keeps out web pages, which a browser lets call any address. Gives the CORS headers that let an
  // allowed page read the response.
  Headers check_source(const RequestHead& head) const;
  void check_key(const RequestHead& head) const;

  // For the log: a request's text, in case a client has put a key in the wrong place.
  std::string without_keys(std::string text) const;

 private:
  bool knows_host(std::string_view name) const;

  const Settings& settings_;
  bool checks_host_;
};

// A browser's question whether it may send a request. It never carries the key.
bool is_preflight(const RequestHead& head);

}  // namespace strait::server
