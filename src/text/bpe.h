#pragma once

#include <array>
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
  int32_t find(std::string_view bytes) const { return id_slots_[id_slot(bytes)]; }

  // Appends the tokens of one piece of text, in time O(n log n).
  void merge(std::string_view piece, std::vector<int32_t>& ids) const;

 private:
  struct Merge {
    int32_t left, right, result;
  };

  // Where a key is, or else the empty slot where it belongs.
  size_t id_slot(std::string_view bytes) const;
  size_t rank_slot(int32_t left, int32_t right) const;

  std::string bytes_;
  std::vector<uint32_t> offsets_;
  std::vector<Merge> merges_;  // by rank
  // Open addressing. A slot holds only an index, since the arrays above have the keys.
  std::vector<int32_t> id_slots_;
  std::vector<int32_t> rank_slots_;
  std::array<int32_t, 256> byte_ids_{};
};

}  // namespace strait
