#include "text/bpe.h"

#include <algorithm>
#include <bit>
#include <functional>
#include <utility>

#include "base/error.h"
#include "text/unicode.h"

namespace strait {
namespace {

// GPT-2's alphabet: a printable Latin-1 byte is itself, and the 68 others count up from U+0100.
constexpr auto kByteOfLetter = [] {
  std::array<int16_t, 256 + 68> table{};
  table.fill(-1);
  int next = 256;
  for (int16_t byte = 0; byte < 256; ++byte) {
    const bool printable = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
    table[printable ? byte : next++] = byte;
  }
  return table;
}();

// Appends the bytes that `letters` stand for. False, adding nothing, if one is not in the alphabet.
bool append_bytes(std::string_view letters, std::string& bytes) {
  const size_t before = bytes.size();
  for (size_t at = 0; at < letters.size();) {
    const CodePoint letter = code_point_at(letters, at);
    const auto index = static_cast<size_t>(letter.value);
    if (index >= kByteOfLetter.size() || kByteOfLetter[index] < 0) {
      bytes.resize(before);
      return false;
    }
    bytes += static_cast<char>(kByteOfLetter[index]);
    at += letter.length;
  }
  return true;
}

std::vector<int32_t> empty_slots(size_t keys) {
  return std::vector<int32_t>(std::bit_ceil(2 * keys + 1), Bpe::kNone);
}

template <class Matches>
size_t probe(const std::vector<int32_t>& slots, size_t hash, Matches matches) {
  const size_t mask = slots.size() - 1;
  size_t slot = hash & mask;
  while (slots[slot] != Bpe::kNone && !matches(slots[slot])) slot = (slot + 1) & mask;
  return slot;
}

}  // namespace

Bpe::Bpe(const std::vector<std::string>& tokens, const std::vector<std::string>& merges)
    : id_slots_(empty_slots(tokens.size())), rank_slots_(empty_slots(merges.size())) {
  offsets_.reserve(tokens.size() + 1);
  offsets_.push_back(0);
  for (const std::string& token : tokens) {
    // A token outside the alphabet decodes as it is written, and no text encodes to it.
    const bool in_alphabet = append_bytes(token, bytes_);
    if (!in_alphabet) bytes_ += token;
    offsets_.push_back(bytes_.size());
    const int32_t id = size() - 1;
    if (in_alphabet && !token.empty()) id_slots_[id_slot(bytes(id))] = id;
  }
  bytes_.shrink_to_fit();
  for (int byte = 0; byte < 256; ++byte) {
    byte_ids_[byte] = find(std::string(1, static_cast<char>(byte)));
  }

  merges_.reserve(merges.size());
  std::string joined;
  for (const std::string_view text : merges) {
    const size_t space = text.find(' ');
    joined.clear();
    append_bytes(text.substr(0, space), joined);
    const size_t cut = joined.size();
    if (space != std::string_view::npos) append_bytes(text.substr(space + 1), joined);
    const std::string_view both = joined;
    const Merge merge{find(both.substr(0, cut)), find(both.substr(cut)), find(both)};
    if (merge.left == kNone || merge.right == kNone || merge.result == kNone) {
      fail("the tokenizer's merge {:?} names a token that it lacks; download the model again",
           text);
    }
    rank_slots_[rank_slot(merge.left, merge.right)] = static_cast<int32_t>(merges_.size());
    merges_.push_back(merge);
  }
}

size_t Bpe::id_slot(std::string_view key) const {
  return probe(id_slots_, std::hash<std::string_view>()(key),
               [&](int32_t id) { return bytes(id) == key; });
}

size_t Bpe::rank_slot(int32_t left, int32_t right) const {
  const uint64_t key = (static_cast<uint64_t>(left) << 24) ^ static_cast<uint64_t>(right);
  return probe(rank_slots_, (key * 0x9E3779B97F4A7C15) >> 36, [&](int32_t rank) {
    return merges_[rank].left == left && merges_[rank].right == right;
  });
}

void Bpe::merge(std::string_view piece, std::vector<int32_t>& ids) const {
  struct Symbol {
    int32_t id, previous, next;
  };
  std::vector<Symbol> symbols;
  symbols.reserve(piece.size());
  for (const unsigned char byte : piece) {
    // As in `tokenizers`, a byte that has no token is dropped.
    const auto at = static_cast<int32_t>(symbols.size());
    if (byte_ids_[byte] != kNone) symbols.push_back({byte_ids_[byte], at - 1, at + 1});
  }
  const auto end = static_cast<int32_t>(symbols.size());

  // A heap of rank and position in one word: the lowest rank merges first, from the left.
  std::vector<uint64_t> candidates;
  candidates.reserve(2 * symbols.size());
  const auto offer = [&](int32_t at) {
    if (at < 0 || symbols[at].next == end) return;
    const int32_t rank = rank_slots_[rank_slot(symbols[at].id, symbols[symbols[at].next].id)];
    if (rank == kNone) return;
    candidates.push_back((static_cast<uint64_t>(rank) << 32) | static_cast<uint32_t>(at));
    std::push_heap(candidates.begin(), candidates.end(), std::greater<>());
  };
  for (int32_t at = 0; at < end; ++at) offer(at);

  while (!candidates.empty()) {
    std::pop_heap(candidates.begin(), candidates.end(), std::greater<>());
    const Merge& merge = merges_[candidates.back() >> 32];
    const auto at = static_cast<int32_t>(candidates.back());
    candidates.pop_back();
    Symbol& left = symbols[at];
    const bool stale =
        left.id != merge.left || left.next == end || symbols[left.next].id != merge.right;
    if (stale) continue;
    Symbol& right = symbols[left.next];
    left.id = merge.result;
    left.next = right.next;
    right.id = kNone;
    if (left.next != end) symbols[left.next].previous = at;
    offer(left.previous);
    offer(at);
  }
  for (int32_t at = 0; at != end; at = symbols[at].next) ids.push_back(symbols[at].id);
}

}  // namespace strait
