#include "text/tokenizer.h"

#include <algorithm>
#include <bit>
#include <forward_list>
#include <unordered_map>
#include <utility>

#include "base/error.h"
#include "text/added_token_matcher.h"
#include "text/bpe.h"
#include "text/detokenizer.h"
#include "text/split_pattern.h"
#include "text/unicode.h"

namespace strait {
namespace {

constexpr size_t kMaxTextBytes = size_t{1} << 30;
constexpr size_t kMaxRememberedPieces = size_t{1} << 14;

}  // namespace

struct Tokenizer::Tables {
  explicit Tables(const TokenizerSpec& spec)
      : bpe(spec.tokens, spec.merges),
        patterns(spec.split_patterns.begin(), spec.split_patterns.end()),
        prefix_ids(spec.prefix_ids),
        suffix_ids(spec.suffix_ids),
        size(bpe.size()),
        nfc(spec.nfc),
        ignore_merges(spec.ignore_merges) {
    for (AddedToken token : spec.added_tokens) {
      require_utf8(token.text, "an added token");
      added[token.id] = token;
      size = std::max(size, token.id + 1);
      if (token.normalized && nfc) {
        const auto normal = normalize_nfc(MarkedText(token.text), 0, token.text.size());
        if (normal) token.text = normal->str();
      }
      (token.normalized ? normalized_matcher : raw_matcher).add(token);
    }
  }

  bool is_special(int32_t id) const {
    const auto token = added.find(id);
    return token != added.end() && token->second.special;
  }

  Bpe bpe;
  std::vector<SplitPattern> patterns;
  std::unordered_map<int32_t, AddedToken> added;
  AddedTokenMatcher raw_matcher, normalized_matcher;
  std::vector<int32_t> prefix_ids, suffix_ids;
  int32_t size;
  bool nfc, ignore_merges;
};

// The tokens of one text while they are found.
class Tokenizer::Encoding {
 public:
  Encoding(const Tables& tables, size_t bytes)
      : tables_(tables), remembered_(std::min(std::bit_ceil(bytes / 8), kMaxRememberedPieces)) {}

  std::vector<int32_t> run(const MarkedText& text, std::span<size_t> places) && {
    auto place = places.begin();
    const auto pass_places = [&](size_t offset) {
      for (; place != places.end() && *place <= offset; ++place) *place = ids_.size();
    };
    for (size_t at = 0; at < text.size();) {
      const auto match = tables_.raw_matcher.next(text, at, text.size());
      const size_t end = match ? match->begin : text.size();
      pass_places(at);
      const size_t first = ids_.size();
      add_raw(text, at, end);
      for (; place != places.end() && *place < end; ++place) {
        Encoding part(tables_, *place - at);
        part.add_raw(text, at, *place);
        *place = std::mismatch(ids_.begin() + first, ids_.end(), part.ids_.begin(), part.ids_.end())
                     .first -
                 ids_.begin();
      }
      if (!match) break;
      pass_places(match->end - 1);
      ids_.push_back(match->id);
      at = match->end;
    }
    pass_places(SIZE_MAX);
    return std::move(ids_);
  }

 private:
  // A piece that was merged before, and its range of padded_.
  struct Remembered {
    std::string_view piece;
    uint32_t begin = 0, end = 0;
  };

  // A range without any of the added tokens that are matched before normalisation.
  void add_raw(const MarkedText& text, size_t begin, size_t end) {
    const size_t first = padded_.size();
    if (auto changed = tables_.nfc ? normalize_nfc(text, begin, end) : std::nullopt) {
      const MarkedText& normal = normalized_.emplace_front(std::move(*changed));
      add_normalized(normal, 0, normal.size());
    } else {
      add_normalized(text, begin, end);
    }
    merger_.finish();
    std::remove_copy(padded_.begin() + first, padded_.end(), std::back_inserter(ids_), Bpe::kNone);
  }

