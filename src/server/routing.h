#pragma once

#include <string>
#include <string_view>

#include "server/api.h"
#include "server/site.h"
#include "server/transport.h"

namespace strait::server {

// Where a request's method and path lead. At most one of `api` and `status` is set.
struct Destination {
  const Route* api = nullptr;
  Response (*status)(const Site& site) = nullptr;  // the server's own routes, which answer at once

  bool is_chat_page = false;

  std::string rest;     // as ApiRequest has it
  std::string methods;  // that the path takes, for an Allow header; empty if it is unknown
  std::string (*error_body)(const Refusal& refusal) = openai_error_body;
};

Destination find_destination(std::string_view method, std::string_view path);

// Throws a Refusal while the model loads, and after the engine has failed.
void require_ready(const Site& site);

}  // namespace strait::server
