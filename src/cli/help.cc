#include "cli/help.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cctype>

namespace strait {
namespace {

std::string_view without_dashes(std::string_view word) {
  return word.substr(std::min(word.find_first_not_of('-'), word.size()));
}

// The fewest letters to add, drop, change or swap with a neighbour.
size_t count_slips(std::string_view a, std::string_view b) {
  std::vector slips(a.size() + 1, std::vector<size_t>(b.size() + 1));
  for (size_t i = 0; i <= a.size(); ++i) {
    for (size_t j = 0; j <= b.size(); ++j) {
      size_t& fewest = slips[i][j] = i + j;
      if (i == 0 || j == 0) continue;
      fewest = std::min({slips[i - 1][j] + 1, slips[i][j - 1] + 1,
                         slips[i - 1][j - 1] + (a[i - 1] == b[j - 1] ? 0 : 1)});
      if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1]) {
        fewest = std::min(fewest, slips[i - 2][j - 2] + 1);
      }
    }
  }
  return slips[a.size()][b.size()];
}

std::vector<std::string> flags_of(const CLI::App& command) {
  std::vector<std::string> flags;
  for (const CLI::Option* option : command.get_options()) {
    for (const std::string& name : option->get_lnames()) flags.push_back("--" + name);
  }
  return flags;
}

std::string describe_unknown(const CLI::App& command) {
  const std::vector<std::string> words = command.remaining();
  const auto flag = std::ranges::find_if(words, [](const std::string& word) {
    return word.starts_with('-') && !without_dashes(word).empty();
  });
  if (command.get_parent() == nullptr && flag != words.begin()) {
    std::vector<std::string> commands;
    for (const CLI::App* known : command.get_subcommands({})) commands.push_back(known->get_name());
    return fmt::format("{} is not a command{}", words.front(), suggest(words.front(), commands));
  }
  if (flag == words.end()) return "";
  const std::string name = flag->substr(0, flag->find('='));
  return fmt::format("{} is not a flag of {}{}", name, command.get_name(),
                     name == "--model" ? " (MODEL comes after the command, with no flag)"
                                       : suggest(name, flags_of(command)));
}

}  // namespace

void add_examples(CLI::App& command, const std::vector<std::string_view>& lines) {
  command.get_formatter()->enable_footer_formatting(false);
  command.footer(fmt::format("Examples:\n  {}", fmt::join(lines, "\n  ")));
}

std::string suggest(std::string_view word, const std::vector<std::string>& names) {
  constexpr size_t kLongestName = 64;
  std::string typed(without_dashes(word).substr(0, kLongestName));
  for (char& letter : typed) letter = static_cast<char>(std::tolower(static_cast<uint8_t>(letter)));

  const std::string* best = nullptr;
  size_t fewest = 1 + (typed.size() + 1) / 4;  // one slip in about four letters is still close
  for (const std::string& name : names) {
    const std::string_view bare = without_dashes(name);
    size_t slips = count_slips(typed, bare);
    // A name that is cut short or spelled out, as --temp and --max-model-length are.
    if (typed.size() > 2 && (bare.starts_with(typed) || typed.starts_with(bare))) {
      slips = std::min<size_t>(slips, 1);
    }
    if (slips >= fewest) continue;
    fewest = slips;
    best = &name;
  }
  return best == nullptr ? "" : fmt::format(" (did you mean {}?)", *best);
}

std::string describe_misuse(const CLI::App& app, const CLI::ParseError& error) {
  std::string cause = describe_unknown(app);
  for (const CLI::App* command : app.get_subcommands()) {
    if (cause.empty()) cause = describe_unknown(*command);
  }
  if (!cause.empty()) return cause;
  cause = error.what();
  return cause.starts_with("strait: ") ? cause.substr(cause.find(' ') + 1) : cause;
}

}  // namespace strait
