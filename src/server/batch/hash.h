#pragma once

#include <boost/hash2/xxhash.hpp>
#include <cstdint>
#include <string_view>

namespace strait::batch {

// Result files hold these values, so they must be the same in every build and version.
inline uint64_t stable_hash(std::string_view text) {
  boost::hash2::xxhash_64 hash;
  hash.update(text.data(), text.size());
  return hash.result();
}

}  // namespace strait::batch
