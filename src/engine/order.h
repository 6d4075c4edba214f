#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "engine/request.h"

namespace strait {

// A request on its way to the engine. Its prompt is kept apart, so that replies can share one.
struct Order {
  std::shared_ptr<const std::vector<int32_t>> prompt;
  Request request;
};

}  // namespace strait
