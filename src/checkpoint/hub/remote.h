#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

#include "checkpoint/hub/documents.h"
#include "checkpoint/hub/http.h"
#include "checkpoint/hub/settings.h"

namespace strait::hub {

struct RemoteFile {
  std::string commit;
  std::string name;
  std::string hash;  // SHA-256 of a large file, git's SHA-1 of a small one
  uint64_t size = 0;
};

// One repository on the hub. Each call makes one attempt, and throws TransientError if another
// one is worth making.
class RemoteRepo {
 public:
  using FileSink = std::function<void(uint64_t position, std::string_view bytes)>;

  RemoteRepo(const Settings& settings, std::string name);

  Listing list(const std::string& revision, std::chrono::seconds timeout);
  RemoteFile describe(const std::string& commit, const std::string& file_name);

  // Streams the file from `offset`, or from 0 if the server serves no ranges.
  void read(const RemoteFile& file, uint64_t offset, const FileSink& sink);

  const std::string& name() const { return name_; }

 private:
  std::string file_path(const std::string& commit, const std::string& file_name) const;
  // Follows redirects, and turns a refusal into an error about `subject`.
  HttpReply ask(const std::string& path, const std::string& subject, HttpRequest request);
  [[noreturn]] void explain_refusal(const HttpReply& reply, const Url& url,
                                    const std::string& subject) const;

  Settings settings_;
  std::string name_;
  Url endpoint_;
  HttpSession session_;
};

}  // namespace strait::hub
