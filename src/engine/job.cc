#include "engine/job.h"

#include <algorithm>
#include <utility>

namespace strait {

Job::Job(RequestId id, Request from, SharedTokens prompt, int context, int vocabulary,
         int lookahead)
    : id(id),
      request(std::move(from)),
      steering(request, vocabulary),
      waiting_tokens(std::move(prompt)),
      token_limit(known_tokens() + std::min(request.max_tokens, context - known_tokens())),
      lookahead(lookahead),
      cache_root(std::move(request.cache_salt)) {
  request.sampling.prompt_length = known_tokens();
  if (steering.has_filter()) request.drafts.reset();
  // With a lookahead the key's tokens are shifted by one, and the first joins the salt.
  cache_root.append(reinterpret_cast<const char*>(known().data()), lookahead * sizeof(int32_t));
  std::erase_if(request.fork_points, [&](int fork) { return fork < 1 || fork > known_tokens(); });
  std::ranges::sort(request.fork_points);
  for (int& fork : request.fork_points) fork -= lookahead;
}

int Job::rows_ready() const {
  // No token is sampled from the last one, so it does not run.
  return std::min(known_tokens() + unseen_tokens, token_limit - 1) - holding.length;
}

bool Job::awaits_token() const {
  if (unseen_tokens == 0 || rows_ready() == 0) return false;
  // Drafts go on from that token, and a key with a lookahead ends a token past its entries.
  return request.drafts || lookahead > 0 || steering.failed() || steering.must_see(unseen_tokens);
}

}  // namespace strait
