#pragma once

#include "engine/engine.h"

namespace strait {

// All of `strait serve`: reads the flags from argv[1] on, serves until it is stopped, reports a
// failure, and gives the exit code. Tests use `hook` to script what the model says.
int serve_main(int argc, char** argv, const EngineHook& hook = {});

}  // namespace strait
