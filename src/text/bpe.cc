#include "text/bpe.h"

#include <algorithm>
#include <bit>
#include <functional>
#include <span>
#include <unordered_map>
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
constexpr int32_t kPairsAhead = 64;
constexpr size_t kLongPieceBytes = 1 << 16;
constexpr uint32_t kEmptyIdSlot = UINT32_MAX;
constexpr uint64_t kEmptyRankSlot = UINT64_MAX;

size_t hash_of(std::string_view bytes) { return std::hash<std::string_view>()(bytes); }

// The highest bit of a slot stays clear, so that none is taken for empty.
uint32_t tag_of(size_t hash) { return hash >> (33 + kIdBits) << kIdBits; }
int32_t id_in(uint32_t slot) { return static_cast<int32_t>(slot & ((1U << kIdBits) - 1)); }

uint64_t pair_of(int32_t left, int32_t right) {
  return (static_cast<uint64_t>(left) << kIdBits) | static_cast<uint64_t>(right);
}

uint64_t hash_of(uint64_t pair) { return pair * 0x9E3779B97F4A7C15; }

size_t home_of(uint64_t pair) { return hash_of(pair) >> 36; }

// Where the Bloom filter keeps a pair: three bits of one word.
size_t filter_word(uint64_t hash, size_t words) { return (hash >> 44) & (words - 1); }
uint64_t filter_bits(uint64_t hash) {
  const auto bit = [&](int shift) { return uint64_t{1} << ((hash >> shift) & 63); };
  return bit(26) | bit(32) | bit(38);
}

uint64_t tree_entry(uint64_t rank, uint32_t at) { return rank << 32 | at; }

size_t slots_for(size_t keys) { return std::bit_ceil(2 * keys + 1); }

template <class Slot, class Matches>
size_t probe(const std::vector<Slot>& slots, Slot empty, size_t hash, Matches matches) {
  const size_t mask = slots.size() - 1;
  size_t slot = hash & mask;
  while (slots[slot] != empty && !matches(slots[slot])) slot = (slot + 1) & mask;
  return slot;
}

}  // namespace

// By part of a character, and then by kind of byte, the lowest rank at which it joins what lies
// beyond the character's edge.
struct Bpe::EarliestMerges {
  class Side {
   public:
    void note(int32_t token, char neighbour, uint32_t rank) {
      const auto [entry, is_new] = ranks_.try_emplace(token);
      if (is_new) entry->second.fill(kNoRank);
      uint32_t& earliest = entry->second[kind_of(neighbour)];
      earliest = std::min(earliest, rank);
    }

    // The kinds that the token joins at this rank or sooner.
    uint32_t joined_by(int32_t token, uint32_t rank) const {
      const auto entry = ranks_.find(token);
      uint32_t kinds = 0;
      for (int kind = 0; entry != ranks_.end() && kind < kByteKinds; ++kind) {
        kinds |= uint32_t{entry->second[kind] <= rank} << kind;
      }
      return kinds;
    }

   private:
    std::unordered_map<int32_t, std::array<uint32_t, kByteKinds>> ranks_;
  };

  Side after, before;
};

