#include "checkpoint/hub/http.h"

#include <httplib.h>

#include <csignal>
#include <exception>

#include "checkpoint/hub/settings.h"

namespace strait::hub {
namespace {

// Writing to a connection that the server has closed must fail the request, not end the process.
class SigpipeIgnored {
 public:
  SigpipeIgnored() : previous_(std::signal(SIGPIPE, SIG_IGN)) {}
  ~SigpipeIgnored() { std::signal(SIGPIPE, previous_); }

 private:
  void (*previous_)(int);
};

std::shared_ptr<httplib::Client> make_client(const Url& url) {
  // Closing a TLS connection writes to it too.
  std::shared_ptr<httplib::Client> client(new httplib::Client(url.origin()), [](auto* closing) {
    const SigpipeIgnored guard;
    delete closing;
  });
  client->set_keep_alive(true);
  client->set_path_encode(false);
  if (const std::optional<Url> proxy = proxy_for(url)) {
    client->set_proxy(proxy->host, proxy->port);
    if (const size_t colon = proxy->credentials.find(':'); colon != std::string::npos) {
      client->set_proxy_basic_auth(
          httplib::decode_uri_component(proxy->credentials.substr(0, colon)),
          httplib::decode_uri_component(proxy->credentials.substr(colon + 1)));
    }
  }
  return client;
}

HttpReply to_reply(const httplib::Response& response) {
  HttpReply reply{.status = response.status};
  for (const auto& [name, value] : response.headers) reply.headers[lowercase(name)] = value;
  return reply;
}

[[noreturn]] void report(httplib::Error error, const Url& url) {
  if (error == httplib::Error::SSLServerVerification ||
      error == httplib::Error::SSLServerHostnameVerification) {
    fail("the certificate of {} is not trusted; name your network's authority in SSL_CERT_FILE",
         url.host);
  }
  if (error == httplib::Error::InvalidHeaders) {
    fail("the Hugging Face token holds a control character; correct HF_TOKEN");
  }
  throw TransientError(
      fmt::format("the connection to {}{} failed ({}); check the network and retry", url.host,
                  proxy_for(url) ? " through the proxy" : "", httplib::to_string(error)));
}

}  // namespace

std::string HttpReply::header(const std::string& name) const {
  const auto found = headers.find(name);
  return found == headers.end() ? std::string() : found->second;
}

HttpReply HttpSession::send(const HttpRequest& request) {
  const SigpipeIgnored guard;
  std::shared_ptr<httplib::Client>& client = clients_[request.url.origin()];
  if (!client) client = make_client(request.url);
  client->set_connection_timeout(std::min(request.timeout, std::chrono::seconds(10)));
  client->set_read_timeout(request.timeout);

  httplib::Headers headers = {{"User-Agent", "strait"}, {"Accept-Encoding", "identity"}};
  // Unless the header is taken, httplib repeats the proxy's password inside the tunnel.
  if (request.url.secure && proxy_for(request.url)) headers.emplace("Proxy-Authorization", "");
  if (!request.token.empty()) headers.emplace("Authorization", "Bearer " + request.token);
  if (request.offset > 0) headers.emplace("Range", fmt::format("bytes={}-", request.offset));

  if (!request.sink) {
    const httplib::Result result = client->Head(request.url.target, headers);
    if (!result) report(result.error(), request.url);
    return to_reply(*result);
  }

  HttpReply reply;
  std::exception_ptr sink_error;
  const httplib::Result result = client->Get(
      request.url.target, headers,
      [&](const httplib::Response& response) {
        reply = to_reply(response);
        return reply.is_success();
      },
      [&](const char* data, size_t size) {
        try {
          request.sink(reply, {data, size});
        } catch (...) {
          sink_error = std::current_exception();
        }
        return !sink_error;
      });
  if (sink_error) std::rethrow_exception(sink_error);
  if (!result && result.error() != httplib::Error::Canceled) report(result.error(), request.url);
  return reply;
}

std::string percent_encode(const std::string& text) { return httplib::encode_uri_component(text); }

}  // namespace strait::hub
