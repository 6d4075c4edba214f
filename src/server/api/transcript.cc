#include "server/api/transcript.h"

namespace strait::server {
namespace {

using Part = Transcript::Part;

Part& open_part(std::vector<Part>& parts, Part::Kind kind) {
  if (parts.empty() || parts.back().kind != kind) parts.push_back({.kind = kind});
  return parts.back();
}

void add_piece(std::vector<Part>& parts, const ReplyPiece& piece) {
  switch (piece.kind) {
    case ReplyPiece::Kind::kReasoning:
      open_part(parts, Part::Kind::kReasoning).text += piece.text;
      break;
    case ReplyPiece::Kind::kAnswer:
      open_part(parts, Part::Kind::kAnswer).text += piece.text;
      break;
    case ReplyPiece::Kind::kCallStart:
      parts.push_back({.kind = Part::Kind::kCall, .name = piece.text});
      break;
    case ReplyPiece::Kind::kCallArguments:
      open_part(parts, Part::Kind::kCall).text += piece.text;
      break;
    case ReplyPiece::Kind::kCallEnd:
      open_part(parts, Part::Kind::kCall).ended = true;
      break;
  }
}

}  // namespace

void Transcript::add(const Event& event) {
  if (const auto* piece = std::get_if<ReplyPiece>(&event.what)) {
    add_piece(parts, *piece);
  } else if (const auto* token = std::get_if<event::ReplyToken>(&event.what)) {
    tokens.push_back(*token);
  } else if (const auto* scored = std::get_if<event::PromptToken>(&event.what)) {
    prompt_tokens.push_back(*scored);
  } else if (const auto* start = std::get_if<event::Started>(&event.what)) {
    started = *start;
  } else {
    finished = std::get<event::Finished>(event.what);
  }
}

std::string Transcript::text(Part::Kind kind) const {
  std::string joined;
  for (const Part& part : parts) {
    if (part.kind == kind) joined += part.text;
  }
  return joined;
}

}  // namespace strait::server
