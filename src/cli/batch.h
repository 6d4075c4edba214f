#pragma once

#include "engine/engine.h"

namespace strait {

// All of `strait batch`, as serve_main() is all of `strait serve`.
int batch_main(int argc, char** argv, const EngineHook& hook = {});

}  // namespace strait
