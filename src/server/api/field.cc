#include "server/api/field.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "base/quote.h"

namespace strait::server {
namespace {

std::string describe(const Json* value) {
  if (!value) return "missing";
  if (value->is_string()) return quote(value->get_ref<const std::string&>());
  if (value->is_array()) return value->empty() ? "an empty list" : "a list";
  if (value->is_object()) return "an object";
  return value->dump();
}

// Some clients write every number with a fraction, so 5.0 counts.
std::optional<double> whole_number(const Json& value) {
  if (!value.is_number()) return std::nullopt;
  const auto number = value.get<double>();
  if (std::floor(number) != number) return std::nullopt;
  return number;
}

}  // namespace

Field Field::required() const {
  if (!value_) refuse("is missing; add it to the request");
  return *this;
}

Field Field::operator[](std::string_view key) const {
  Json* member = nullptr;
  if (value_) {
    if (!value_->is_object()) expect("an object");
    if (const auto found = value_->find(key); found != value_->end()) member = &*found;
  }
  return {member, path_.empty() ? std::string(key) : fmt::format("{}.{}", path_, key)};
}

Field Field::item(size_t index) const {
  return {&(*value_)[index], fmt::format("{}[{}]", path_, index)};
}

std::vector<Field> Field::items() const {
  std::vector<Field> items;
  if (!value_) return items;
  if (!value_->is_array()) expect("a list");
  items.reserve(value_->size());
  for (size_t index = 0; index < value_->size(); ++index) {
    if (!items.emplace_back(item(index))) items.back().refuse("is null; take it out of the list");
  }
  return items;
}

std::optional<bool> Field::flag() const {
  if (!value_) return std::nullopt;
  if (!value_->is_boolean()) expect("true or false");
  return value_->get<bool>();
}

std::optional<int> Field::integer(int low, int high) const {
  if (!value_) return std::nullopt;
  if (const auto number = whole_number(*value_)) {
    const auto nearest = static_cast<int>(std::clamp<double>(*number, INT_MIN, INT_MAX));
    if (nearest >= low && nearest <= high) return nearest;
  }
  if (high != INT_MAX) expect(fmt::format("an integer from {} to {}", low, high));
  expect(low == INT_MIN ? "an integer" : fmt::format("an integer of {} or more", low));
}

std::optional<float> Field::number(double low, double high) const {
  if (!value_) return std::nullopt;
  if (!value_->is_number() || value_->get<double>() < low || value_->get<double>() > high) {
    expect(fmt::format("a number from {} to {}", low, high));
  }
  return value_->get<float>();
}

std::optional<std::string_view> Field::view() const {
  if (!value_) return std::nullopt;
  if (!value_->is_string()) expect("a string");
  return value_->get_ref<const std::string&>();
}

std::optional<std::string_view> Field::one_of(std::initializer_list<std::string_view> names) const {
  if (!value_) return std::nullopt;
  const auto* found = is_string() ? std::ranges::find(names, *view()) : names.end();
  if (found == names.end()) {
    expect(fmt::format("{:?}", fmt::join(names.begin(), names.end(), " or ")));
  }
  return *found;
}

std::vector<int32_t> Field::token_ids() const {
  std::vector<int32_t> ids;
  if (!value_) return ids;
  if (!value_->is_array()) expect("a list of token ids");
  ids.reserve(value_->size());
  for (const Json& value : *value_) {
    const double id = whole_number(value).value_or(-1);
    if (id < 0 || id > INT32_MAX) item(ids.size()).expect("a token id");
    ids.push_back(static_cast<int32_t>(id));
  }
  return ids;
}

std::optional<std::string> Field::take_string() const {
  if (!view()) return std::nullopt;
  return std::move(value_->get_ref<std::string&>());
}

std::optional<Json> Field::take_object() const {
  if (!value_) return std::nullopt;
  if (!value_->is_object()) expect("an object");
  return std::optional<Json>(std::in_place, std::exchange(*value_, Json::object()));
}

std::vector<std::string> Field::take_strings(size_t most) const {
  std::vector<std::string> strings;
  if (is_string()) strings.push_back(*take_string());
  if (!value_ || is_string()) return strings;
  if (!is_list()) expect("a string or a list of strings");
  if (value_->size() > most) {
    refuse(fmt::format("has {} entries; give at most {}", value_->size(), most));
  }
  for (const Field& entry : items()) strings.push_back(*entry.take_string());
  return strings;
}

void Field::refuse(std::string_view problem) const {
  throw Refusal(Refusal::Kind::kInvalid, fmt::format("{} {}", path_, problem), path_);
}

void Field::expect(std::string_view expected) const {
  refuse(fmt::format("is {}; give {}", describe(value_), expected));
}

void Field::unsupported(std::string_view remedy) const {
  if (!value_ || value_->empty() || *value_ == false || (is_string() && view()->empty())) return;
  refuse(fmt::format("is not supported; {}", remedy));
}

Body::Body(Json json, const ApiContext& context) : json_(std::move(json)), context_(context) {
  const std::string_view name = (*this)["model"].view().value_or("");
  if (!name.empty()) check_model_name(name, context);
}

Field Body::operator[](std::string_view key) {
  known_.push_back(key);
  return Field(&json_, "")[key];
}

void Body::ignore(std::initializer_list<std::string_view> keys) {
  known_.insert(known_.end(), keys);
}

void Body::note_unknown_fields() const {
  constexpr size_t kMostNames = 8;
  constexpr size_t kMostBytes = 48;
  std::vector<std::string> names;
  for (auto member = json_.begin(); member != json_.end(); ++member) {
    if (member->is_null() || std::ranges::find(known_, member.key()) != known_.end()) continue;
    if (names.size() == kMostNames) {
      names.emplace_back("and more");
      break;
    }
    names.push_back(quote(std::string_view(member.key()).substr(0, kMostBytes)));
  }
  if (names.empty()) return;
  if (context_.refuses_unknown_fields) {
    fail("the request has unknown fields: {}; correct or drop them", fmt::join(names, ", "));
  }
  context_.notice(fmt::format("ignoring unknown request fields: {}", fmt::join(names, ", ")));
}

void check_model_name(std::string_view name, const ApiContext& context) {
  if (std::ranges::find(context.model_names, name) != context.model_names.end()) return;
  throw Refusal(Refusal::Kind::kNotFound,
                fmt::format("the model {} does not exist here; ask for {}", quote(name),
                            quote(context.model_names.front())),
                "model");
}

}  // namespace strait::server
