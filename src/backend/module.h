#pragma once

#include <memory>
#include <optional>

#include "backend/backend.h"

namespace strait {

// What a back end that is loaded at run time exports, under the name kModuleSymbol.
struct BackendModule {
  std::optional<DeviceInfo> (*probe)();
  std::unique_ptr<Backend> (*make)(const Schedule&, const TensorSource*);
};
inline constexpr const char* kModuleSymbol = "strait_backend_module";

}  // namespace strait
