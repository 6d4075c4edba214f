#include "checkpoint/hub/url.h"

#include <charconv>
#include <sstream>

#include "base/error.h"
#include "checkpoint/hub/settings.h"

namespace strait::hub {
namespace {

constexpr size_t kNowhere = std::string_view::npos;

bool bypasses_proxy(const Url& url) {
  std::istringstream entries(lowercase(first_variable({"no_proxy", "NO_PROXY"})));
  for (std::string entry; std::getline(entries, entry, ',');) {
    entry = trimmed(entry);
    if (entry == "*") return true;
    entry.erase(0, entry.find_first_not_of("*."));
    for (const std::string& name : {url.host, fmt::format("{}:{}", url.host, url.port)}) {
      if (!entry.empty() && ("." + name).ends_with("." + entry)) return true;
    }
  }
  return false;
}

}  // namespace

std::optional<Url> Url::parse(std::string_view text) {
  Url url;
  url.secure = text.starts_with("https://");
  if (!url.secure && !text.starts_with("http://")) return std::nullopt;
  text.remove_prefix(text.find("//") + 2);
  text = text.substr(0, text.find('#'));

  std::string_view server = text.substr(0, text.find_first_of("/?"));
  url.target = text.substr(server.size());
  if (const size_t at = server.rfind('@'); at != kNowhere) {
    url.credentials = server.substr(0, at);
    server.remove_prefix(at + 1);
  }

  url.port = url.secure ? 443 : 80;
  if (const size_t colon = server.rfind(':'); colon != kNowhere && !server.ends_with(']')) {
    const char* last = server.data() + server.size();
    const auto [stop, error] = std::from_chars(server.data() + colon + 1, last, url.port);
    if (error != std::errc() || stop != last || url.port < 1 || url.port > 65535) {
      return std::nullopt;
    }
    server = server.substr(0, colon);
  }
  if (server.starts_with('[') && server.ends_with(']'))
    server = server.substr(1, server.size() - 2);
  url.host = lowercase(std::string(server));
  if (url.host.empty()) return std::nullopt;
  return url;
}

std::optional<Url> Url::resolve(std::string_view location) const {
  if (location.empty()) return std::nullopt;
  if (location.starts_with("//")) {
    return parse(fmt::format("{}:{}", secure ? "https" : "http", location));
  }
  if (location.starts_with('/')) return parse(fmt::format("{}{}", origin(), location));
  if (location.find(':') < location.find_first_of("/?")) return parse(location);
  const std::string folder = target.substr(0, target.rfind('/', target.find('?')));
  return parse(fmt::format("{}{}/{}", origin(), folder, location));
}

std::string Url::origin() const {
  const std::string name = host.find(':') == kNowhere ? host : "[" + host + "]";
  return fmt::format("{}://{}:{}", secure ? "https" : "http", name, port);
}

std::optional<Url> proxy_for(const Url& url) {
  const std::string text =
      url.secure ? first_variable({"https_proxy", "HTTPS_PROXY", "all_proxy", "ALL_PROXY"})
                 : first_variable({"http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY"});
  if (text.empty() || bypasses_proxy(url)) return std::nullopt;
  std::optional<Url> proxy = Url::parse(text.find("://") == kNowhere ? "http://" + text : text);
  if (!proxy || proxy->secure) {
    // The value is not quoted, as it may hold a password.
    fail("the proxy in {0}_proxy or all_proxy is not supported; set {0}_proxy to http://HOST:PORT",
         url.secure ? "https" : "http");
  }
  return proxy;
}

}  // namespace strait::hub
