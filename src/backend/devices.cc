#include <dlfcn.h>

#include <filesystem>
#include <string>
#include <string_view>

#include "backend/backend.h"
#include "backend/cpu/cpu_backend.h"
#include "backend/module.h"
#include "base/error.h"
#include "base/lib_folder.h"

namespace strait {
namespace {

bool driver_has_gpu(void* driver) {
  const auto start = reinterpret_cast<int (*)(unsigned)>(dlsym(driver, "cuInit"));
  const auto count = reinterpret_cast<int (*)(int*)>(dlsym(driver, "cuDeviceGetCount"));
  int gpus = 0;
  return start != nullptr && count != nullptr && start(0) == 0 && count(&gpus) == 0 && gpus > 0;
}

// Falling back to the CPU would hide from the owner of a GPU why it is idle.
[[noreturn]] void report_broken_module(std::string_view cause) {
  constexpr std::string_view kCublas = "libcublasLt.so.";
  if (cause.starts_with(kCublas)) {
    const std::string_view file = cause.substr(0, cause.find(':'));
    fail(
        "the GPU needs NVIDIA's {0}, which was not found; install cuBLAS for CUDA {1} (NVIDIA's "
        "package libcublas-{1}-0, or libcublas={1} from conda-forge) and, if it is not in "
        "/usr/local/cuda/lib64, name its folder in LD_LIBRARY_PATH, or use --device cpu",
        file, file.substr(kCublas.size()));
  }
  fail("cannot load the CUDA back end ({}); build or install it again, or use --device cpu", cause);
}

const BackendModule* load_cuda_module() {
  const std::filesystem::path path = lib_folder() / "libstrait_cuda.so";
  if (!std::filesystem::exists(path)) return nullptr;
  void* const driver = dlopen("libcuda.so.1", RTLD_LAZY);
  if (driver == nullptr) return nullptr;
  void* const module = dlopen(path.c_str(), RTLD_NOW);
  if (module != nullptr) return static_cast<const BackendModule*>(dlsym(module, kModuleSymbol));
  const std::string cause = dlerror();
  if (driver_has_gpu(driver)) report_broken_module(cause);
  return nullptr;
}

// Null without NVIDIA's driver or in a build without CUDA. The module stays loaded for good.
const BackendModule* cuda_module() {
  static const BackendModule* const module = load_cuda_module();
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

}  // namespace strait
