#pragma once

#include "checkpoint/config.h"
#include "plan/recorder.h"

namespace strait {

// How fast each pair of a head turns, after scaling.
RotarySpec rotary_spec(const RopeConfig& rope);

}  // namespace strait
