#include "server/connection.h"

#include <array>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/status.hpp>
#include <new>
#include <optional>

namespace strait::server {
namespace {

namespace asio = boost::asio;
namespace http = boost::beast::http;
using asio::ip::tcp;
using boost::beast::iequals;
using boost::system::error_code;
using Kind = Refusal::Kind;

constexpr size_t kMaxHeadBytes = 32 << 10;
constexpr int kLargestBodiesHeld = 8;
constexpr double kLeastBodyBytesPerSecond = 4096;
constexpr double kShortTimeoutSeconds = 2;

// Takes memory as bytes arrive, and not on the word of Content-Length.
struct GrowingBody {
  using value_type = std::string;

  struct reader {
    template <bool kIsRequest, class Fields>
    reader(http::header<kIsRequest, Fields>&, std::string& body) : text(body) {}

    void init(const boost::optional<uint64_t>&, error_code&) {}
    size_t put(asio::const_buffer bytes, error_code& error) {
      try {
        text.append(static_cast<const char*>(bytes.data()), bytes.size());
      } catch (const std::bad_alloc&) {
        error = http::error::bad_alloc;
      }
      return bytes.size();
    }
    void finish(error_code&) {}

    std::string& text;
  };
};

struct HeldBody {
  explicit HeldBody(std::atomic<int64_t>& total) : all_bytes(total) {}
  ~HeldBody() { all_bytes -= bytes; }

