#include "cli/launch_line.h"

#include <yaml-cpp/yaml.h>

#include <algorithm>
#include <cctype>
#include <ranges>
#include <utility>

#include "base/error.h"
#include "cli/console.h"
#include "cli/help.h"
#include "text/tools.h"

namespace strait {
namespace {

constexpr size_t kMaxConfigBytes = 1 << 20;
constexpr int kMaxYamlValues = 2000;  // in one flag's value; aliases can repeat without end

const std::map<std::string, std::string> kShortForms{
    {"-h", "--help"},
    {"-i", "--input-file"},
    {"-o", "--output-file"},
    {"-q", "--quantization"},
    {"-tp", "--tensor-parallel-size"},
    {"-pp", "--pipeline-parallel-size"},
    {"-dp", "--data-parallel-size"},
    {"-dcp", "--decode-context-parallel-size"},
    {"-pcp", "--prefill-context-parallel-size"},
    {"-n", "--nnodes"},
    {"-ep", "--enable-expert-parallel"},
    {"-sc", "--speculative-config"},
    {"-ac", "--attention-config"},
    {"-cc", "--compilation-config"},
    {"-O", "--compilation-config"},
    {"-asc", "--api-server-count"},
};

bool is_flag(const std::string& word) {
  return word.size() > 1 && word[0] == '-' && (word[1] == '-' || std::isalpha(word[1]) != 0);
}

std::string full_name(std::string name, const KnownFlags& known) {
  std::ranges::replace(name, '_', '-');
  if (kShortForms.contains(name) && known.contains(kShortForms.at(name)))
    return kShortForms.at(name);
  if (known.contains(name)) return name;
  std::vector<std::string> longer;
  for (const auto& [candidate, arity] : known) {
    if (candidate.starts_with(name)) longer.push_back(candidate);
  }
  if (longer.empty()) {
    const auto names = std::views::keys(known);
    fail("{} is not a flag that Strait knows{}", name, suggest(name, {names.begin(), names.end()}));
  }
  if (longer.size() > 1) fail("{} could be {} or {}", name, longer[0], longer[1]);
  return longer.front();
}

// "--no-x" for "--x", and the other way round.
std::string opposite(const std::string& name) {
  return name.starts_with("--no-") ? "--" + name.substr(5) : "--no-" + name.substr(2);
}

// Flags in the order given. One with dotted forms comes last, once they have been joined.
class FlagList {
 public:
  explicit FlagList(const KnownFlags& known) : known_(known) {}

  // `spelling` may be dotted, as in --speculative-config.method.
  Arity arity_of(const std::string& spelling) const { return known_.at(name_in(spelling)); }

  void add(const std::string& spelling, std::vector<std::string> values) {
    std::string name = name_in(spelling);
    const Arity arity = known_.at(name);
    const size_t dot = spelling.find('.');
    if (dot != std::string::npos && arity != Arity::kOne) fail("{} has no dotted form", name);
    if (arity == Arity::kNone) return add_switch(std::move(name), values);
    if (values.empty()) fail("{} needs a value", name);
    if (dot != std::string::npos) return add_dotted(name, spelling.substr(dot + 1), values.front());
    flags_.push_back({std::move(name), std::move(values)});
  }

  std::vector<Flag> take() {
    for (const auto& [name, json] : dotted_) {
      Json whole = Json::object();
      for (const Flag& flag : flags_) {
        if (flag.name == name) whole = Json::parse(flag.values.front(), nullptr, false);
      }
      if (whole.is_discarded()) fail("{} is not JSON", name);
      whole.merge_patch(json);
      std::erase_if(flags_, [&](const Flag& flag) { return flag.name == name; });
      flags_.push_back({name, {whole.dump()}});
    }
    return std::move(flags_);
  }

 private:
  std::string name_in(const std::string& spelling) const {
    return full_name(spelling.substr(0, spelling.find('.')), known_);
  }

  void add_switch(std::string name, const std::vector<std::string>& values) {
    bool on = true;
    if (!values.empty() && !YAML::convert<bool>::decode(YAML::Node(values.front()), on)) {
      fail("{} is a switch, which takes true or false if anything", name);
    }
    if (!on) name = opposite(name);
    if (known_.contains(name)) flags_.push_back({std::move(name)});
  }

  // A key that ends in a plus appends to a list.
  void add_dotted(const std::string& name, std::string_view path, const std::string& text) {
    const bool appends = path.ends_with('+');
    if (appends) path.remove_suffix(1);
    Json* place = &dotted_[name];
    for (const auto key : std::views::split(path, '.')) {
      if (!place->is_object()) *place = Json::object();
      place = &(*place)[std::string(key.begin(), key.end())];
    }
    if (!appends) {
      *place = Json::accept(text) ? Json::parse(text) : Json(text);
      return;
    }
    if (!place->is_array()) *place = Json::array();
    for (const auto item : std::views::split(text, ',')) {
      place->push_back(std::string(item.begin(), item.end()));
    }
  }

