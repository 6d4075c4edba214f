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
constexpr int32_t kLowIds = 256;
constexpr int kRankBits = 22;
constexpr uint32_t kNoRank = (1U << kRankBits) - 1;
constexpr uint64_t kEmptyRankSlot = UINT64_MAX;

uint64_t pair_of(int32_t left, int32_t right) {
  return (static_cast<uint64_t>(left) << kIdBits) | static_cast<uint64_t>(right);
}

uint64_t hash_of(uint64_t pair) { return pair * 0x9E3779B97F4A7C15; }

// Where the Bloom filter keeps a pair: three bits of one word.
size_t filter_word(uint64_t hash, size_t words) { return (hash >> 44) & (words - 1); }
uint64_t filter_bits(uint64_t hash) {
  const auto bit = [&](int shift) { return uint64_t{1} << ((hash >> shift) & 63); };
  return bit(26) | bit(32) | bit(38);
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

// By token, the lowest rank at which it joins what lies beyond a character's edge.
struct Bpe::EarliestMerges {
  explicit EarliestMerges(size_t tokens)
      : after_ascii(tokens, kNoRank), after_other(tokens, kNoRank), before_any(tokens, kNoRank) {}

  std::vector<uint32_t> after_ascii, after_other, before_any;
};

Bpe::Bpe(const std::vector<std::string>& tokens, const std::vector<std::string>& merges)
    : id_slots_(slots_for(tokens.size()), kNone),
      rank_slots_(slots_for(merges.size()), kEmptyRankSlot),
      pair_filter_(std::bit_ceil(merges.size() / 8)),
      low_ranks_(kLowIds * kLowIds, kNoRank),
      merges_whole_(tokens.size()),
      characters_(0x10000) {
  if (tokens.size() > size_t{1} << kIdBits || merges.size() >= kNoRank) {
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
  EarliestMerges earliest(tokens.size());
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
    const auto rank = static_cast<uint32_t>(merged_ids_.size());
    rank_slots_[rank_slot(pair)] = (pair << kRankBits) | rank;
    pair_filter_[filter_word(hash_of(pair), pair_filter_.size())] |= filter_bits(hash_of(pair));
    if (left < kLowIds && right < kLowIds) low_ranks_[left * kLowIds + right] = rank;
    merged_ids_.push_back(merged);
    if (is_continuation_byte(both[cut])) continue;
    uint32_t& after =
        (is_ascii(both[cut - 1]) ? earliest.after_ascii : earliest.after_other)[right];
    after = std::min(after, rank);
    earliest.before_any[left] = std::min(earliest.before_any[left], rank);
  }
  for (int32_t id = 0; id < size(); ++id) {
    const std::string_view text = bytes(id);
    if (text.size() != 2 && text.size() != 3) continue;
    const CodePoint point = code_point_at(text, 0);
    if (point.length == text.size()) characters_[point.value] = analyse_character(text, earliest);
  }
}

// While a merge is open inside the character, none of a higher rank is made anywhere. So it is
// enough that each symbol at its edges is gone before the earliest merge that could take it.
Bpe::Character Bpe::analyse_character(std::string_view text, const EarliestMerges& earliest) const {
  std::vector<int32_t> symbols;
  for (const unsigned char byte : text) symbols.push_back(byte_ids_[byte]);
  if (std::ranges::count(symbols, kNone) > 0) return {};
  bool after_ascii = true;
  bool after_other = true;
  for (uint32_t latest = 0;;) {
    size_t at = 0;
    if (symbols.size() > 1) {
      at = symbols.size() == 3 && rank(symbols[1], symbols[2]) < rank(symbols[0], symbols[1]);
      latest = std::max(latest, rank(symbols[at], symbols[at + 1]));
    }
    if (earliest.before_any[symbols.back()] <= latest) return {};
    after_ascii &= earliest.after_ascii[symbols.front()] > latest;
    after_other &= earliest.after_other[symbols.front()] > latest;
    if (symbols.size() == 1) {
      return {after_ascii ? symbols[0] : kNone, after_other ? symbols[0] : kNone};
    }
    symbols[at] = merged_ids_[rank(symbols[at], symbols[at + 1])];
    symbols.erase(symbols.begin() + at + 1);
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
  return probe(rank_slots_, kEmptyRankSlot, hash_of(pair) >> 36,
               [&](uint64_t slot) { return slot >> kRankBits == pair; });
}

uint32_t Bpe::rank(int32_t left, int32_t right) const {
  if ((left | right) < kLowIds) return low_ranks_[left * kLowIds + right];
  const uint64_t pair = pair_of(left, right);
  const uint64_t bits = filter_bits(hash_of(pair));
  if ((pair_filter_[filter_word(hash_of(pair), pair_filter_.size())] & bits) != bits)
    return kNoRank;
  return rank_slots_[rank_slot(pair)] & kNoRank;
}

int32_t Bpe::first_symbols(std::string_view piece, Workspace::Symbol* symbols) const {
  int32_t count = 0;
  // Otherwise a character's neighbours may not be the bytes beside it.
  const bool whole_characters =
      std::ranges::none_of(piece, [&](unsigned char byte) { return byte_ids_[byte] == kNone; });
  for (size_t at = 0; at < piece.size();) {
    int32_t id = byte_id(piece[at]);
    size_t length = 1;
    if (!is_ascii(piece[at]) && !is_continuation_byte(piece[at]) && whole_characters) {
      const CodePoint point = code_point_at(piece, at);
      const Character whole =
          point.length < 4 && point.value > 0 ? characters_[point.value] : Character();
      const int32_t token =
          at > 0 && is_ascii(piece[at - 1]) ? whole.after_ascii : whole.after_other;
      if (token != kNone) {
        id = token;
        length = point.length;
      }
    }
    at += length;
    // As in `tokenizers`, a byte that has no token is dropped.
    if (id == kNone) continue;
    symbols[count] = {id, count - 1, count + 1};
    ++count;
  }
  return count;
}

void Bpe::merge(std::string_view piece, std::vector<int32_t>& ids, Workspace& workspace) const {
  const int32_t whole = find(piece);
  if (whole != kNone && merges_whole_[whole].load(std::memory_order_relaxed)) {
    return ids.push_back(whole);
  }
  const size_t before = ids.size();
  merge_symbols(piece, ids, workspace);
  if (ids.size() == before + 1 && ids.back() == whole) {
    merges_whole_[whole].store(true, std::memory_order_relaxed);
  }
}

void Bpe::merge_symbols(std::string_view piece, std::vector<int32_t>& ids,
                        Workspace& workspace) const {
  // A leaf holds the rank of a symbol's merge with the next, then its position; a node holds the
  // lesser of its two children. So the root is the merge of lowest rank, from the left.
  const auto entry = [](uint64_t rank, uint32_t at) { return (rank << 32) | at; };
  if (workspace.symbols.size() <= piece.size()) {
    workspace.symbols.resize(piece.size() + 1);
    workspace.tournament.resize(2 * piece.size());
  }
  Workspace::Symbol* const symbols = workspace.symbols.data();
  uint64_t* const tree = workspace.tournament.data();
  const int32_t end = first_symbols(piece, symbols);
  if (end == 0) return;
  const auto leaves = static_cast<size_t>(end);
  for (int32_t at = 0; at < end; ++at) {
    tree[leaves + at] =
        entry(at + 1 < end ? rank(symbols[at].id, symbols[at + 1].id) : kNoRank, at);
  }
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
