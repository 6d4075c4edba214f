#include "text/json_file.h"

#include <fstream>
#include <nlohmann/json.hpp>
#include <utility>
#include <vector>

#include "base/error.h"

namespace strait {
namespace {

using nlohmann::json;

constexpr size_t kMaxDepth = 64;

// A SAX handler that builds the document, but for what goes to the sink.
class Builder {
 public:
  Builder(std::string file, const VocabularySink* sink) : file_(std::move(file)), sink_(sink) {}

  json take() { return std::move(root_); }

  bool null() { return add(nullptr); }
  bool boolean(bool value) { return add(value); }
  bool number_integer(int64_t value) {
    if (list_ != List::kVocab) return add(value);
    sink_->token(std::move(key_), value);
    return true;
  }
  bool number_unsigned(uint64_t value) { return number_integer(static_cast<int64_t>(value)); }
  bool number_float(double value, const std::string&) { return add(value); }
  bool binary(json::binary_t&) { return false; }
  bool string(std::string& value) {
    if (list_ != List::kMerges) return add(value);
    // A merge is either "a b" or ["a", "b"].
    if (!merge_.empty()) merge_ += ' ';
    merge_ += value;
    if (list_depth_ == 1) end_merge();
    return true;
  }
  bool key(std::string& value) {
    key_ = value;
    return true;
  }
  bool start_object(size_t) { return open(json::value_t::object, "vocab", List::kVocab); }
  bool start_array(size_t) { return open(json::value_t::array, "merges", List::kMerges); }
  bool end_object() { return close(); }
  bool end_array() { return close(); }
  bool parse_error(size_t offset, const std::string&, const json::exception&) {
    fail("{} is cut off or is not JSON (at byte {}); download it again", file_, offset);
  }

 private:
  enum class List { kNone, kVocab, kMerges };

  json& place(json value) {
    if (list_ != List::kNone) fail("{} has a malformed vocabulary; download it again", file_);
    if (open_.empty()) return root_ = std::move(value);
    json& parent = *open_.back();
    return parent.is_array() ? parent.emplace_back(std::move(value))
                             : parent[key_] = std::move(value);
  }

  bool add(json value) {
    place(std::move(value));
    return true;
  }

  bool open(json::value_t type, std::string_view list_key, List list) {
    if (list_ != List::kNone) {
      ++list_depth_;
    } else if (sink_ && open_.size() == 2 && key_ == list_key &&
               open_.back() == &member(root_, "model")) {
      list_ = list;
      list_depth_ = 1;
    } else {
      if (open_.size() == kMaxDepth) fail("{} nests too deeply; download it again", file_);
      open_.push_back(&place(type));
    }
    return true;
  }

  bool close() {
    if (list_ == List::kNone) {
      open_.pop_back();
    } else if (--list_depth_ == 0) {
      list_ = List::kNone;
    } else {
      end_merge();
    }
    return true;
  }

  void end_merge() { sink_->merge(std::exchange(merge_, {})); }

  std::string file_;
  const VocabularySink* sink_;
  json root_;
  std::vector<json*> open_;
  std::string key_, merge_;
  List list_ = List::kNone;
  size_t list_depth_ = 0;
};

}  // namespace

json read_tokenizer_file(const std::filesystem::path& path, const VocabularySink* sink) {
  std::ifstream file(path, std::ios::binary);
  if (!file || !std::filesystem::is_regular_file(path)) {
    fail("cannot read {}; put the model's {} there", path.string(), path.filename().string());
  }
  Builder builder(path.string(), sink);
  json::sax_parse(file, &builder);
  json root = builder.take();
  if (!root.is_object()) fail("{} holds no JSON object; download it again", path.string());
  return root;
}

const json& member(const json& object, std::string_view key) {
  static const json kNull;
  const auto found = object.find(key);
  return found == object.end() ? kNull : *found;
}

}  // namespace strait
