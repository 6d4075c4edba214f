#pragma once

#include <functional>

#include "cli/launch_flags.h"
#include "engine/engine.h"
#include "server/server.h"

namespace strait {

void print_notices(const std::vector<std::string>& notices);

// Loads the model, logs what was planned for it, and keeps it running for as long as `use` does.
void with_served_model(const LaunchArguments& arguments, const EngineHook& hook,
                       const std::function<void(const server::ServedModel&, const Limits&)>& use);

}  // namespace strait
