#pragma once

#include <atomic>
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <memory>

#include "server/transport.h"

namespace strait::server {

using Socket =
    boost::asio::basic_stream_socket<boost::asio::ip::tcp, boost::asio::io_context::executor_type>;

// What all connections share.
struct Commons {
  const Settings& settings;
  Handler& handler;
  std::atomic<int64_t> body_bytes = 0;
  int connections = 0;
  bool draining = false;
};

// One client's requests and responses. It keeps itself alive for as long as its socket is open.
class Connection {
 public:
  // Applies its deadline, and ticks its call.
  virtual void sweep(Clock::time_point now) = 0;

 protected:
  ~Connection() = default;
};

// A `surplus` connection is past the limit, and is only told so.
std::weak_ptr<Connection> start_connection(Socket socket, Commons& commons, bool surplus);

}  // namespace strait::server
