#include "server/json_body.h"

#include <unordered_map>
#include <utility>
#include <vector>

#include "base/refusal.h"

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

// A SAX handler that builds the document.
class Builder {
 public:
  Json take() { return std::move(root_); }

  bool null() { return add(nullptr); }
  bool boolean(bool value) { return add(value); }
  bool number_integer(int64_t value) { return add(value); }
  bool number_unsigned(uint64_t value) { return add(value); }
  bool number_float(double value, const std::string&) { return add(value); }
  bool string(std::string& value) { return add(value); }
  bool binary(Json::binary_t&) { return false; }
  bool start_object(size_t) { return open(true); }
  bool start_array(size_t) { return open(false); }
  bool end_object() { return close(to_object(open_.back().members)); }
  bool end_array() { return close(std::move(open_.back().elements)); }

  bool key(std::string& name) {
    Container& object = open_.back();
    if (object.members.size() == kMaxKeys) {
      refuse(fmt::format("an object has more than {} keys", kMaxKeys), "send fewer");
    }
    object.members.emplace_back(name, nullptr);
    object.awaits_value = true;
    return true;
  }

  bool parse_error(size_t offset, const std::string&, const Json::exception& error) {
    // The library's message goes on to show the input, which may be long and not UTF-8.
    std::string_view cause = error.what();
    cause = cause.substr(0, cause.find("; last read"));
    const size_t dash = cause.find(" - ");
    cause = dash == std::string_view::npos ? "a number is too large" : cause.substr(dash + 3);
    refuse(fmt::format("the body stops being UTF-8 JSON at byte {}", offset), cause);
  }

 private:
  struct Container {
    bool is_object = false;
    bool awaits_value = false;
    Members members;
    Json::array_t elements;
  };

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

  [[noreturn]] void refuse(std::string_view fault, std::string_view advice) const {
    const std::string field = place();
    throw Refusal(Refusal::Kind::kInvalid,
                  fmt::format("{}{}{}; {}", fault, field.empty() ? "" : ", in ", field, advice),
                  field);
  }

  Json root_;
  std::vector<Container> open_;
  size_t values_ = 0;
};

}  // namespace

Json parse_body(std::string_view text) {
  if (text.empty()) fail("the request has no body; send a JSON object");
  Builder builder;
  Json::sax_parse(text.data(), text.data() + text.size(), &builder);
  Json body = builder.take();
  if (!body.is_object()) fail("the body is a JSON {}; send an object", body.type_name());
  return body;
}

}  // namespace strait::server