Bpe::Bpe(const std::vector<std::string>& tokens, const std::vector<std::string>& merges)
    : id_slots_(slots_for(tokens.size()), kEmptyIdSlot),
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
    const size_t hash = hash_of(bytes(id));
    if (in_alphabet && !token.empty()) id_slots_[id_slot(bytes(id), hash)] = tag_of(hash) | id;
  }
  bytes_.shrink_to_fit();
  for (int byte = 0; byte < 256; ++byte) {
    byte_ids_[byte] = find(std::string(1, static_cast<char>(byte)));
  }
  has_all_bytes_ = std::ranges::count(byte_ids_, kNone) == 0;

  merged_ids_.reserve(merges.size());
  EarliestMerges earliest;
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
    if (!is_ascii(both[cut]) && both.size() - cut <= 3)
      earliest.after.note(right, both[cut - 1], rank);
    if (!is_ascii(both[cut - 1]) && cut <= 3) earliest.before.note(left, both[cut], rank);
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
  Character character{};
  character.safe_after = character.safe_before = (1U << kByteKinds) - 1;
  for (uint32_t latest = 0;;) {
    size_t at = 0;
    if (symbols.size() > 1) {
      at = symbols.size() == 3 && rank(symbols[1], symbols[2]) < rank(symbols[0], symbols[1]);
      latest = std::max(latest, rank(symbols[at], symbols[at + 1]));
    }
    if (latest == kNoRank) return {};
    character.safe_after &= ~earliest.after.joined_by(symbols.front(), latest);
    character.safe_before &= ~earliest.before.joined_by(symbols.back(), latest);
    character.id = symbols[0];
    if (symbols.size() == 1) return character;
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

int32_t Bpe::find(std::string_view bytes) const {
  const uint32_t slot = id_slots_[id_slot(bytes, hash_of(bytes))];
  return slot == kEmptyIdSlot ? kNone : id_in(slot);
}

size_t Bpe::id_slot(std::string_view key, size_t hash) const {
  return probe(id_slots_, kEmptyIdSlot, hash, [&](uint32_t slot) {
    return slot - id_in(slot) == tag_of(hash) && bytes(id_in(slot)) == key;
  });
}

inline size_t Bpe::rank_slot(uint64_t pair) const {
  return probe(rank_slots_, kEmptyRankSlot, home_of(pair),
               [&](uint64_t slot) { return slot >> kRankBits == pair; });
}

inline bool Bpe::may_merge(uint64_t pair) const {
  const uint64_t bits = filter_bits(hash_of(pair));
  return (pair_filter_[filter_word(hash_of(pair), pair_filter_.size())] & bits) == bits;
}

inline uint32_t Bpe::rank(int32_t left, int32_t right) const {
  if ((left | right) < kLowIds) return low_ranks_[left * kLowIds + right];
  const uint64_t pair = pair_of(left, right);
  if (!may_merge(pair)) return kNoRank;
  const uint32_t found = rank_slots_[rank_slot(pair)] & kNoRank;
  __builtin_prefetch(merged_ids_.data() + std::min<size_t>(found, merged_ids_.size()));
  return found;
}

// With no branch, which would be mispredicted half of the time.
[[gnu::always_inline]] inline void Bpe::prefetch_rank(int32_t left, int32_t right) const {
  const uint64_t pair = pair_of(left, right);
  __builtin_prefetch(&rank_slots_[(home_of(pair) & (rank_slots_.size() - 1)) * may_merge(pair)], 0,
                     0);
}

int32_t Bpe::first_symbols(std::string_view piece, Symbol* symbols) const {
  int32_t count = 0;
  // Otherwise a character's neighbours may not be the bytes beside it.
  const bool whole_characters =
      has_all_bytes_ ||
      std::ranges::none_of(piece, [&](unsigned char byte) { return byte_ids_[byte] == kNone; });
  for (size_t at = 0; at < piece.size();) {
    int32_t id = byte_id(piece[at]);
    size_t length = 1;
    if (!is_ascii(piece[at]) && !is_continuation_byte(piece[at]) && whole_characters) {
      const CodePoint point = code_point_at(piece, at);
      const Character whole =
          point.length < 4 && point.value > 0 ? characters_[point.value] : Character();
      // At an end of the piece any kind will do, as long as the character is a token.
      const size_t end = at + point.length;
      const bool safe_after = at == 0 || (whole.safe_after >> kind_of(piece[at - 1]) & 1) != 0;
      const uint32_t next_kinds = end == piece.size() ? ~0U : 1U << kind_of(piece[end]);
      if (safe_after && (whole.safe_before & next_kinds) != 0) {
        id = static_cast<int32_t>(whole.id);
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

void Bpe::Merger::add(std::string_view text) {
  const int32_t whole = bpe_.find(text);
  if (whole != kNone && bpe_.merges_whole_[whole].load(std::memory_order_relaxed)) {
    return ids_.push_back(whole);
  }
  Piece& piece = pieces_[count_];
  if (piece.symbols.size() <= text.size()) {
    piece.symbols.resize(text.size() + 1);
    piece.tree.resize(2 * text.size());
  }
  piece.size = bpe_.first_symbols(text, piece.symbols.data());
  if (piece.size == 0) return;
  piece.whole = whole;
  piece.place = ids_.size();
  ids_.resize(piece.place + piece.size, kNone);
  for (int32_t at = 1; at < std::min(piece.size, kPairsAhead); ++at) {
    bpe_.prefetch_rank(piece.symbols[at - 1].id, piece.symbols[at].id);
  }
  // So that only one long piece at a time holds memory.
  if (++count_ == pieces_.size() || text.size() > kLongPieceBytes) {
    finish();
    if (text.size() > kLongPieceBytes) piece = {};
  }
}

void Bpe::Merger::finish() {
  std::array<Piece*, std::tuple_size_v<decltype(pieces_)>> open{};
  size_t left = 0;
  const auto take_turn = [&](Piece& piece) {
    if (!merge_once(piece)) return write(piece);
    open[left++] = &piece;
  };
  for (Piece& piece : std::span(pieces_).first(count_)) rank_all(piece);
  for (Piece& piece : std::span(pieces_).first(std::exchange(count_, 0))) take_turn(piece);
  while (left > 0) {
    for (Piece* piece : std::span(open).first(std::exchange(left, 0))) {
      const int32_t previous = piece->symbols[piece->merged].previous;
      if (previous >= 0) piece->set_rank(previous, rank_after(*piece, previous));
      piece->set_rank(piece->merged, rank_after(*piece, piece->merged));
      take_turn(*piece);
    }
  }
}

inline void Bpe::Merger::Piece::set_rank(int32_t at, uint32_t rank) {
  uint64_t* const nodes = tree.data();
  uint64_t least = tree_entry(rank, at);
  size_t node = size_t{0} + size + at;
  if (nodes[node] == least) return;
  for (; node > 1; node /= 2) {
    nodes[node] = least;
    least = std::min(least, nodes[node ^ 1]);
  }
  nodes[node] = least;
}

inline uint32_t Bpe::Merger::rank_after(const Piece& piece, int32_t at) const {
  const Symbol& symbol = piece.symbols[at];
  return symbol.next == piece.size ? kNoRank : bpe_.rank(symbol.id, piece.symbols[symbol.next].id);
}

void Bpe::Merger::rank_all(Piece& piece) const {
  uint64_t* const tree = piece.tree.data();
  const auto leaves = static_cast<size_t>(piece.size);
  for (int32_t at = 0; at < piece.size; ++at)
    tree[leaves + at] = tree_entry(rank_after(piece, at), at);
  for (size_t node = leaves - 1; node > 0; --node) {
    tree[node] = std::min(tree[2 * node], tree[2 * node + 1]);
  }
}

bool Bpe::Merger::merge_once(Piece& piece) const {
  const uint64_t root = piece.tree[1];
  if (root >> 32 == kNoRank) return false;
  Symbol* const symbols = piece.symbols.data();
  piece.merged = static_cast<int32_t>(root);
  auto& [id, previous, next] = symbols[piece.merged];
  piece.set_rank(next, kNoRank);
  id = bpe_.merged_ids_[root >> 32];
  next = symbols[next].next;
  symbols[next].previous = piece.merged;
  if (previous >= 0) bpe_.prefetch_rank(symbols[previous].id, id);
  if (next != piece.size) bpe_.prefetch_rank(id, symbols[next].id);
  return true;
}

void Bpe::Merger::write(const Piece& piece) {
  const Symbol* const symbols = piece.symbols.data();
  int32_t* id = &ids_[piece.place];
  for (int32_t at = 0; at != piece.size; at = symbols[at].next) *id++ = symbols[at].id;
  if (symbols[0].next == piece.size && symbols[0].id == piece.whole) {
    bpe_.merges_whole_[piece.whole].store(true, std::memory_order_relaxed);
  }
}

}  // namespace strait
