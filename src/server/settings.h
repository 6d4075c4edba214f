#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

namespace strait::server {

struct Settings {
  std::string host = "127.0.0.1";
  int port = 8000;  // 0 takes a free one

  std::vector<std::string> api_keys;
  std::vector<std::string> allowed_hosts;    // beside the loopback's names; "*" is any
  std::vector<std::string> allowed_origins;  // "*" is any
  bool allow_credentials = false;

  int64_t max_body_bytes = 32 << 20;
  int max_connections = 10000;
  double client_timeout_seconds = 60;
  double keep_alive_seconds = 5;  // of silence on a stream

  bool log_requests = true;
  std::function<void(std::string_view)> log;  // shows any text as one harmless line; any thread
};

}  // namespace strait::server