  std::atomic<int64_t>& all_bytes;
  int64_t bytes = 0;
  std::string text;
};

Clock::duration to_duration(double seconds) {
  return std::chrono::duration_cast<Clock::duration>(Seconds(seconds));
}

// A read is always pending, which is how a client that leaves is noticed at any stage.
class HttpConnection final : public Connection,
                             public Responder,
                             public std::enable_shared_from_this<HttpConnection> {
 public:
  HttpConnection(Socket socket, Commons& commons, bool surplus)
      : socket_(std::move(socket)),
        commons_(commons),
        surplus_(surplus),
        timeout_(to_duration(surplus ? kShortTimeoutSeconds
                                     : commons.settings.client_timeout_seconds)) {}

  void start() {
    ++commons_.connections;
    error_code seen_by_the_read;
    socket_.set_option(tcp::no_delay(true), seen_by_the_read);
    expect_request();
    read();
  }

  void sweep(Clock::time_point now) override {
    if (phase_ == Phase::kClosed) return;
    if (commons_.draining && phase_ == Phase::kHead) return close();
    if (commons_.draining && phase_ == Phase::kLinger) {
      deadline_ = std::min(deadline_, now + to_duration(kShortTimeoutSeconds));
    }
    if (phase_ == Phase::kAnswer && !writing_) return call_->tick(now);
    if (now < deadline_) return;
    if (reading() && parser_->got_some()) {
      return refuse(Kind::kInvalid, 408, "the request came too slowly; send it again");
    }
    error_code already_gone;
    if (writing_) socket_.set_option(Socket::linger(true, 0), already_gone);  // drops unsent bytes
    close();
  }

  void respond(const Response& response) override {
    begin(response);
    if (response.status != 204)
      queued_ += fmt::format("Content-Length: {}\r\n", response.body.size());
    queued_ += "\r\n";
    if (!head_only_ && !queue(response.body)) return;
    answered_ = true;
    write();
  }

  void begin_stream(const Response& head) override {
    keep_alive_ = keep_alive_ && chunks_;  // for HTTP/1.0, the connection's end is the stream's
    begin(head);
    queued_ += chunks_ ? "Transfer-Encoding: chunked\r\n\r\n" : "\r\n";
    write();
  }

  void send(std::string_view piece, bool last) override {
    const bool framed = chunks_ && !piece.empty();
    if (framed) fmt::format_to(std::back_inserter(queued_), "{:x}\r\n", piece.size());
    if (!queue(piece)) return;
    if (framed) queued_ += "\r\n";
    if (chunks_ && last) queued_ += "0\r\n\r\n";
    answered_ = last;
    write();
  }

  bool backed_up() const override { return writing_; }

 private:
  // Closing with unread input would reset the connection, and could take the response with it. So
  // a connection lingers until the client has sent the rest.
  enum class Phase : uint8_t { kHead, kBody, kAnswer, kLinger, kClosed };

  bool reading() const { return phase_ == Phase::kHead || phase_ == Phase::kBody; }

  // A response that there is no memory for costs its connection, which the pending read then
  // closes.
  bool queue(std::string_view bytes) {
    constexpr size_t kFramingBytes = 16;
    try {
      queued_.reserve(queued_.size() + bytes.size() + kFramingBytes);
    } catch (const std::bad_alloc&) {
      error_code already_gone;
      socket_.shutdown(Socket::shutdown_both, already_gone);
      return false;
    }
    queued_ += bytes;
    return true;
  }

  void expect_request() {
    phase_ = Phase::kHead;
    answered_ = head_only_ = false;
    deadline_ = Clock::now() + timeout_;
    parser_.emplace();
    parser_->header_limit(kMaxHeadBytes);
    parser_->body_limit(boost::none);  // check_body() comes after the call's own refusals
  }

  void read() {
    socket_.async_read_some(
        asio::buffer(received_),
        [self = shared_from_this()](error_code error, size_t size) { self->on_read(error, size); });
  }

  void on_read(error_code error, size_t size) {
    if (phase_ == Phase::kClosed) return;
    if (error == asio::error::eof && phase_ == Phase::kAnswer && answered_) {
      keep_alive_ = discarding_ = false;  // it may have shut only its sending half
      return;
    }
    if (error) return close();
    if (!reading() && input_.size() + size > kMaxHeadBytes) discarding_ = true;
    if (!discarding_) input_.append(received_.data(), size);
    parse();
    read();
  }

  void parse() {
    size_t used = 0;
    while (reading() && used < input_.size()) {
      if (!parser_->got_some()) deadline_ = Clock::now() + timeout_;
      error_code error;
      used += parser_->put(asio::buffer(input_) + used, error);
      if (error == http::error::need_more && input_.size() - used <= kMaxHeadBytes) break;
      if (error == http::error::need_more || error == http::error::header_limit) {
        refuse(Kind::kTooLarge, 431,
               fmt::format("the headers are over {} bytes; shorten them", kMaxHeadBytes));
      } else if (error == http::error::bad_alloc) {
        refuse(Kind::kUnavailable, 503, "the server is out of memory; try again, or send less");
      } else if (error) {
        refuse(Kind::kInvalid, 400,
               fmt::format("the request is not valid HTTP ({}); send plain HTTP/1.1, without TLS",
                           error.message()));
      }
      if (phase_ == Phase::kHead && parser_->is_header_done()) take_head();
      if (phase_ == Phase::kBody) take_body();
    }
    input_.erase(0, used);
  }

  void open_call() {
    const auto& request = parser_->get();
    const std::string_view target = request.target();
    head_only_ = request.method() == http::verb::head;
    call_ = commons_.handler.open(
        {.method = request.method_string(),
         .path = std::string(target.substr(0, target.find('?'))),
         .host = request[http::field::host],
         .origin = request[http::field::origin],
         .authorization = request[http::field::authorization],
         .api_key = request["x-api-key"],
         .preflight_method = request[http::field::access_control_request_method],
         .preflight_headers = request[http::field::access_control_request_headers]},
        *this);
  }

  void take_head() {
    const auto& request = parser_->get();
    chunks_ = request.version() >= 11;
    const std::string_view coding = request[http::field::content_encoding];
    const bool unframed = request.contains(http::field::transfer_encoding) && !parser_->chunked();
    keep_alive_ = parser_->keep_alive() && !surplus_ && !unframed;
    open_call();
    call_->admit();
    if (!reading()) return;

    if (surplus_) {
      return refuse(Kind::kQueueFull, 429,
                    "the server has as many connections as it takes; try again, or raise "
                    "--max-connections");
    }
    if (unframed || !(coding.empty() || iequals(coding, "identity"))) {
      return refuse(Kind::kInvalid, 415, "the body is compressed; send it as plain JSON");
    }
    if (!check_body(parser_->content_length().value_or(0))) return;
    phase_ = Phase::kBody;
    body_ = std::make_shared<HeldBody>(commons_.body_bytes);
    if (chunks_ && !parser_->is_done() && iequals(request[http::field::expect], "100-continue")) {
      queued_ += "HTTP/1.1 100 Continue\r\n\r\n";
      write();
    }
  }

  // Refuses unless there is room for a body of this size.
  bool check_body(uint64_t size) {
    const int64_t limit = commons_.settings.max_body_bytes;
    if (std::cmp_greater(size, limit)) {
      refuse(Kind::kTooLarge, 413,
             fmt::format("the body is over {} bytes; shorten it, or raise --max-body-size", limit));
    } else if (commons_.body_bytes > kLargestBodiesHeld * limit) {
      refuse(Kind::kQueueFull, 429, "too many large requests are arriving at once; try again");
    }
    return reading();
  }

  void take_body() {
    std::string& text = parser_->get().body();
    const int64_t news = std::ssize(text) - body_->bytes;
    body_->bytes += news;
    commons_.body_bytes += news;
    if (!check_body(text.size())) return;
    // Bytes buy time, so that a trickle cannot hold its memory for ever.
    deadline_ =
        std::min(Clock::now() + timeout_,
                 deadline_ + to_duration(static_cast<double>(news) / kLeastBodyBytesPerSecond));
    if (!parser_->is_done()) return;

    body_->text = std::move(text);
    const std::shared_ptr<HeldBody> body = stop_reading();
    call_->take_body({body, &body->text});
  }

  void refuse(Kind kind, int status, const std::string& message) {
    if (!call_) open_call();
    keep_alive_ = false;
    call_->refuse(Refusal(kind, message), status);
  }

  // Gives the body, if there is one.
  std::shared_ptr<HeldBody> stop_reading() {
    if (!reading()) return nullptr;
    discarding_ = !parser_->is_done();
    parser_.reset();
    phase_ = Phase::kAnswer;
    return std::move(body_);
  }

  void begin(const Response& response) {
    stop_reading();
    keep_alive_ = keep_alive_ && !discarding_ && !commons_.draining;
    const auto out = std::back_inserter(queued_);
    fmt::format_to(out, "HTTP/1.1 {} {}\r\nConnection: {}\r\n", response.status,
                   std::string_view(http::obsolete_reason(http::int_to_status(response.status))),
                   keep_alive_ ? "keep-alive" : "close");
    if (!response.content_type.empty()) {
      fmt::format_to(out, "Content-Type: {}\r\n", response.content_type);
    }
    for (const auto& [name, value] : response.headers)
      fmt::format_to(out, "{}: {}\r\n", name, value);
  }

  void write() {
    if (writing_) return;
    writing_ = true;
    sending_.clear();
    sending_.swap(queued_);
    write_from(0);
  }

  void write_from(size_t offset) {
    deadline_ = Clock::now() + timeout_;
    socket_.async_write_some(asio::buffer(sending_) + offset,
                             [self = shared_from_this(), offset](error_code error, size_t size) {
                               self->on_written(error, offset + size);
                             });
  }

  void on_written(error_code error, size_t sent) {
    if (phase_ == Phase::kClosed) return;
    if (error) return close();
    if (sent < sending_.size()) return write_from(sent);
    writing_ = false;
    if (!queued_.empty()) return write();
    if (answered_) return end_call();
    call_->resume();
  }

  void end_call() {
    call_.reset();
    std::string().swap(sending_);  // an idle connection keeps no large buffer
    std::string().swap(queued_);
    if (discarding_) {
      phase_ = Phase::kLinger;
      error_code seen_by_the_read;
      socket_.shutdown(Socket::shutdown_send, seen_by_the_read);
    } else if (keep_alive_ && !commons_.draining) {
      expect_request();
      parse();
    } else {
      close();
    }
  }

  void close() {
    phase_ = Phase::kClosed;
    --commons_.connections;
    call_.reset();
    error_code already_gone;
    socket_.close(already_gone);
  }

  Socket socket_;
  Commons& commons_;
  const bool surplus_;
  const Clock::duration timeout_;
  Clock::time_point deadline_;  // for the client; none while it waits for the server
  Phase phase_ = Phase::kHead;

  std::optional<http::request_parser<GrowingBody>> parser_;
  std::shared_ptr<HeldBody> body_;
  std::shared_ptr<Call> call_;
  bool keep_alive_ = false;
  bool chunks_ = true;  // whether the client understands them
  bool head_only_ = false;
  bool discarding_ = false;  // input that will never be parsed
  bool answered_ = false;    // the whole response is queued or sent
  bool writing_ = false;

  std::string input_, queued_, sending_;
  std::array<char, 8 << 10> received_;
};

}  // namespace

std::weak_ptr<Connection> start_connection(Socket socket, Commons& commons, bool surplus) {
  // Not make_shared, with which a weak pointer would hold the memory too.
  const std::shared_ptr<HttpConnection> connection =
      std::make_unique<HttpConnection>(std::move(socket), commons, surplus);
  connection->start();
  return connection;
}

}  // namespace strait::server
