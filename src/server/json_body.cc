#include "server/json_body.h"

#include <boost/json/basic_parser_impl.hpp>
#include <boost/system/system_error.hpp>
#include <cmath>
#include <unordered_map>
#include <utility>
#include <vector>

#include "base/refusal.h"

// What the parser needs of <boost/json/src.hpp>, which would also build a second JSON library.
#include <boost/json/detail/charconv/impl/from_chars.ipp>
#include <boost/json/detail/impl/default_resource.ipp>
#include <boost/json/detail/impl/except.ipp>
#include <boost/json/detail/impl/shared_resource.ipp>
#include <boost/json/detail/impl/stack.ipp>
#include <boost/json/impl/error.ipp>

namespace strait::server {
namespace {

constexpr size_t kMaxDepth = 128;
constexpr size_t kMaxKeys = 4096;       // of one object, in which every lookup is a scan
constexpr size_t kMaxValues = 2000000;  // a million token ids fit

using Members = std::vector<std::pair<std::string, Json>>;

// Adding keys one by one would scan the object for each, and copy all its values when it grows.
Json to_object(Members& members) {
  Json json = Json::object();
  auto& object = json.get_ref<Json::object_t&>();
  object.reserve(members.size());
  constexpr size_t kWorthAnIndex = 16;
  if (members.size() < kWorthAnIndex) {
    for (auto& [key, value] : members) object[key] = std::move(value);
    return json;
  }
  std::unordered_map<std::string_view, Json*> places;
  for (auto& [key, value] : members) {
    Json*& place = places[key];
    if (place == nullptr) place = &object.emplace_back(key, nullptr).second;
    *place = std::move(value);
  }
  return json;
}

// Builds the document for Boost's parser, which scans a long prompt many times faster than
// nlohmann's.
class Builder {
 public:
  using Text = boost::json::string_view;
  using Code = boost::system::error_code&;
  static constexpr size_t max_object_size = SIZE_MAX, max_array_size = SIZE_MAX,
                          max_key_size = SIZE_MAX, max_string_size = SIZE_MAX;

  Json take() { return std::move(root_); }

  bool on_null(Code) { return add(nullptr); }
  bool on_bool(bool value, Code) { return add(value); }
  bool on_uint64(uint64_t value, Text, Code) { return add(value); }
  bool on_int64(int64_t value, Text, Code) {
    return value < 0 ? add(value) : add(static_cast<uint64_t>(value));  // as nlohmann's would
  }
  bool on_double(double value, Text, Code) {
    if (!std::isfinite(value)) refuse("a number is too large", "send a smaller one");
    return add(value);
  }

  bool on_string_part(Text part, size_t, Code) { return append(part); }
  bool on_string(Text last, size_t, Code) { return append(last) && add(std::exchange(text_, {})); }
  bool on_key_part(Text part, size_t, Code) { return append(part); }
  bool on_key(Text last, size_t, Code) {
    Container& object = open_.back();
    if (object.members.size() == kMaxKeys) {
      refuse(fmt::format("an object has more than {} keys", kMaxKeys), "send fewer");
    }
    append(last);
    object.members.emplace_back(std::exchange(text_, {}), nullptr);
    object.awaits_value = true;
    return true;
  }

  bool on_object_begin(Code) { return open(true); }
  bool on_array_begin(Code) { return open(false); }
  bool on_object_end(size_t, Code) { return close(to_object(open_.back().members)); }
  bool on_array_end(size_t, Code) { return close(std::move(open_.back().elements)); }

  bool on_document_begin(Code) { return true; }
  bool on_document_end(Code) { return true; }
  bool on_number_part(Text, Code) { return true; }
  bool on_comment_part(Text, Code) { return true; }
  bool on_comment(Text, Code) { return true; }

  [[noreturn]] void refuse(std::string_view fault, std::string_view advice) const {
    const std::string field = place();
    throw Refusal(Refusal::Kind::kInvalid,
                  fmt::format("{}{}{}; {}", fault, field.empty() ? "" : ", in ", field, advice),
                  field);
  }

 private:
  struct Container {
    bool is_object = false;
    bool awaits_value = false;
    Members members;
    Json::array_t elements;
  };

  bool append(Text part) {
    text_.append(part.data(), part.size());
    return true;
  }

  bool add(Json value) {
    if (++values_ > kMaxValues) {
      refuse(fmt::format("the body has more than {} JSON values", kMaxValues), "send fewer");
    }
    if (open_.empty()) {
      root_ = std::move(value);
    } else if (Container& parent = open_.back(); parent.is_object) {
      parent.members.back().second = std::move(value);
      parent.awaits_value = false;
    } else {
      parent.elements.push_back(std::move(value));
    }
    return true;
  }

  bool open(bool is_object) {
    if (open_.size() == kMaxDepth) {
      refuse(fmt::format("the body nests more than {} levels deep", kMaxDepth), "flatten it");
    }
    open_.push_back({is_object});
    return true;
  }

  bool close(Json value) {
    open_.pop_back();
    return add(std::move(value));
  }

  // Such as "messages[2].content", as far as it stays short.
  std::string place() const {
    constexpr size_t kMaxBytes = 120;
    std::string path;
    for (const Container& container : open_) {
      if (container.is_object && !container.awaits_value) break;
      const std::string step = container.is_object
                                   ? (path.empty() ? "" : ".") + container.members.back().first
                                   : fmt::format("[{}]", container.elements.size());
      if (path.size() + step.size() > kMaxBytes) break;
      path += step;
    }
    return path;
  }

  Json root_;
  std::string text_;  // of the string or key being read
  std::vector<Container> open_;
  size_t values_ = 0;
};

}  // namespace

Json parse_body(std::string_view text, std::string_view what) {
  if (text.empty()) fail("the request has no body; send a JSON object");
  boost::json::parse_options options;
  options.max_depth = kMaxDepth + 1;  // the builder refuses first, and says where
  options.numbers = boost::json::number_precision::precise;
  // JavaScript agents cut tool results inside a pair, and would send that half on every turn.
  options.allow_invalid_utf16 = true;
  boost::json::basic_parser<Builder> parser(options);

  boost::system::error_code error;
  size_t read = text.starts_with("\xEF\xBB\xBF") ? 3 : 0;
  read += parser.write_some(false, text.data() + read, text.size() - read, error);
  if (error || read < text.size()) {
    parser.handler().refuse(fmt::format("{} stops being UTF-8 JSON after byte {} ({})", what, read,
                                        error ? error.message() : "more follows its end"),
                            "correct it");
  }
  Json body = parser.handler().take();
  if (!body.is_object()) fail("{} is a JSON {}; send an object", what, body.type_name());
  return body;
}

}  // namespace strait::server
