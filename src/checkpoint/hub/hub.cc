#include "checkpoint/hub/hub.h"

#include <optional>
#include <set>

#include "checkpoint/hub/download.h"
#include "checkpoint/hub/gguf_choice.h"
#include "checkpoint/hub/names.h"
#include "checkpoint/hub/preview.h"
#include "checkpoint/hub/retry.h"

namespace strait {
namespace hub {
namespace {

namespace fs = std::filesystem;
using Names = std::set<std::string>;

// How long a model that is whole in the cache waits to hear of a newer commit.
constexpr std::chrono::seconds kUpdateCheckTimeout{2};

constexpr const char* kIndex = "model.safetensors.index.json";
constexpr const char* kSoleShard = "model.safetensors";

// The files with fixed names that a request cannot do without, and those that it takes if they
// exist.
struct Selection {
  Names required;
  Names optional;
};

Selection select_files(HubFiles files) {
  Selection selection{{"config.json"}, {"generation_config.json", "hf_quant_config.json"}};
  if (files != HubFiles::kConfig) {
    selection.required.insert("tokenizer.json");
    selection.optional.insert({"tokenizer_config.json", "special_tokens_map.json",
                               "chat_template.jinja", "chat_template.json"});
  }
  if (files == HubFiles::kText) selection.optional.insert(kIndex);
  return selection;
}

// The weight files, which the index in `snapshot` names if there is one.
Names select_weights(HubFiles files, const fs::path& snapshot) {
  if (files != HubFiles::kText) return {};
  return fs::exists(snapshot / kIndex) ? read_shard_names(snapshot / kIndex) : Names{kSoleShard};
}

// What the cache can do for a request.
struct Cached {
  fs::path path;
  std::optional<std::string> missing;
};

std::optional<std::string> first_missing(const Names& names, const fs::path& snapshot) {
  for (const std::string& name : names) {
    if (!fs::exists(snapshot / name)) return name;
  }
  return std::nullopt;
}

Cached find_cached_gguf(const std::string& tag, const fs::path& snapshot) {
  Names files;
  std::error_code absent;
  for (const fs::path& file : fs::recursive_directory_iterator(snapshot, absent)) {
    files.insert(file.lexically_relative(snapshot).string());
  }
  const Names models = find_gguf_models(files, tag);
  if (models.size() != 1) return {.missing = "one GGUF file tagged " + tag};
  return {snapshot / *models.begin(), first_missing(gguf_parts(*models.begin()), snapshot)};
}

// Snapshots can be partial: huggingface_hub fetches single files, and downloads get interrupted.
Cached find_cached(const HubRequest& request, const RepoCache& cache) {
  const std::optional<std::string> commit = cache.commit_of(request.revision);
  if (!commit) return {.missing = "revision " + request.revision};
  const fs::path snapshot = cache.snapshot(*commit);
  if (request.files == HubFiles::kGguf) return find_cached_gguf(request.tag, snapshot);
  const Names weights = select_weights(request.files, snapshot);
  const auto missing = first_missing(select_files(request.files).required, snapshot);
  return {snapshot, missing ? missing : first_missing(weights, snapshot)};
}

void require_listed(const Names& names, const Listing& listing, const std::string& repo) {
  for (const std::string& name : names) {
    if (listing.files.contains(name)) continue;
    fail("{} has no {}; choose a repository that holds a whole transformers model", repo, name);
  }
}

fs::path update_gguf(const HubRequest& request, RemoteRepo& remote, const RepoCache& cache,
                     const Listing& listing) {
  const Names models = find_gguf_models(listing.files, request.tag);
  if (models.size() != 1) {
    const std::string tags = list_gguf_tags(listing.files);
    if (tags.empty()) fail("{} has no GGUF model; leave out :{}", request.repo, request.tag);
    fail("{} has {} tagged {}; use one of {}", request.repo,
         models.empty() ? "no GGUF file" : "several GGUF files", request.tag, tags);
  }
  const Names parts = gguf_parts(*models.begin());
  for (const std::string& part : parts) {
    if (listing.files.contains(part)) continue;
    fail("{} lacks {}, a part of that model; use another tag", request.repo, part);
  }
  if (request.preview) {
    preview(remote, cache, listing.commit, parts,
            [&](const fs::path& folder) { request.preview(folder / *models.begin()); });
  }
  download(remote, cache, listing.commit, parts);
  cache.set_commit(request.revision, listing.commit);
  return cache.snapshot(listing.commit) / *models.begin();
}

fs::path update_snapshot(const HubRequest& request, RemoteRepo& remote, const RepoCache& cache,
                         const Listing& listing) {
  if (!listing.files.contains(kIndex) && !listing.files.contains(kSoleShard)) {
    if (const std::string tags = list_gguf_tags(listing.files); !tags.empty()) {
      fail("{0} has its weights as GGUF; write {0}:TAG with one of {1}", request.repo, tags);
    }
    if (request.files == HubFiles::kText) {
      fail("{} has no safetensors weights; choose a repository that has them", request.repo);
    }
  }
  auto [names, optional] = select_files(request.files);
  require_listed(names, listing, request.repo);
  for (const std::string& name : optional) {
    if (listing.files.contains(name)) names.insert(name);
  }
  // The weights come last, so a snapshot that has them has every optional file too.
  download(remote, cache, listing.commit, names);
  fs::path snapshot = cache.snapshot(listing.commit);
  const Names weights = select_weights(request.files, snapshot);
  require_listed(weights, listing, request.repo);
  download(remote, cache, listing.commit, weights);

  // A newer config alone must not hide an older commit's weights from a later offline run.
  if (request.files == HubFiles::kText || !cache.commit_of(request.revision)) {
    cache.set_commit(request.revision, listing.commit);
  }
  return snapshot;
}

fs::path fetch(const HubRequest& request, const Settings& settings) {
  const RepoCache cache(settings.cache, request.repo);
  const auto [cached, missing] = find_cached(request, cache);
  if (settings.offline) {
    if (!missing) return cached;
    fail(
        "{} of {} is not in {} and downloads are off; unset HF_HUB_OFFLINE and "
        "TRANSFORMERS_OFFLINE",
        *missing, request.repo, settings.cache.string());
  }

  RemoteRepo remote(settings, request.repo);
  Listing listing;
  if (missing) {
    listing = Retry().run([&] { return remote.list(request.revision, settings.timeout); });
  } else {
    try {
      listing = remote.list(request.revision, kUpdateCheckTimeout);
    } catch (const Error& error) {
      const std::string_view message = error.what();
      fmt::print(stderr, "Using the cached {}, as {}\n", request.repo,
                 message.substr(0, message.find(';')));
      return cached;
    }
  }
  const auto update = request.files == HubFiles::kGguf ? update_gguf : update_snapshot;
  return update(request, remote, cache, listing);
}

}  // namespace
}  // namespace hub

std::filesystem::path fetch_snapshot(const HubRequest& request) {
  if (!hub::is_repo_name(request.repo)) {
    fail("{:?} is not the name of a model on the hub; write it as ORG/NAME", request.repo);
  }
  if (!hub::is_contained_path(request.revision)) {
    fail("{:?} is not a revision; name a branch, a tag or a commit", request.revision);
  }
  if (request.files == HubFiles::kGguf && !hub::is_contained_path(request.tag)) {
    fail("{:?} is not a tag; write it as in {}:Q4_K_M", request.tag, request.repo);
  }
  try {
    return hub::fetch(request, hub::Settings::from_environment());
  } catch (const std::filesystem::filesystem_error& error) {
    fail("cannot use {} ({}); make room there or set HF_HOME to a writable disk, then retry",
         error.path1().string(), error.code().message());
  }
}

}  // namespace strait
