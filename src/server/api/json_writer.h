#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace strait::server {

// Appends JSON to a string as it is stated, with no tree in between: it runs for every token of
// every stream. It places the commas. Bytes that are not UTF-8 become U+FFFD.
class JsonWriter {
 public:
  explicit JsonWriter(std::string& out) : out_(out) {}

  // The next value is this member's.
  JsonWriter& key(std::string_view name);

  void value(std::string_view text);
  void value(const char* text) { value(std::string_view(text)); }
  void value(std::nullptr_t) { raw("null"); }
  void value(bool flag) { raw(flag ? "true" : "false"); }
  void value(float number);  // finite
  void value(std::span<const int32_t> numbers);
  void value(std::integral auto number) { integer(static_cast<int64_t>(number)); }
  template <class T>
  void value(const std::optional<T>& maybe) {
    maybe ? value(*maybe) : value(nullptr);
  }
  // A value, or several members, that are JSON already.
  void raw(std::string_view json);

  void field(std::string_view name, const auto& member) { key(name).value(member); }

  void object(std::invocable auto&& write_members) { enclose('{', write_members, '}'); }
  void array(std::invocable auto&& write_items) { enclose('[', write_items, ']'); }

 private:
  void enclose(char open, auto& write, char close) {
    separate();
    out_ += open;
    first_ = true;
    write();
    out_ += close;
    first_ = false;
  }
  void separate() {
    if (!first_) out_ += ',';
    first_ = false;
  }
  void integer(int64_t number);

  std::string& out_;
  bool first_ = true;  // the next value needs no comma
};

// In these, `write_members` takes a JsonWriter& and states the members of one object.
void append_object(std::string& out, auto&& write_members) {
  JsonWriter json(out);
  json.object([&] { write_members(json); });
}

std::string json_object(auto&& write_members) {
  std::string out;
  append_object(out, write_members);
  return out;
}

// One server-sent event. The name may be empty.
void append_event(std::string& out, std::string_view name, auto&& write_members) {
  if (!name.empty()) out.append("event: ").append(name) += '\n';
  out += "data: ";
  append_object(out, write_members);
  out += "\n\n";
}

// A comment, which readers of server-sent events skip.
inline constexpr std::string_view kKeepAliveEvent = ": keep-alive\n\n";

}  // namespace strait::server
