#include "checkpoint/hub/gguf_choice.h"

#include "checkpoint/gguf/split_name.h"
#include "checkpoint/hub/names.h"

namespace strait::hub {
namespace {

using Names = std::set<std::string>;
using gguf::SplitName;

constexpr std::string_view kExtension = ".gguf";
constexpr std::string_view kSeparators = "-./";

std::string lower(std::string text) {
  for (char& letter : text) letter += letter >= 'A' && letter <= 'Z' ? 'a' - 'A' : 0;
  return text;
}

std::string stem_of(const std::string& file) {
  const auto split = SplitName::parse(file);
  return split ? split->stem : file.substr(0, file.size() - kExtension.size());
}

// Vision towers, draft heads and calibration data are GGUF files too.
bool is_model(const std::string& file) {
  const std::string name = lower(file.substr(file.rfind('/') + 1));
  for (const char* start : {"mtp-", "dflash-", "dspark-", "eagle3-", "imatrix"}) {
    if (name.starts_with(start)) return false;
  }
  return file.ends_with(kExtension) && is_contained_path(file) &&
         name.find("mmproj") == std::string::npos;
}

Names models_among(const Names& files) {
  Names models;
  for (const std::string& file : files) {
    if (!is_model(file)) continue;
    const auto split = SplitName::parse(file);
    // Some of Qwen's repositories hold a model both whole and in parts.
    if (split && files.contains(split->stem + std::string(kExtension))) continue;
    models.insert(split ? split->part(0) : file);
  }
  return models;
}

// An underscore may precede a tag, but not follow it: Q4_K does not name Q4_K_M.
bool has_tag(const std::string& model, const std::string& tag) {
  const std::string framed = '/' + lower(stem_of(model)) + '/';
  const std::string wanted = lower(tag);
  for (size_t at = framed.find(wanted, 1); at != framed.npos; at = framed.find(wanted, at + 1)) {
    if ((framed[at - 1] == '_' || kSeparators.find(framed[at - 1]) != framed.npos) &&
        kSeparators.find(framed[at + wanted.size()]) != framed.npos) {
      return true;
    }
  }
  return false;
}

Names with_tag(const Names& models, const std::string& tag) {
  if (models.contains(tag)) return {tag};
  Names found;
  Names plain;  // without Unsloth's variants, which have tags of their own
  for (const std::string& model : models) {
    if (!has_tag(model, tag)) continue;
    found.insert(model);
    if (!has_tag(model, "UD-" + tag)) plain.insert(model);
  }
  return plain.empty() ? found : plain;
}

// The shortest ending of its name that names no other model.
std::string tag_of(const std::string& model, const Names& models) {
  const std::string stem = '/' + stem_of(model);
  for (size_t cut = stem.size() - 1; cut-- > 0;) {
    if (kSeparators.find(stem[cut]) == stem.npos) continue;
    std::string tag = stem.substr(cut + 1);
    if (with_tag(models, tag) == Names{model}) return tag;
  }
  return model;
}

}  // namespace

Names find_gguf_models(const Names& files, const std::string& tag) {
  return with_tag(models_among(files), tag);
}

Names gguf_parts(const std::string& first) {
  Names parts{first};
  const auto split = SplitName::parse(first);
  for (int index = 1; split && index < split->count; ++index) parts.insert(split->part(index));
  return parts;
}

std::string list_gguf_tags(const Names& files) {
  constexpr int kMostListed = 48;
  const Names models = models_among(files);
  std::string list;
  int listed = 0;
  for (const std::string& model : models) {
    if (listed++ == kMostListed) return list + " and more";
    list += (list.empty() ? "" : ", ") + tag_of(model, models);
  }
  return list;
}

}  // namespace strait::hub
