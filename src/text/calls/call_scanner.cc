#include "text/calls/call_scanner.h"

#include <algorithm>
#include <utility>

namespace strait {
namespace {

using Kind = ReplyPiece::Kind;

constexpr std::string_view kCallOpen = "<tool_call>";
constexpr std::string_view kCallClose = "</tool_call>";
constexpr std::string_view kFunctionClose = "</function>";

// A model may end its turn in place of the last tag.
bool take_call_close(Lookahead& ahead) {
  return ahead.take_next(kCallClose) || ahead.take_end_of_turn();
}

std::optional<std::string_view> take_json_name(Lookahead& ahead) {
  const bool found = ahead.take_next("\"name\"") && ahead.take_next(":") && ahead.take_next("\"");
  return found ? ahead.take_name('"') : std::nullopt;
}

// Stops before the brace that opens them.
bool take_json_arguments_key(Lookahead& ahead) {
  if (!ahead.take_next("\"arguments\"") && !ahead.take("\"parameters\"")) return false;
  if (!ahead.take_next(":")) return false;
  ahead.skip_spaces();
  return ahead.sees("{");
}

}  // namespace

void append_piece(std::vector<ReplyPiece>& pieces, Kind kind, std::string_view text) {
  const bool is_mark = kind == Kind::kCallStart || kind == Kind::kCallEnd;
  if (!is_mark && text.empty()) return;
  if (is_mark || pieces.empty() || pieces.back().kind != kind) pieces.push_back({kind});
  pieces.back().text += text;
}

std::vector<ReplyPiece> CallScanner::push(std::string_view text) {
  buffer_ += text;
  scan();
  return std::exchange(pieces_, {});
}

std::vector<ReplyPiece> CallScanner::end_turn() {
  turn_ended_ = true;
  scan();
  if (state_ == State::kJsonTail) scan_json_tail();
  if (state_ != State::kText && state_ != State::kVerbatim) abandon_call();
  release_spaces();
  return std::exchange(pieces_, {});
}

std::vector<ReplyPiece> CallScanner::cut_off() {
  const bool in_text = state_ == State::kText || state_ == State::kVerbatim;
  if (in_text && !unread().starts_with(kCallOpen)) {
    add_answer(read(unread().size()));
    release_spaces();
  } else {
    has_broken_call_ = true;
  }
  return std::exchange(pieces_, {});
}

void CallScanner::scan() {
  for (bool moved = true; moved && !unread().empty();) {
    switch (state_) {
      case State::kText:
        moved = scan_text();
        break;
      case State::kXmlValue:
        moved = scan_xml_value();
        break;
      case State::kJsonArguments:
        moved = scan_json_arguments();
        break;
      case State::kJsonTail:
        moved = scan_json_tail();
        break;
      case State::kVerbatim:
        add_answer(read(unread().size()));
    }
  }
  buffer_.erase(0, std::exchange(at_, 0));
}

bool CallScanner::scan_text() {
  Lookahead ahead(unread(), turn_ended_);
  if (ahead.take(kCallOpen)) {
    return options_.json_form ? scan_json_opening(ahead) : scan_xml_opening(ahead);
  }
  if (ahead.undecided()) return false;
  add_answer(read(std::min(unread().find('<', 1), unread().size())));
  return true;
}

bool CallScanner::scan_xml_opening(Lookahead ahead) {
  const auto name = ahead.take_next("<function=") ? ahead.take_name('>') : std::nullopt;
  const auto next = is_declared(name) ? take_xml_next(ahead) : std::nullopt;
  if (ahead.undecided()) return false;
  if (next) {
    open_call(ahead.taken());
    start_call(*name);
    follow(*next, "{");
  } else {
    add_answer(read(kCallOpen.size()));
  }
  return true;
}

bool CallScanner::scan_xml_value() {
  // Nothing in a value is escaped, so a tag closes it only where the rest of a call follows.
  Lookahead ahead(unread(), turn_ended_);
  const bool starts_line = ahead.take("\n") || !call_.value_begun;
  std::optional<XmlNext> next;
  if (ahead.take("</parameter>")) {
    if (starts_line || !call_.framed || ahead.sees("\n")) next = take_xml_next(ahead);
  } else if (starts_line && ahead.take(kFunctionClose) && ahead.take_next(kCallClose) &&
             ahead.take_end_of_turn()) {
    next = XmlNext{};
  }
  if (ahead.undecided()) return false;

  std::string json;
  if (next) {
    call_.text += read(ahead.taken());
    call_.argument->finish(json);
    follow(*next, next->key ? json + ", " : json);
  } else {
    const std::string_view data = read(std::min(unread().find_first_of("\n<", 1), unread().size()));
    call_.text += data;
    call_.value_begun = true;
    call_.argument->push(data, json);
    add_arguments(json);
  }
  return true;
}

std::optional<CallScanner::XmlNext> CallScanner::take_xml_next(Lookahead& ahead) {
  if (ahead.take_next("<parameter=")) {
    const auto key = ahead.take_name('>');
    return key ? std::optional(XmlNext{key, ahead.take("\n")}) : std::nullopt;
  }
  const bool closed = ahead.take(kFunctionClose)
                          ? take_call_close(ahead)
                          : ahead.take(kCallClose) && ahead.take_end_of_turn();
  return closed ? std::optional(XmlNext{}) : std::nullopt;
}

// Goes on to the next argument, or ends the call. `json` is what comes before either.
void CallScanner::follow(const XmlNext& next, std::string json) {
  if (!next.key) {
    add_arguments(json + "}");
    return end_call();
  }
  call_.argument.emplace(*next.key, call_.signature->type_of(*next.key), json);
  call_.framed = next.framed;
  call_.value_begun = false;
  add_arguments(json);
  state_ = State::kXmlValue;
}

bool CallScanner::scan_json_opening(Lookahead ahead) {
  std::optional<std::string_view> name;
  bool has_arguments = false;
  bool is_whole = false;
  if (ahead.take_next("{")) {
    ahead.skip_spaces();
    if (!ahead.sees("\"name\"")) {
      has_arguments = take_json_arguments_key(ahead);
    } else if (name = take_json_name(ahead); is_declared(name)) {
      is_whole = ahead.take_next("}") && take_call_close(ahead);
      has_arguments = !is_whole && ahead.take(",") && take_json_arguments_key(ahead);
    }
  }
  if (ahead.undecided()) return false;
  if (!has_arguments && !is_whole) {
    add_answer(read(kCallOpen.size()));
    return true;
  }
  open_call(ahead.taken());
  state_ = State::kJsonArguments;
  if (name) start_call(*name);
  if (is_whole) {
    add_arguments("{}");
    end_call();
  }
  return true;
}

bool CallScanner::scan_json_arguments() {
  const std::string_view text = unread();
  std::string json;
  size_t used = 0;
  while (used < text.size() && !call_.json.done() && call_.json.push(text[used], json)) ++used;
  call_.text += read(used);
  if (call_.signature) {
    add_arguments(json);
  } else {
    call_.early_arguments += json;
  }
  if (call_.json.done()) {
    state_ = State::kJsonTail;
  } else if (used < text.size()) {
    abandon_call();
  }
  return true;
}

bool CallScanner::scan_json_tail() {
  Lookahead ahead(unread(), turn_ended_);
  const auto name = !call_.signature && ahead.take_next(",") ? take_json_name(ahead) : std::nullopt;
  ahead.take_next("}");  // models often leave it out
  const bool is_whole = (call_.signature || is_declared(name)) && take_call_close(ahead);
  if (ahead.undecided()) return false;
  if (!is_whole) {
    abandon_call();
    return true;
  }
  read(ahead.taken());
  if (name) start_call(*name);
  add_arguments(call_.early_arguments);
  end_call();
  return true;
}

bool CallScanner::is_declared(std::optional<std::string_view> name) const {
  return name && options_.tools->contains(*name);
}

std::string_view CallScanner::read(size_t bytes) {
  const std::string_view text = unread().substr(0, bytes);
  at_ += bytes;
  bytes_read_ += bytes;
  return text;
}

// `text` ends at the last byte that was read.
void CallScanner::add_answer(std::string_view text) {
  size_t end = text.find_last_not_of(kJsonSpaces) + 1;  // 0 if there are only spaces
  if (end > 0 && options_.only_leading_calls) state_ = State::kVerbatim;
  if (state_ == State::kVerbatim) end = text.size();
  if (end > 0) {
    std::string answer = std::exchange(spaces_, {}).append(text.substr(0, end));
    // Spaces after a call only keep two parts of the answer apart.
    if (after_call_ && answer_end_ == 0) answer.erase(0, answer.find_first_not_of(kJsonSpaces));
    append_piece(pieces_, Kind::kAnswer, answer);
    answer_end_ = bytes_read_ - (text.size() - end);
    after_call_ = false;
  }
  spaces_ += text.substr(end);
}

void CallScanner::release_spaces() {
  if (!after_call_) append_piece(pieces_, Kind::kAnswer, std::exchange(spaces_, {}));
}

void CallScanner::open_call(size_t bytes) {
  call_ = {};
  call_.text = std::exchange(spaces_, {}).append(read(bytes));
}

void CallScanner::start_call(std::string_view name) {
  call_.signature = &options_.tools->find(name)->second;
  append_piece(pieces_, Kind::kCallStart, name);
}

void CallScanner::add_arguments(std::string_view json) {
  append_piece(pieces_, Kind::kCallArguments, json);
}

void CallScanner::end_call() {
  append_piece(pieces_, Kind::kCallEnd, {});
  ++whole_calls_;
  after_call_ = true;
  state_ = State::kText;
}

void CallScanner::abandon_call() {
  has_broken_call_ |= call_.signature != nullptr;
  state_ = State::kText;
  add_answer(call_.text);
}

}  // namespace strait
