#pragma once

#include <memory>

#include "server/site.h"
#include "server/transport.h"

namespace strait::server {

// Takes a request through the guard to its route, and the route's replies back to the client.
std::shared_ptr<Call> open_call(Site& site, RequestHead head, Responder& responder);

}  // namespace strait::server
