#include "server/transport.h"

#include <sys/resource.h>

#include <array>
#include <atomic>
#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/ip/v6_only.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/signal_set.hpp>
#include <boost/asio/steady_timer.hpp>
#include <list>
#include <thread>

#include "server/connection.h"

namespace strait::server {
namespace {

namespace asio = boost::asio;
using asio::ip::tcp;
using boost::system::error_code;

constexpr int kWorkers = 4;

// Connections past the limit are told so, and get little time to listen. Past these too, clients
// wait in the kernel's queue.
constexpr int kSurplusConnections = 64;
constexpr int kOtherFiles = 64;

// One timer visits every connection, so that a token costs no timer operation.
constexpr auto kSweepInterval = std::chrono::milliseconds(200);

// The soft limit is often 1,024.
int64_t raise_file_limit() {
  rlimit files{};
  getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);
  getrlimit(RLIMIT_NOFILE, &files);
  return static_cast<int64_t>(std::min<rlim_t>(files.rlim_cur, INT32_MAX));
}

tcp::endpoint resolve(asio::io_context& io, const Settings& settings) {
  error_code error;
  const auto found = tcp::resolver(io).resolve(settings.host, std::to_string(settings.port),
                                               tcp::resolver::numeric_service, error);
  if (error) fail("--host {:?} is no address ({}); try 127.0.0.1", settings.host, error.message());
  for (const auto& entry : found) {
    if (entry.endpoint().address().is_v4()) return entry.endpoint();
  }
  return found.begin()->endpoint();
}

std::string url_of(const tcp::endpoint& endpoint) {
  const std::string address = endpoint.address().to_string();
  return fmt::format("http://{}:{}", endpoint.address().is_v6() ? '[' + address + ']' : address,
                     endpoint.port());
}

// asio::thread_pool would wait for ever if only some of its threads could be started.
class Workers {
 public:
  Workers() {
    for (std::jthread& thread : threads_) {
      thread = std::jthread([this](const std::stop_token& token) {
        const std::stop_callback on_stop(token, [this] { tasks_.stop(); });
        tasks_.run();
      });
    }
  }

  void post(std::function<void()> task) { asio::post(tasks_, std::move(task)); }

  // Returns once every task has run.
  void join() {
    awaiting_tasks_.reset();
    for (std::jthread& thread : threads_) thread.join();
  }

 private:
  asio::io_context tasks_;
  asio::executor_work_guard<asio::io_context::executor_type> awaiting_tasks_{tasks_.get_executor()};
  std::array<std::jthread, kWorkers> threads_;
};

}  // namespace

class Transport::Listener {
 public:
  Listener(const Settings& settings, Handler& handler) : commons_{settings, handler} {
    const tcp::endpoint endpoint = resolve(io_, settings);
    try {
      acceptor_.open(endpoint.protocol());
      acceptor_.set_option(tcp::acceptor::reuse_address(true));
      if (endpoint.address().is_v6()) acceptor_.set_option(asio::ip::v6_only(false));
      acceptor_.bind(endpoint);
      acceptor_.listen();
    } catch (const boost::system::system_error& error) {
      fail("cannot listen on {} ({}); choose another --port or --host", url_of(endpoint),
           error.code().message());
    }
    url_ = url_of(acceptor_.local_endpoint());
    on_loopback_ = endpoint.address().is_loopback();

    const int64_t room = raise_file_limit() - kOtherFiles - kSurplusConnections;
    max_connections_ = static_cast<int>(std::clamp<int64_t>(room, 1, settings.max_connections));
    if (max_connections_ < settings.max_connections) {
      settings.log(fmt::format("the limit on open files allows {} connections; ulimit -n raises it",
                               max_connections_));
    }
  }

  ~Listener() {
    io_.stop();
    if (thread_.joinable()) thread_.join();
  }

 private:
  friend class Transport;

  void start() {
    for (const int signal : {SIGINT, SIGTERM})
      signals_.add(signal, asio::signal_set::flags::restart);
    await_signal();
    sweep();
    thread_ = std::thread([this] { io_.run(); });
  }

  void await_signal() {
    signals_.async_wait([this](error_code, int signal) {
      commons_.handler.interrupt(signal);
      await_signal();
    });
  }

  // After a failure, or with no room, the next sweep tries again.
  void accept() {
    if (accepting_ || commons_.draining) return;
    if (commons_.connections >= max_connections_ + kSurplusConnections) return;
    accepting_ = true;
    acceptor_.async_accept(io_.get_executor(), [this](error_code error, Socket socket) {
      accepting_ = false;
      if (error || commons_.draining) return;
      connections_.emplace_back(
          start_connection(std::move(socket), commons_, commons_.connections >= max_connections_));
      accept();
    });
  }

  void sweep() {
    const Clock::time_point now = Clock::now();
    commons_.handler.tick(now);
    std::erase_if(connections_, [&](const std::weak_ptr<Connection>& weak) {
      const std::shared_ptr<Connection> connection = weak.lock();
      if (connection) connection->sweep(now);
      return !connection;
    });
    if (commons_.draining && commons_.connections == 0) {
      drained_ = true;
      drained_.notify_all();
    }
    accept();
    timer_.expires_after(kSweepInterval);
    timer_.async_wait([this](error_code error) {
      if (!error) sweep();
    });
  }

  void drain() {
    if (std::exchange(commons_.draining, true)) return;
    acceptor_.close();
    sweep();
  }

  void wait() {
    drained_.wait(false);
    workers_.join();
    slow_workers_.join();
    asio::post(io_, [this] { io_.stop(); });  // behind what the workers have left
    thread_.join();
  }

  Commons commons_;
  asio::io_context io_{1};
  Workers slow_workers_;  // first, since the others give them tasks
  Workers workers_;
  tcp::acceptor acceptor_{io_};
  asio::signal_set signals_{io_};
  asio::steady_timer timer_{io_};
  std::list<std::weak_ptr<Connection>> connections_;

  std::string url_;
  bool on_loopback_ = true;
  int max_connections_ = 0;
  bool accepting_ = false;
  std::atomic<bool> drained_ = false;
  std::thread thread_;
};

Transport::Transport(const Settings& settings, Handler& handler)
    : listener_(std::make_unique<Listener>(settings, handler)) {}

Transport::~Transport() = default;

const std::string& Transport::url() const { return listener_->url_; }
bool Transport::on_loopback() const { return listener_->on_loopback_; }

void Transport::start() { listener_->start(); }
void Transport::wait() { listener_->wait(); }

void Transport::drain() {
  run_on_io_thread([listener = listener_.get()] { listener->drain(); });
}

void Transport::run_on_io_thread(std::function<void()> task) {
  asio::post(listener_->io_, std::move(task));
}

void Transport::run_on_worker(std::function<void()> task) {
  listener_->workers_.post(std::move(task));
}

void Transport::run_on_slow_worker(std::function<void()> task) {
  listener_->slow_workers_.post(std::move(task));
}

}  // namespace strait::server
