#include "checkpoint/hub/partial_blob.h"

#include <fmt/ranges.h>
#include <openssl/evp.h>

#include <array>
#include <span>
#include <utility>
#include <vector>

#include "checkpoint/hub/names.h"

namespace strait::hub {

PartialBlob::PartialBlob(const std::filesystem::path& blobs, RemoteFile file)
    : blobs_(blobs),
      expected_(std::move(file)),
      file_(path(blobs, expected_)),
      digest_(EVP_MD_CTX_new(), EVP_MD_CTX_free) {
  start_digest();
  std::vector<char> buffer(1 << 20);
  while (const size_t count = file_.read(size_, buffer)) digest({buffer.data(), count});
}

std::filesystem::path PartialBlob::path(const std::filesystem::path& blobs,
                                        const RemoteFile& file) {
  return blobs / (file.hash + ".incomplete");
}

void PartialBlob::append(std::string_view bytes) {
  file_.append(bytes);
  digest(bytes);
}

void PartialBlob::clear() {
  file_.truncate();
  start_digest();
}

bool PartialBlob::publish() {
  std::array<unsigned char, EVP_MAX_MD_SIZE> hash{};
  unsigned length = 0;
  EVP_DigestFinal_ex(digest_.get(), hash.data(), &length);
  if (fmt::format("{:02x}", fmt::join(std::span(hash).first(length), "")) != expected_.hash) {
    clear();
    return false;
  }
  file_.publish(blobs_ / expected_.hash);
  return true;
}

void PartialBlob::start_digest() {
  size_ = 0;
  const bool is_git_blob = is_sha1(expected_.hash);
  EVP_DigestInit_ex(digest_.get(), is_git_blob ? EVP_sha1() : EVP_sha256(), nullptr);
  if (is_git_blob) {
    const std::string header = fmt::format("blob {}{}", expected_.size, '\0');
    EVP_DigestUpdate(digest_.get(), header.data(), header.size());
  }
}

void PartialBlob::digest(std::string_view bytes) {
  EVP_DigestUpdate(digest_.get(), bytes.data(), bytes.size());
  size_ += bytes.size();
}

}  // namespace strait::hub
