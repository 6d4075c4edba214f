#pragma once

#include <memory>

#include "base/tensor_source.h"
#include "checkpoint/config.h"
#include "checkpoint/gguf/container.h"

namespace strait::gguf {

// Presents the file's tensors under the names, shapes and conventions of a transformers checkpoint,
// but for what `config`, the file's own, says of norms and value heads. Throws if a tensor is
// missing, has the wrong shape or an unsupported type, or is left over.
std::unique_ptr<TensorSource> open_tensors(std::shared_ptr<const Container> file,
                                           const ModelConfig& config);

}  // namespace strait::gguf
