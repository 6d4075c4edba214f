#include "cli/line_reader.h"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <clocale>
#include <cstdio>
#include <cstdlib>
#include <string_view>

#include "base/error.h"
#include "base/format_bytes.h"
#include "base/lib_folder.h"
#include "cli/console.h"

namespace strait {
namespace {

constexpr int kHistoryLines = 1000;

// While this is on, a terminal brackets pasted text, whose newlines then do not send the message.
constexpr std::string_view kBracketPastes = "\033[?2004h";
constexpr std::string_view kPlainPastes = "\033[?2004l";
constexpr const char* kPasteStart = "\033[200~";
constexpr std::wstring_view kPasteEnd = L"\033[201~";

const char* prompt(EditLine* /*editor*/) { return "> "; }

unsigned char insert_paste(EditLine* editor, int /*key*/) {
  std::wstring text;
  wchar_t next = 0;
  while (!text.ends_with(kPasteEnd) && el_wgetc(editor, &next) == 1) text += next;
  if (text.ends_with(kPasteEnd)) text.resize(text.size() - kPasteEnd.size());
  std::ranges::replace(text, L'\r', L'\n');
  el_winsertstr(editor, text.c_str());
  return CC_REFRESH;
}

std::optional<std::string> read_piped() {
  std::string line;
  int next = 0;
  while (next != '\n' && (next = std::getchar()) != EOF) {
    line += static_cast<char>(next);
    if (line.size() > kMaxPromptBytes) {
      fail("a line of standard input is longer than the limit of {}; shorten it",
           format_bytes(kMaxPromptBytes));
    }
  }
  if (line.empty()) return std::nullopt;
  return clean_text(std::move(line), "standard input");
}

// An installed copy of ncurses would look for its terminals where it was built.
void offer_installed_terminals() {
  std::string folders = lib_folder() / "strait/terminfo";
  if (const char* given = std::getenv("TERMINFO_DIRS")) folders = given + (':' + folders);
  setenv("TERMINFO_DIRS", folders.c_str(), 1);
}

}  // namespace

LineReader::LineReader() {
  if (isatty(STDIN_FILENO) == 0) return;
  std::setlocale(LC_CTYPE, "C.UTF-8");
  offer_installed_terminals();
  history_.reset(history_init());
  HistEvent event;
  history(history_.get(), &event, H_SETSIZE, kHistoryLines);
  editor_.reset(el_init("strait", stdin, stderr, stderr));
  EditLine* editor = editor_.get();
  el_set(editor, EL_EDITOR, "emacs");
  el_set(editor, EL_SIGNAL, 1);
  el_set(editor, EL_PROMPT, prompt);
  el_set(editor, EL_HIST, history, history_.get());
  el_set(editor, EL_ADDFN, "insert-paste", "Insert a bracketed paste", insert_paste);
  el_set(editor, EL_BIND, kPasteStart, "insert-paste", nullptr);
  el_set(editor, EL_BIND, "^W", "ed-delete-prev-word", nullptr);
  el_set(editor, EL_BIND, "\033[3~", "ed-delete-next-char", nullptr);
}

std::optional<std::string> LineReader::read() {
  std::optional<std::string> line = interactive() ? read_edited() : read_piped();
  if (line && line->ends_with('\n')) line->pop_back();
  if (line && !line->empty() && interactive()) {
    HistEvent event;
    history(history_.get(), &event, H_ENTER, line->c_str());
  }
  return line;
}

std::optional<std::string> LineReader::read_edited() {
  print_aside(kBracketPastes);
  int length = 0;
  const char* line = el_gets(editor_.get(), &length);
  const bool interrupted = length < 0 && errno == EINTR;
  print_aside(kPlainPastes);
  if (line != nullptr) return line;
  print_aside("\n");
  if (interrupted) return "";
  return std::nullopt;
}

}  // namespace strait
