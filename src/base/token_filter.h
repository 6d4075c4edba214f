#pragma once

#include <cstdint>
#include <span>

namespace strait {

// A mask has a bit for each token of the vocabulary: bit t % 32 of word t / 32, set if t may come.
constexpr int mask_words(int vocabulary) { return (vocabulary + 31) / 32; }

// Limits one reply's next token, given the tokens so far. One thread at a time uses it.
class TokenFilter {
 public:
  virtual ~TokenFilter() = default;

  // How many of the next tokens are sure to be unrestricted, whatever they turn out to be. The
  // engine works ahead of the device only that far.
  virtual int free_tokens() const = 0;

  // Clears the bits of the tokens that may not come next, and leaves at least one set. It throws if
  // it cannot, which fails this reply and no other.
  virtual void restrict(std::span<uint32_t> mask) = 0;

  // Called once for each token of the reply, in order.
  virtual void accept(int32_t token) = 0;

  // Drafts are tried between these two: rewind() takes back all that has happened since mark(),
  // even if some of it threw. If it throws itself, the reply fails.
  virtual void mark() = 0;
  virtual void rewind() = 0;
};

}  // namespace strait
