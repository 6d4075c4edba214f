#pragma once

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

}  // namespace strait::server
