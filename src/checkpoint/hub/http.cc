#include "checkpoint/hub/http.h"

#include <httplib.h>
#include <unistd.h>

#include <csignal>
#include <exception>

#include "checkpoint/hub/settings.h"

namespace strait::hub {
namespace {

// Writing to a connection that the server has closed must fail the request, not end the process.
// Only this thread is affected, since the process may be a host of the library.
class SigpipeIgnored {
 public:
  SigpipeIgnored() {
    sigemptyset(&pipe_);
    sigaddset(&pipe_, SIGPIPE);
    pthread_sigmask(SIG_BLOCK, &pipe_, &previous_);
  }
  ~SigpipeIgnored() {
    const timespec no_wait{};
    sigtimedwait(&pipe_, nullptr, &no_wait);
    pthread_sigmask(SIG_SETMASK, &previous_, nullptr);
  }

 private:
  sigset_t pipe_;
  sigset_t previous_;
};

std::string bundle_of_authorities() {
  if (std::string named = first_variable({"SSL_CERT_FILE"}); !named.empty()) return named;
  for (const char* file : {"/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt",
                           "/etc/ssl/ca-bundle.pem", "/etc/ssl/cert.pem"}) {
    if (access(file, R_OK) == 0) return file;
  }
  return "";
}

// OpenSSL's own defaults lie in the environment that it was built for. On another machine anyone
// may own that path, so httplib always gets one of ours.
void trust_system_authorities(httplib::Client& client) {
  if (client.tls_context() == nullptr) return;
  client.set_ca_cert_path(bundle_of_authorities(),
                          "/etc/ssl/certs");  // the folder without a bundle
  if (const std::string folder = first_variable({"SSL_CERT_DIR"}); !folder.empty())
    httplib::tls::load_ca_dir(client.tls_context(), folder.c_str());
}

std::shared_ptr<httplib::Client> make_client(const Url& url) {
  // Closing a TLS connection writes to it too.
  std::shared_ptr<httplib::Client> client(new httplib::Client(url.origin()), [](auto* closing) {
    const SigpipeIgnored guard;
    delete closing;
  });
  trust_system_authorities(*client);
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
    fail(
        "the certificate of {} is not trusted; install the package ca-certificates, or name your "
        "network's authority in SSL_CERT_FILE",
        url.host);
  }
  if (error == httplib::Error::SSLLoadingCerts) {
    fail("cannot read certificates from {}; correct SSL_CERT_FILE", bundle_of_authorities());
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