  const KnownFlags& known_;
  std::vector<Flag> flags_;
  std::map<std::string, Json> dotted_;
};

std::vector<Flag> read_words(std::span<const std::string> words, const KnownFlags& known) {
  FlagList flags(known);
  std::string last_flag = "the model";
  bool has_model = false;
  for (size_t next = 0; next < words.size();) {
    std::string word = words[next++];
    if (!is_flag(word)) {
      if (std::exchange(has_model, true)) {
        fail("a stray word follows {} (a value with spaces needs quotes)", last_flag);
      }
      flags.add("--model", {word});
      continue;
    }
    if (word.size() == 3 && word.starts_with("-O")) word.insert(2, "=");

    const size_t equals = word.find('=');
    last_flag = word.substr(0, equals);
    const Arity arity = flags.arity_of(last_flag);
    std::vector<std::string> values;
    if (equals != std::string::npos) {
      values.push_back(word.substr(equals + 1));
    } else if (arity != Arity::kNone && next < words.size() && !words[next].starts_with("--")) {
      do {
        values.push_back(words[next++]);
      } while (arity == Arity::kMany && next < words.size() && !is_flag(words[next]));
    }
    has_model = has_model || last_flag == "--model";
    flags.add(last_flag, std::move(values));
  }
  return flags.take();
}

Json to_json(const YAML::Node& node, int& budget) {
  if (--budget < 0) fail("a setting has more than {} values", kMaxYamlValues);
  Json json;
  if (node.IsMap()) {
    json = Json::object();
    for (const auto& member : node) json[member.first.Scalar()] = to_json(member.second, budget);
  } else if (node.IsSequence()) {
    json = Json::array();
    for (const auto& element : node) json.push_back(to_json(element, budget));
  } else if (node.IsScalar()) {
    const std::string& text = node.Scalar();
    const bool bare = node.Tag() == "?";
    bool truth = false;
    // YAML 1.1 has y and n for booleans, but Python's reader does not.
    if (bare && text.size() > 1 && YAML::convert<bool>::decode(node, truth)) return truth;
    json = bare && Json::accept(text) ? Json::parse(text) : Json(text);
  }
  return json;
}

std::string to_value(const YAML::Node& node) {
  int budget = kMaxYamlValues;
  return node.IsScalar() ? node.Scalar() : to_json(node, budget).dump();
}

std::vector<Flag> read_settings(const YAML::Node& root, const KnownFlags& known) {
  if (!root.IsMap() && !root.IsNull()) fail("it must hold lines such as `port: 8000`");
  FlagList flags(known);
  for (const auto& setting : root) {
    const std::string& key = setting.first.Scalar();
    const std::string spelling = key.starts_with('-') ? key : "--" + key;
    if (spelling == "--config") fail("it names another config");
    const YAML::Node value = setting.second;
    const bool list = flags.arity_of(spelling) == Arity::kMany;
    if (value.IsNull() && !list) continue;  // but a missing key must not open the server
    std::vector<std::string> values;
    if (list && value.IsSequence()) {
      for (const auto& element : value) values.push_back(to_value(element));
    } else if (!value.IsNull()) {
      values.push_back(to_value(value));
    }
    flags.add(spelling, std::move(values));
  }
  return flags.take();
}

std::vector<Flag> read_config_file(const std::string& path, const KnownFlags& known) {
  const std::string text = read_text(path, kMaxConfigBytes);
  try {
    return read_settings(YAML::Load(text), known);
  } catch (const YAML::Exception& error) {
    fail("{} stops being YAML on line {}", path, error.mark.line + 1);
  } catch (const Error& error) {
    fail("in {}, {}", path, error.what());
  }
}

}  // namespace

std::vector<Flag> read_launch_line(std::span<const std::string> words, const KnownFlags& known) {
  std::vector<Flag> given = read_words(words, known);
  std::vector<Flag> flags;
  for (const Flag& flag : given) {
    if (flag.name != "--config") continue;
    for (Flag& setting : read_config_file(flag.values.front(), known)) {
      const bool overridden = std::ranges::any_of(given, [&](const Flag& other) {
        return other.name == setting.name || other.name == opposite(setting.name);
      });
      if (!overridden) flags.push_back(std::move(setting));
    }
  }
  flags.insert(flags.end(), given.begin(), given.end());
  return flags;
}

}  // namespace strait
