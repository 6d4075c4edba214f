#include "engine/job.h"

#include <algorithm>
#include <utility>

namespace strait {

Job::Job(RequestId id, Request from, SharedTokens prompt, int context, int vocabulary)
    : id(id),
      request(std::move(from)),
      steering(request, vocabulary),
      waiting_tokens(std::move(prompt)),
      token_limit(known_tokens() + std::min(request.max_tokens, context - known_tokens())),
      cache_root(std::move(request.cache_salt)) {
  request.sampling.prompt_length = known_tokens();
  std::erase_if(request.fork_points, [&](int fork) { return fork < 1 || fork > known_tokens(); });
  std::ranges::sort(request.fork_points);
}

int Job::rows_ready() const {
  // No token is sampled from the last one, so it does not run.
  return std::min(known_tokens() + unseen_tokens, token_limit - 1) - holding.length;
}

bool Job::awaits_token() const {
  if (unseen_tokens == 0 || rows_ready() == 0) return false;
  return drafting.looks_up || most_tokens() >= token_limit || steering.failed() ||
         steering.must_see(replied(), drafting.unseen,
                           unseen_tokens + drafting.unseen + drafting.proposed);
}

}  // namespace strait
