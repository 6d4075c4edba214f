#include "text/tokenizer.h"

#include <algorithm>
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
constexpr size_t kMaxRememberedPieces = size_t{1} << 15;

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
      if (token.normalized && nfc) token.text = normalize_nfc(MarkedText(token.text)).str();
      (token.normalized ? normalized_matcher : raw_matcher).add(token);
    }
  }

  bool is_special(int32_t id) const {
    const auto token = added.find(id);
    return token != added.end() && token->second.special;
  }

  void encode(const MarkedText& text, std::vector<int32_t>& ids) const {
    if (text.size() > kMaxTextBytes) fail("the text is larger than 1 GiB; split it");
    require_utf8(text.str(), "the text");
    cut_out(raw_matcher, text, ids, [&](MarkedText raw) {
      const MarkedText normalized = nfc ? normalize_nfc(raw) : std::move(raw);
      cut_out(normalized_matcher, normalized, ids,
              [&](const MarkedText& plain) { encode_plain(plain.str(), ids); });
    });
  }

  // Appends the added tokens in `text`, and leaves what is between them to `encode_between`.
  template <class Encode>
  static void cut_out(const AddedTokenMatcher& matcher, const MarkedText& text,
                      std::vector<int32_t>& ids, Encode encode_between) {
    for (size_t at = 0; at < text.size();) {
      const auto match = matcher.next(text, at);
      const size_t end = match ? match->begin : text.size();
      if (end > at) encode_between(text.substr(at, end - at));
      if (!match) return;
      ids.push_back(match->id);
      at = match->end;
    }
  }

  void encode_plain(std::string_view text, std::vector<int32_t>& ids) const {
    // Words repeat, so a piece that was merged before is copied from its range of `ids`.
    std::unordered_map<std::string_view, std::pair<size_t, size_t>> seen;
    split(text, 0, [&](std::string_view piece) {
      if (const auto earlier = seen.find(piece); earlier != seen.end()) {
        const auto [begin, end] = earlier->second;
        for (size_t at = begin; at < end; ++at) ids.push_back(ids[at]);
        return;
      }
      const size_t begin = ids.size();
      const int32_t whole = ignore_merges ? bpe.find(piece) : Bpe::kNone;
      if (whole != Bpe::kNone && !is_special(whole)) {
        ids.push_back(whole);
      } else {
        bpe.merge(piece, ids);
      }
      if (seen.size() < kMaxRememberedPieces) seen.try_emplace(piece, begin, ids.size());
    });
  }

  void split(std::string_view text, size_t stage,
             const std::function<void(std::string_view)>& visit) const {
    if (stage == patterns.size()) return visit(text);
    patterns[stage].split(text, [&](std::string_view piece) { split(piece, stage + 1, visit); });
  }

  Bpe bpe;
  std::vector<SplitPattern> patterns;
  std::unordered_map<int32_t, AddedToken> added;
  AddedTokenMatcher raw_matcher, normalized_matcher;
  std::vector<int32_t> prefix_ids, suffix_ids;
  int32_t size;
  bool nfc, ignore_merges;
};

Tokenizer::Tokenizer(const TokenizerSpec& spec) : tables_(std::make_shared<Tables>(spec)) {}

std::vector<int32_t> Tokenizer::encode(std::string_view text, bool add_special_tokens) const {
  if (!add_special_tokens) return encode(MarkedText(std::string(text)));
  std::vector<int32_t> ids = tables_->prefix_ids;
  tables_->encode(MarkedText(std::string(text)), ids);
  ids.insert(ids.end(), tables_->suffix_ids.begin(), tables_->suffix_ids.end());
  return ids;
}

std::vector<int32_t> Tokenizer::encode(const MarkedText& text) const {
  std::vector<int32_t> ids;
  tables_->encode(text, ids);
  return ids;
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

bool Tokenizer::is_special(int32_t id) const { return tables_->is_special(id); }

std::optional<int32_t> Tokenizer::find(std::string_view text) const {
  for (const auto& [id, token] : tables_->added) {
    if (token.text == text) return id;
  }
  const int32_t id = tables_->bpe.find(text);
  return id == Bpe::kNone ? std::nullopt : std::optional(id);
}

}  // namespace strait
