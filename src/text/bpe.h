#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace strait {

// A byte-level vocabulary and its merges, in a few flat arrays.
class Bpe {
 public:
  static constexpr int32_t kNone = -1;

  // Both lists are as in TokenizerSpec.
  Bpe(const std::vector<std::string>& tokens, const std::vector<std::string>& merges);

  int32_t size() const { return static_cast<int32_t>(offsets_.size()) - 1; }
  std::string_view bytes(int32_t id) const {
    return {bytes_.data() + offsets_[id], offsets_[id + 1] - offsets_[id]};
  }
  int32_t byte_id(char byte) const { return byte_ids_[static_cast<unsigned char>(byte)]; }
  int32_t find(std::string_view bytes) const;

  // A token as the tokenizer's file spells it.
  std::string name(int32_t id) const;

  class Merger;

 private:
  // A character of two or three bytes that is sure to become one token before any part of it joins
  // a neighbour, so that merging may start from that token. Each mask has a bit for each kind of
  // byte that may stand on that side of it.
  static constexpr int kByteKinds = 21;
  struct Character {
    uint64_t id : 64 - 2 * kByteKinds;
    uint64_t safe_after : kByteKinds;
    uint64_t safe_before : kByteKinds;
  };
  static int kind_of(uint8_t byte) { return byte < 0x80 ? 0 : 1 + byte % (kByteKinds - 1); }
  struct EarliestMerges;
  struct Symbol {
    int32_t id, previous, next;
  };

  Character analyse_character(std::string_view text, const EarliestMerges& earliest) const;
  // Fills the symbols that merging starts from, and returns their number.
  int32_t first_symbols(std::string_view piece, Symbol* symbols) const;

  // Where a key is, or else the empty slot where it belongs.
  size_t id_slot(std::string_view bytes, size_t hash) const;
  size_t rank_slot(uint64_t pair) const;
  // The highest rank stands for no merge.
  uint32_t rank(int32_t left, int32_t right) const;
  void prefetch_rank(int32_t left, int32_t right) const;
  bool may_merge(uint64_t pair) const;

  std::string bytes_;
  std::vector<uint32_t> offsets_;
  std::vector<int32_t> merged_ids_;  // by rank
  // Open addressing. The first has an id beneath some bits of its hash, since the arrays above have
  // the keys. The second has a pair of ids and its rank in one word.
  std::vector<uint32_t> id_slots_;
  std::vector<uint64_t> rank_slots_;
  // A Bloom filter of the pairs. Most lookups find nothing, and this one stays in the cache.
  std::vector<uint64_t> pair_filter_;
  std::vector<uint32_t> low_ranks_;  // of all pairs of the lowest ids, which are usually the bytes
  // By id, set once merging a token's own bytes has been seen to give that token.
  mutable std::vector<std::atomic<bool>> merges_whole_;
  std::vector<Character> characters_;  // by code point
  std::array<int32_t, 256> byte_ids_{};
  bool has_all_bytes_ = false;
};

// Turns pieces of text into tokens, each in time O(n log n). The tables are too large for the cache
// and each merge depends on the last, so several pieces take turns while their lookups arrive.
class Bpe::Merger {
 public:
  // `bpe` and `ids` outlive it.
  Merger(const Bpe& bpe, std::vector<int32_t>& ids) : bpe_(bpe), ids_(ids) {}

  // Appends room for the piece's tokens to `ids`. They are there after the next finish(), with
  // kNone in the room that is left over.
  void add(std::string_view piece);
  void finish();

  // Whether this place in `ids` may be yet to be filled.
  bool is_pending(size_t place) const { return count_ > 0 && place >= pieces_[0].place; }

 private:
  struct Piece {
    std::vector<Symbol> symbols;
    // A leaf holds the rank of a symbol's merge with the next, then its position; a node holds the
    // lesser of its two children. So the root is the merge of lowest rank, from the left.
    std::vector<uint64_t> tree;
    int32_t size = 0;    // in symbols, at the start
    int32_t merged = 0;  // the position of the latest merge, whose new pairs have no rank yet
    int32_t whole = kNone;
    size_t place = 0;

    void set_rank(int32_t at, uint32_t rank);
  };

  uint32_t rank_after(const Piece& piece, int32_t at) const;
  void rank_all(Piece& piece) const;
  // False if no merge is left.
  bool merge_once(Piece& piece) const;
  void write(const Piece& piece);

  const Bpe& bpe_;
  std::vector<int32_t>& ids_;
  std::array<Piece, 8> pieces_;
  size_t count_ = 0;
};

}  // namespace strait
