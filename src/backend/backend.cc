#include "backend/backend.h"

#include <dlfcn.h>

#include <algorithm>
#include <filesystem>

#include "backend/cpu/cpu_backend.h"
#include "backend/module.h"
#include "base/error.h"

namespace strait {
namespace {

// Null without NVIDIA's driver or in a build without CUDA. The module stays loaded for good.
const BackendModule* cuda_module() {
  static const BackendModule* const module = []() -> const BackendModule* {
    const auto path =
        std::filesystem::read_symlink("/proc/self/exe").parent_path() / "../lib/libstrait_cuda.so";
    if (!std::filesystem::exists(path) || dlopen("libcuda.so.1", RTLD_LAZY) == nullptr)
      return nullptr;
    void* library = dlopen(path.c_str(), RTLD_NOW);
    if (library == nullptr) {
      fail("cannot load the CUDA back end ({}); rebuild it, or use --device cpu", dlerror());
    }
    return static_cast<const BackendModule*>(dlsym(library, kModuleSymbol));
  }();
  return module;
}

}  // namespace

std::optional<DeviceInfo> probe_device(Device device) {
  if (device == Device::kCpu) return probe_cpu();
  return cuda_module() != nullptr ? cuda_module()->probe() : std::nullopt;
}

std::unique_ptr<Backend> make_backend(const Schedule& schedule, const TensorSource* source) {
  if (schedule.options.device == Device::kCpu) return make_cpu_backend(schedule, source);
  if (!probe_device(Device::kCuda)) fail("no CUDA device was found; use --device cpu");
  return cuda_module()->make(schedule, source);
}

std::vector<float> read_value(Backend& backend, const Schedule& schedule, const StepShape& shape,
                              ValueId value) {
  const Value& described = schedule.plan.values[value];
  const Program& program = schedule.program_for(shape.rows());
  const int64_t offset = program.offsets[value];
  if (offset == kOnChip || described.persistent()) fail("{} is not in the arena", described.name);
  const Launch& maker = *std::ranges::find_if(program.launches, [&](const Launch& launch) {
    return std::ranges::count(launch.stores, value) > 0;
  });
  const int64_t rows = is_asked_for(maker, shape)
                           ? rows_of(described.extent, RowSet::kAll, shape_for(maker, shape))
                           : 0;
  if (rows == 0) return {};
  const int64_t stride = described.stride * size_of(described.dtype);
  std::vector<std::byte> stored((rows - 1) * stride + described.row_bytes());
  backend.read_arena(offset, stored);
  std::vector<float> values(rows * described.width);
  for (int64_t row = 0; row < rows; ++row) {
    to_floats(described.dtype, &stored[row * stride],
              std::span(values).subspan(row * described.width, described.width));
  }
  return values;
}

}  // namespace strait
