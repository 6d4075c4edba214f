#include "checkpoint/hub/remote.h"

#include <algorithm>
#include <charconv>
#include <optional>
#include <utility>

#include "checkpoint/hub/names.h"

namespace strait::hub {
namespace {

constexpr int kMaxRedirects = 10;
constexpr size_t kMaxListingBytes = 64 << 20;

std::optional<uint64_t> leading_number(std::string_view text) {
  uint64_t number = 0;
  const auto [stop, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  return error == std::errc() ? std::optional(number) : std::nullopt;
}

// A redirect to the file store states the file's hash and size itself; the store's ETag is no hash.
bool describes_linked_file(const HttpReply& reply) {
  return reply.headers.contains("x-linked-etag") && reply.headers.contains("x-linked-size");
}

}  // namespace

RemoteRepo::RemoteRepo(const Settings& settings, std::string name)
    : settings_(settings), name_(std::move(name)) {
  const std::optional<Url> endpoint = Url::parse(settings.endpoint);
  if (!endpoint) fail("HF_ENDPOINT is no valid address; set it to https://HOST or unset it");
  endpoint_ = *endpoint;
}

Listing RemoteRepo::list(const std::string& revision, std::chrono::seconds timeout) {
  std::string body;
  const auto collect = [&](const HttpReply&, std::string_view bytes) {
    body += bytes;
    if (body.size() > kMaxListingBytes) {
      fail("the list of {}'s files is over {} MiB; check HF_ENDPOINT", name_,
           kMaxListingBytes >> 20);
    }
  };
  ask(fmt::format("/api/models/{}/revision/{}", name_, percent_encode(revision)),
      "revision " + revision, {.timeout = timeout, .sink = collect});
  return parse_listing(body);
}

RemoteFile RemoteRepo::describe(const std::string& commit, const std::string& file_name) {
  const HttpReply reply =
      ask(file_path(commit, file_name), "file " + file_name, {.timeout = settings_.timeout});
  const auto linked_or = [&](const char* linked, const char* plain) {
    return reply.header(reply.headers.contains(linked) ? linked : plain);
  };
  std::string hash = linked_or("x-linked-etag", "etag");
  if (hash.starts_with("W/")) hash.erase(0, 2);
  std::erase(hash, '"');
  const std::optional<uint64_t> size = leading_number(linked_or("x-linked-size", "content-length"));
  if (!size || !(is_sha1(hash) || is_sha256(hash))) {
    fail("the hub gives no hash and size to verify {} of {} with; check HF_ENDPOINT", file_name,
         name_);
  }
  return {commit, file_name, hash, *size};
}

void RemoteRepo::read(const RemoteFile& file, uint64_t offset, const FileSink& sink) {
  std::optional<uint64_t> position;
  const auto forward = [&](const HttpReply& reply, std::string_view bytes) {
    if (!position) position = reply.status == 206 ? offset : 0;
    sink(*position, bytes);
    *position += bytes.size();
  };
  ask(file_path(file.commit, file.name), "file " + file.name,
      {.offset = offset, .timeout = settings_.timeout, .sink = forward});
  if (position.value_or(offset) < file.size) {
    throw TransientError(fmt::format("the hub sent only part of {}; retry later", file.name));
  }
}

std::string RemoteRepo::file_path(const std::string& commit, const std::string& file_name) const {
  std::string path = fmt::format("/{}/resolve/{}", name_, commit);
  for (const auto& part : std::filesystem::path(file_name)) path += "/" + percent_encode(part);
  return path;
}

HttpReply RemoteRepo::ask(const std::string& path, const std::string& subject,
                          HttpRequest request) {
  request.url = endpoint_;
  request.url.target += path;
  for (int redirects = 0; redirects <= kMaxRedirects; ++redirects) {
    request.token = request.url.origin() == endpoint_.origin() ? settings_.token : "";
    HttpReply reply = session_.send(request);
    if (reply.is_success()) return reply;
    if (!reply.is_redirect()) explain_refusal(reply, request.url, subject);
    if (!request.sink && describes_linked_file(reply)) return reply;

    const std::optional<Url> next = request.url.resolve(reply.header("location"));
    if (!next || (request.url.secure && !next->secure)) {
      fail("the hub redirects {} of {} to an invalid or unencrypted address; check HF_ENDPOINT",
           subject, name_);
    }
    request.url = *next;
  }
  fail("the hub redirects {} of {} without end; check HF_ENDPOINT", subject, name_);
}

void RemoteRepo::explain_refusal(const HttpReply& reply, const Url& url,
                                 const std::string& subject) const {
  const int status = reply.status;
  if (status == 408 || status == 429 || status >= 500) {
    const uint64_t wait = leading_number(reply.header("retry-after")).value_or(0);
    throw TransientError(fmt::format("{} is {} (HTTP {}); retry later", url.host,
                                     status == 429 ? "limiting requests" : "not available", status),
                         std::chrono::seconds(std::min<uint64_t>(wait, 86400)));
  }
  if (status == 407) fail("the proxy wants a password; give it as http://USER:PASSWORD@HOST:PORT");

  const std::string code = reply.header("x-error-code");
  const char* token_advice = settings_.token.empty()
                                 ? "set HF_TOKEN to a token that may read it"
                                 : "check that your token (HF_TOKEN) is valid and may read it";
  if (code == "GatedRepo") {
    fail("{} is gated; ask for access at {}/{} and {}", name_, url.host, name_, token_advice);
  }
  if (code == "RevisionNotFound" || code == "EntryNotFound") {
    fail("{} has no {}; check its page on the hub", name_, subject);
  }
  if (url.origin() == endpoint_.origin()) {
    // The hub answers 401 for a repository that does not exist, to hide the private ones.
    if (status == 401 || status == 404) {
      fail("{} is not on {}, or is private; check the name, or {}", name_, url.host, token_advice);
    }
    if (status == 403)
      fail("{} forbids access to {} (HTTP 403); {}", url.host, name_, token_advice);
  }
  fail("{} refuses {} of {} (HTTP {}); check the network and retry", url.host, subject, name_,
       status);
}

}  // namespace strait::hub
