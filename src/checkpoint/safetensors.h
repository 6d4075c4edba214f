#pragma once

#include <filesystem>
#include <memory>

#include "base/tensor_source.h"

namespace strait {

// Opens one .safetensors file, an index of several, or a folder that holds either. It checks every
// header against its file and reads no tensor yet. Tensors are read with pread: back ends repack
// them, and mapped pages would count a second time in the process's memory.
//
// The source's find() throws for a tensor that is not BF16, F16 or F32.
std::unique_ptr<TensorSource> open_safetensors(const std::filesystem::path& path);

}  // namespace strait
