#pragma once

#include <memory>

#include "engine/service.h"
#include "server/api.h"
#include "server/guard.h"
#include "server/metrics.h"
#include "server/transport.h"

namespace strait::server {

// What there is once the model has loaded.
struct Loaded {
  ApiContext context;
  Service& service;
  Metrics metrics;
};

// What every call works with. It outlives them.
struct Site {
  const Settings& settings;
  Transport& transport;
  Guard guard;
  Loaded* loaded = nullptr;  // for the I/O thread
};

// Takes a request through the guard to its route, and the route's replies back to the client.
std::shared_ptr<Call> open_call(Site& site, RequestHead head, Responder& responder);

}  // namespace strait::server
