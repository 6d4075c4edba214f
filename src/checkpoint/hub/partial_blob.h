#pragma once

#include <openssl/types.h>

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string_view>

#include "checkpoint/hub/file.h"
#include "checkpoint/hub/remote.h"

namespace strait::hub {

// A blob on its way into the cache, hashed as it grows. It takes up what an earlier run left, and
// has no name that a reader would trust until the hash matches. The caller holds the blob's lock.
class PartialBlob {
 public:
  PartialBlob(const std::filesystem::path& blobs, RemoteFile file);

  static std::filesystem::path path(const std::filesystem::path& blobs, const RemoteFile& file);

  uint64_t size() const { return size_; }
  void append(std::string_view bytes);
  void clear();

  // Moves the blob to its final name if its hash is right, and empties it otherwise.
  bool publish();

 private:
  void start_digest();
  void digest(std::string_view bytes);

  std::filesystem::path blobs_;
  RemoteFile expected_;
  File file_;
  std::shared_ptr<EVP_MD_CTX> digest_;
  uint64_t size_ = 0;
};

}  // namespace strait::hub
