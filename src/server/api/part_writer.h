#pragma once

#include <string>
#include <string_view>

#include "server/api.h"
#include "server/api/transcript.h"

namespace strait::server {

// The base of the APIs that give one reply as a list of parts, and stream each part as an opening,
// deltas and a close. What one poll adds to a part makes one delta.
class PartWriter : public ReplyWriter {
 public:
  void take(std::span<const Event> events, std::string& out) final {
    for (const Event& event : events) {
      if (!std::holds_alternative<event::ReplyToken>(event.what)) reply_.add(event);
      observe(event);
    }
    if (reply_.started) begin(out);
    while (closed_ < reply_.parts.size() && advance(out)) {
      ++closed_;
      sent_.reset();
    }
  }

 protected:
  using Part = Transcript::Part;

  const Transcript& reply() const { return reply_; }

  // Sees each event once reply() holds it. Only here are the tokens seen.
  virtual void observe(const Event& /*event*/) {}
  // Opens the stream, unless it is open.
  virtual void begin(std::string& out) = 0;
  virtual void open(size_t part, std::string& out) = 0;
  virtual void extend(size_t part, std::string_view text, std::string& out) = 0;
  // Agents run a call as soon as it is closed, so one that is cut off or broken never is.
  virtual void close(size_t part, std::string& out) = 0;

 private:
  // Sends what is new of the first part that may still grow. Returns whether that part is over.
  bool advance(std::string& out) {
    const Part& part = reply_.parts[closed_];
    if (!sent_) open(closed_, out);
    const std::string_view fresh = std::string_view(part.text).substr(sent_.value_or(0));
    if (!fresh.empty()) extend(closed_, fresh, out);
    sent_ = part.text.size();

    const bool over = part.ended || reply_.finished || closed_ + 1 < reply_.parts.size();
    if (part.kind == Part::Kind::kCall ? part.ended : over) close(closed_, out);
    return over;
  }

  Transcript reply_;
  size_t closed_ = 0;
  std::optional<size_t> sent_;  // bytes of the part after those, once it is open
};

}  // namespace strait::server