  void add_normalized(const MarkedText& text, size_t at, size_t end) {
    while (at < end) {
      const auto match = tables_.normalized_matcher.next(text, at, end);
      const size_t plain = (match ? match->begin : end) - at;
      if (plain > 0) split(std::string_view(text.str()).substr(at, plain), 0);
      if (!match) return;
      padded_.push_back(match->id);
      at = match->end;
    }
  }

  void split(std::string_view text, size_t stage) {
    if (stage == tables_.patterns.size()) return add_piece(text);
    tables_.patterns[stage].split(
        text, [this, stage](std::string_view piece) { split(piece, stage + 1); });
  }

  void add_piece(std::string_view piece) {
    if (const int32_t id = tables_.bpe.byte_id(piece[0]); piece.size() == 1 && id != Bpe::kNone) {
      return padded_.push_back(id);
    }
    Remembered& earlier =
        remembered_[std::hash<std::string_view>()(piece) & (remembered_.size() - 1)];
    const auto begin = static_cast<uint32_t>(padded_.size());
    if (earlier.piece == piece) {
      if (merger_.is_pending(earlier.begin)) merger_.finish();
      for (size_t at = earlier.begin; at < earlier.end && padded_[at] != Bpe::kNone; ++at) {
        padded_.push_back(padded_[at]);
      }
      return;
    }
    if (const int32_t whole = tables_.ignore_merges ? tables_.bpe.find(piece) : Bpe::kNone;
        whole != Bpe::kNone && !tables_.is_special(whole)) {
      padded_.push_back(whole);
    } else {
      merger_.add(piece);
    }
    earlier = {piece, begin, static_cast<uint32_t>(padded_.size())};
  }

  const Tables& tables_;
  std::vector<int32_t> ids_;
  std::vector<int32_t> padded_;         // the tokens of all raw ranges, as the merger leaves them
  std::vector<Remembered> remembered_;  // by hash: words repeat
  std::forward_list<MarkedText> normalized_;  // kept, since remembered pieces point into them
  Bpe::Merger merger_{tables_.bpe, padded_};
};

Tokenizer::Tokenizer(const TokenizerSpec& spec) : tables_(std::make_shared<Tables>(spec)) {}

std::vector<int32_t> Tokenizer::encode(std::string_view text, bool add_special_tokens) const {
  std::vector<int32_t> ids = encode(MarkedText(std::string(text)));
  if (add_special_tokens) {
    ids.insert(ids.begin(), tables_->prefix_ids.begin(), tables_->prefix_ids.end());
    ids.insert(ids.end(), tables_->suffix_ids.begin(), tables_->suffix_ids.end());
  }
  return ids;
}

std::vector<int32_t> Tokenizer::encode(const MarkedText& text, std::span<size_t> places) const {
  if (text.size() > kMaxTextBytes) fail("the text is larger than 1 GiB; split it");
  require_utf8(text.str(), "the text");
  return Encoding(*tables_, text.size()).run(text, places);
}

std::string Tokenizer::decode(std::span<const int32_t> ids, bool skip_special) const {
  Detokenizer detokenizer(*this, skip_special);
  std::string text;
  for (const int32_t id : ids) text += detokenizer.push(id);
  return text + detokenizer.finish();
}

int32_t Tokenizer::size() const { return tables_->size; }

std::string_view Tokenizer::token_bytes(int32_t id) const {
  if (const auto token = tables_->added.find(id); token != tables_->added.end()) {
    return token->second.text;
  }
  return id >= 0 && id < tables_->bpe.size() ? tables_->bpe.bytes(id) : std::string_view();
}

std::string Tokenizer::token_name(int32_t id) const {
  const std::string_view bytes = token_bytes(id);
  return bytes.empty() || tables_->added.contains(id) ? std::string(bytes) : tables_->bpe.name(id);
}

bool Tokenizer::is_special(int32_t id) const { return tables_->is_special(id); }

std::optional<int32_t> Tokenizer::find(std::string_view text) const {
  for (const auto& [id, token] : tables_->added) {
    if (token.text == text) return id;
  }
  const int32_t id = tables_->bpe.find(text);
  return id == Bpe::kNone ? std::nullopt : std::optional(id);
}

}  // namespace strait
