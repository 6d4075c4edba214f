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

constexpr int kIdBits = 21;
constexpr int kRankBits = 22;
constexpr uint32_t kNoRank = (1U << kRankBits) - 1;
constexpr uint64_t kEmptyRankSlot = UINT64_MAX;

uint64_t pair_of(int32_t left, int32_t right) {
  return (static_cast<uint64_t>(left) << kIdBits) | static_cast<uint64_t>(right);
}

size_t slots_for(size_t keys) { return std::bit_ceil(2 * keys + 1); }

template <class Slot, class Matches>
size_t probe(const std::vector<Slot>& slots, Slot empty, size_t hash, Matches matches) {
  const size_t mask = slots.size() - 1;
  size_t slot = hash & mask;
  while (slots[slot] != empty && !matches(slots[slot])) slot = (slot + 1) & mask;
  return slot;
}

}  // namespace

Bpe::Bpe(const std::vector<std::string>& tokens, const std::vector<std::string>& merges)
    : id_slots_(slots_for(tokens.size()), kNone),
      rank_slots_(slots_for(merges.size()), kEmptyRankSlot) {
  if (tokens.size() >= size_t{1} << kIdBits || merges.size() >= kNoRank) {
    fail("the tokenizer has {} tokens and {} merges, too many to be a model's; download it again",
         tokens.size(), merges.size());
  }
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

  merged_ids_.reserve(merges.size());
  std::string joined;
  for (const std::string_view text : merges) {
    const size_t space = text.find(' ');
    joined.clear();
    append_bytes(text.substr(0, space), joined);
    const size_t cut = joined.size();
    if (space != std::string_view::npos) append_bytes(text.substr(space + 1), joined);
    const std::string_view both = joined;
    const int32_t left = find(both.substr(0, cut));
    const int32_t right = find(both.substr(cut));
    const int32_t merged = find(both);
    if (left == kNone || right == kNone || merged == kNone) {
      fail("the tokenizer's merge {:?} names a token that it lacks; download the model again",
           text);
    }
    const uint64_t pair = pair_of(left, right);
    rank_slots_[rank_slot(pair)] = (pair << kRankBits) | merged_ids_.size();
    merged_ids_.push_back(merged);
  }
  for (const int32_t left : byte_ids_) {
    for (const int32_t right : byte_ids_) {
      byte_pair_ranks_.push_back(left == kNone || right == kNone ? kNoRank : rank(left, right));
    }
  }
}

std::string Bpe::name(int32_t id) const {
  if (find(bytes(id)) != id) return std::string(bytes(id));
  std::string letters;
  for (const unsigned char byte : bytes(id)) {
    letters += to_utf8(std::ranges::find(kByteOfLetter, byte) - kByteOfLetter.begin());
  }
  return letters;
}

size_t Bpe::id_slot(std::string_view key) const {
  return probe(id_slots_, kNone, std::hash<std::string_view>()(key),
               [&](int32_t id) { return bytes(id) == key; });
}

size_t Bpe::rank_slot(uint64_t pair) const {
  return probe(rank_slots_, kEmptyRankSlot, (pair * 0x9E3779B97F4A7C15) >> 36,
               [&](uint64_t slot) { return slot >> kRankBits == pair; });
}

uint32_t Bpe::rank(int32_t left, int32_t right) const {
  return rank_slots_[rank_slot(pair_of(left, right))] & kNoRank;
}

void Bpe::merge(std::string_view piece, std::vector<int32_t>& ids, Workspace& workspace) const {
  // A leaf holds the rank of a symbol's merge with the next, then its position; a node holds the
  // lesser of its two children. So the root is the merge of lowest rank, from the left.
  const auto entry = [](uint64_t rank, uint32_t at) { return (rank << 32) | at; };
  const size_t leaves = piece.size();
  if (workspace.symbols.size() <= leaves) {
    workspace.symbols.resize(leaves + 1);
    workspace.tournament.resize(2 * leaves + 2);
  }
  Workspace::Symbol* const symbols = workspace.symbols.data();
  uint64_t* const tree = workspace.tournament.data();
  std::fill_n(tree + leaves, leaves, entry(kNoRank, 0));

  int32_t end = 0;
  unsigned char before = 0;
  for (const unsigned char byte : piece) {
    // As in `tokenizers`, a byte that has no token is dropped.
    if (byte_ids_[byte] == kNone) continue;
    if (end > 0) tree[leaves + end - 1] = entry(byte_pair_ranks_[before * 256 + byte], end - 1);
    symbols[end] = {byte_ids_[byte], end - 1, end + 1};
    before = byte;
    ++end;
  }
  if (end == 0) return;
  for (size_t node = leaves - 1; node > 0; --node) {
    tree[node] = std::min(tree[2 * node], tree[2 * node + 1]);
  }

  const auto set_rank = [&](int32_t at, uint32_t rank) {
    uint64_t least = entry(rank, at);
    size_t node = leaves + at;
    for (; node > 1; node /= 2) {
      tree[node] = least;
      least = std::min(least, tree[node ^ 1]);
    }
    tree[node] = least;
  };
  while (tree[1] >> 32 != kNoRank) {
    const auto at = static_cast<int32_t>(tree[1]);
    auto& [id, previous, next] = symbols[at];
    const int32_t absorbed = next;
    id = merged_ids_[tree[1] >> 32];
    next = symbols[absorbed].next;
    symbols[next].previous = at;
    const uint32_t with_previous = previous < 0 ? kNoRank : rank(symbols[previous].id, id);
    const uint32_t with_next = next == end ? kNoRank : rank(id, symbols[next].id);
    set_rank(absorbed, kNoRank);
    if (previous >= 0) set_rank(previous, with_previous);
    set_rank(at, with_next);
  }
  for (int32_t at = 0; at != end; at = symbols[at].next) ids.push_back(symbols[at].id);
}

}  // namespace strait
