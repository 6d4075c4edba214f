#include "engine/request.h"

#include "base/error.h"

namespace strait {

void check_request(const Request& request, int context, int vocabulary) {
  const int64_t length = std::ssize(request.prompt);
  if (request.score && length < 2) fail("scoring needs at least two tokens; give a longer text");
  if (length == 0) fail("the prompt is empty; give some text");
  if (length + (request.score ? 0 : 1) > context) {
    fail(
        "the prompt is too long: it has {} tokens and the context holds {}{}; shorten it, or raise "
        "--max-model-len if the model allows",
        length, context, request.score ? "" : ", the reply included");
  }
  if (request.max_tokens < 1)
    fail("a reply of at most {} tokens is empty; allow 1 or more", request.max_tokens);
  for (const int32_t token : request.prompt) {
    if (token < 0 || token >= vocabulary) {
      fail("token id {} is not in the vocabulary; use ids from 0 to {}", token, vocabulary - 1);
    }
  }
}

}  // namespace strait
