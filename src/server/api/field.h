#pragma once

#include <climits>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "server/api.h"

namespace strait::server {

// A place in a request's JSON, which must outlive it. Null counts as absent, and what is absent
// reads as empty. A value of the wrong type or range is a Refusal that names the path.
class Field {
 public:
  Field(Json* value, std::string path)
      : value_(value && !value->is_null() ? value : nullptr), path_(std::move(path)) {}

  explicit operator bool() const { return value_ != nullptr; }
  bool is_string() const { return value_ && value_->is_string(); }
  bool is_list() const { return value_ && value_->is_array(); }
  bool is_object() const { return value_ && value_->is_object(); }
  const std::string& path() const { return path_; }
  Json& json() const { return *value_; }  // it is present

  Field required() const;
  Field operator[](std::string_view key) const;
  std::vector<Field> items() const;

  std::optional<bool> flag() const;
  // What an int cannot hold reads as the nearest that it can.
  std::optional<int> integer(int low = INT_MIN, int high = INT_MAX) const;
  std::optional<float> number(double low, double high) const;
  std::optional<std::string_view> view() const;
  std::optional<std::string_view> one_of(std::initializer_list<std::string_view> names) const;
  std::vector<int32_t> token_ids() const;

  // These move the value out of the request, so each reads a field once.
  std::optional<std::string> take_string() const;
  std::optional<Json> take_object() const;
  // A single string reads as a list of one.
  std::vector<std::string> take_strings(size_t most = SIZE_MAX) const;

  // Throws "PATH problem". The problem ends with its remedy.
  [[noreturn]] void refuse(std::string_view problem) const;
  // Throws "PATH is VALUE; give expected".
  [[noreturn]] void expect(std::string_view expected) const;
  // Refuses a field that asks for something: one that is not absent, false or empty.
  void unsupported(std::string_view remedy = "leave it out") const;

 private:
  Field item(size_t index) const;

  Json* value_;
  std::string path_;
};

// A request's top-level fields. It keeps track of those that were read.
class Body {
 public:
  // Refuses a request for a model that is not served. One that names none gets the served one.
  Body(Json json, const ApiContext& context);

  // Keys are literals: it keeps the views.
  Field operator[](std::string_view key);
  // Fields that are known and change no result.
  void ignore(std::initializer_list<std::string_view> keys);
  // Logs one line of bounded length if any field has been neither read nor ignored.
  void note_unknown_fields() const;

  const ApiContext& context() const { return context_; }

 private:
  Json json_;
  const ApiContext& context_;
  std::vector<std::string_view> known_;
};

void check_model_name(std::string_view name, const ApiContext& context);

}  // namespace strait::server
