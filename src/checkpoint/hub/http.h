#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>

#include "base/error.h"
#include "checkpoint/hub/url.h"

namespace httplib {
class Client;
}

namespace strait::hub {

// A failure that may be gone at the next attempt.
class TransientError : public Error {
 public:
  explicit TransientError(const std::string& message, std::chrono::seconds wait = {})
      : Error(message), retry_after(wait) {}

  std::chrono::seconds retry_after;  // the pause that the server asked for
};

struct HttpReply {
  int status = 0;
  std::map<std::string, std::string> headers;  // names in lower case

  std::string header(const std::string& name) const;
  bool is_success() const { return status == 200 || status == 206; }
  bool is_redirect() const { return status / 100 == 3; }
};

// Takes the body of a successful reply, piece by piece.
using BodySink = std::function<void(const HttpReply&, std::string_view bytes)>;

struct HttpRequest {
  Url url;
  std::string token;
  uint64_t offset = 0;  // the first byte wanted
  std::chrono::seconds timeout{};
  BodySink sink;  // without one, the request is a HEAD
};

// Makes single requests over connections that it keeps open. It follows no redirect, so that the
// caller decides which servers get the token.
class HttpSession {
 public:
  HttpReply send(const HttpRequest& request);

 private:
  std::map<std::string, std::shared_ptr<httplib::Client>> clients_;  // by origin
};

// Escapes `text` for use as one segment of a URL's path.
std::string percent_encode(const std::string& text);

}  // namespace strait::hub
