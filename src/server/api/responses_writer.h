#pragma once

#include <memory>
#include <string>

#include "server/api.h"
#include "server/api/responses_tools.h"

namespace strait::server {

// What a request says about the form of its response.
struct ResponseForm {
  bool stream = false;
  bool logprobs = false;
  int top_logprobs = 0;
  bool summary = false;  // the reasoning goes in its item's summary, and not in its content
  ResponsesTools tools;
  std::string settings;  // the members of the request that the response repeats, as JSON
};

std::unique_ptr<ReplyWriter> make_responses_writer(const ApiContext& context, ResponseForm form);

}  // namespace strait::server
