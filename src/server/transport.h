#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/refusal.h"
#include "server/settings.h"

// HTTP/1 on one I/O thread. All but the functions of Transport itself are called on that thread.
namespace strait::server {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;
using Headers = std::vector<std::pair<std::string_view, std::string>>;

// A header that the request lacks is empty.
struct RequestHead {
  std::string method;
  std::string path;  // still percent-encoded, without the query
  std::string host;
  std::string origin;
  std::string authorization;
  std::string api_key;
  std::string preflight_method;
  std::string preflight_headers;
};

struct Response {
  int status = 200;
  std::string_view content_type;
  std::string body;
  Headers headers;
};

// Takes one response: whole, or as a stream. No function waits or calls back.
class Responder {
 public:
  virtual void respond(const Response& response) = 0;
  virtual void begin_stream(const Response& head) = 0;
  virtual void send(std::string_view piece, bool last) = 0;
  // Whether the client has yet to take earlier pieces. Call::resume() follows when it has.
  virtual bool backed_up() const = 0;

 protected:
  ~Responder() = default;
};

// One request. Its connection destroys it once the response is out or the client has gone.
class Call {
 public:
  virtual ~Call() = default;

  // Comes before the body is read, which is skipped if this responds.
  virtual void admit() = 0;
  // The body counts against the limit on all bodies for as long as it is held.
  virtual void take_body(std::shared_ptr<const std::string> body) = 0;
  // Must respond. The transport calls it for a request that it will not read.
  virtual void refuse(const Refusal& refusal, int status) = 0;

  virtual void resume() = 0;
  virtual void tick(Clock::time_point now) = 0;
};

class Handler {
 public:
  virtual std::shared_ptr<Call> open(RequestHead head, Responder& responder) = 0;
  virtual void tick(Clock::time_point now) = 0;  // a few times a second
  virtual void interrupt(int signal) = 0;        // SIGINT or SIGTERM

 protected:
  ~Handler() = default;
};

class Transport {
 public:
  // Binds the port. Both arguments outlive it.
  Transport(const Settings& settings, Handler& handler);
  ~Transport();

  const std::string& url() const;
  bool on_loopback() const;

  void start();
  // Takes no more requests.
  void drain();
  // Returns once drain() was called, the last call has ended and no task is left.
  void wait();

  void run_on_io_thread(std::function<void()> task);
  void run_on_worker(std::function<void()> task);
  // For a task that may take seconds, so that it holds up only others of its kind.
  void run_on_slow_worker(std::function<void()> task);

 private:
  class Listener;
  std::unique_ptr<Listener> listener_;
};

}  // namespace strait::server
