#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "base/tensor_source.h"
#include "checkpoint/input_file.h"

namespace strait {

// A tensor as a safetensors header lists it.
struct StoredTensor {
  std::string name;
  TensorInfo info;
  std::string dtype;      // the header's word
  bool is_float = false;  // BF16, F16 or F32; else info.dtype means nothing
  int64_t begin = 0;      // bytes from the start of the file
  int64_t end = 0;
};

// Throws unless the tensors fill the rest of the file exactly, each as large as its shape says.
std::vector<StoredTensor> read_safetensors_header(const InputFile& file);

}  // namespace strait
