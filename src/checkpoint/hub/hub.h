#pragma once

#include <filesystem>
#include <functional>
#include <string>

namespace strait {

// Which of a repository's files the caller is going to read.
enum class HubFiles {
  kConfig,     // config.json and the small files that qualify it: enough to size a model
  kTokenizer,  // those, the tokenizer and the chat template
  kText,       // those and the safetensors weights
  kGguf,       // the GGUF file that the tag names, or all the parts of a split one
};

struct HubRequest {
  std::string repo;               // "ORG/NAME"
  std::string revision = "main";  // a branch, a tag or a full commit hash
  HubFiles files = HubFiles::kText;
  std::string tag;  // such as "Q4_K_M"

  // Called before a large GGUF model is downloaded, with the first file of a stand-in for it: files
  // of the same names and sizes that hold only their first bytes. It may throw to refuse the model.
  std::function<void(const std::filesystem::path&)> preview;
};

// Returns a folder in Hugging Face's cache that holds the requested files under their own names,
// after downloading and verifying those that are missing; for a GGUF model, its first file there.
// Reports progress on standard error and throws Error. docs/downloads.md lists the environment
// variables that it honours.
std::filesystem::path fetch_snapshot(const HubRequest& request);

}  // namespace strait
