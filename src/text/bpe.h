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
  int32_t find(std::string_view bytes) const { return id_slots_[id_slot(bytes)]; }

  // A token as the tokenizer's file spells it.
  std::string name(int32_t id) const;

  // Memory that one merge() after another may use.
  struct Workspace {
    struct Symbol {
      int32_t id, previous, next;
    };
    std::vector<Symbol> symbols;
    std::vector<uint64_t> tournament;
  };

  // Appends the tokens of one piece of text, in time O(n log n).
  void merge(std::string_view piece, std::vector<int32_t>& ids, Workspace& workspace) const;

 private:
  // A character of two or three bytes that is sure to become one token before any part of it joins
  // a neighbour, so that merging may start from that token. Whether it is sure depends on whether
  // the byte before it is ASCII.
  struct Character {
    int32_t after_ascii = kNone, after_other = kNone;
  };
  struct EarliestMerges;

  void merge_symbols(std::string_view piece, std::vector<int32_t>& ids, Workspace& workspace) const;
  Character analyse_character(std::string_view text, const EarliestMerges& earliest) const;
  // Fills the symbols that merging starts from, and returns their number.
  int32_t first_symbols(std::string_view piece, Workspace::Symbol* symbols) const;

  // Where a key is, or else the empty slot where it belongs.
  size_t id_slot(std::string_view bytes) const;
  size_t rank_slot(uint64_t pair) const;
  // The highest rank stands for no merge.
  uint32_t rank(int32_t left, int32_t right) const;

  std::string bytes_;
  std::vector<uint32_t> offsets_;
  std::vector<int32_t> merged_ids_;  // by rank
  // Open addressing. The first holds only ids, since the arrays above have the keys. The second has
  // a pair of ids and its rank in one word.
  std::vector<int32_t> id_slots_;
  std::vector<uint64_t> rank_slots_;
  // A Bloom filter of the pairs. Most lookups find nothing, and this one stays in the cache.
  std::vector<uint64_t> pair_filter_;
  std::vector<uint32_t> low_ranks_;  // of all pairs of the lowest ids, which are usually the bytes
  // By id, set once merging a token's own bytes has been seen to give that token.
  mutable std::vector<std::atomic<bool>> merges_whole_;
  std::vector<Character> characters_;  // by code point
  std::array<int32_t, 256> byte_ids_{};
};

}  // namespace strait
