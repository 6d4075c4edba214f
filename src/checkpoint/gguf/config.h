#pragma once

#include "checkpoint/config.h"
#include "checkpoint/generation_config.h"
#include "checkpoint/gguf/container.h"

namespace strait::gguf {

// The model's shape, from the keys and from which tensors there are.
ModelConfig read_config(const Container& file);

GenerationConfig read_generation_config(const Metadata& keys);

}  // namespace strait::gguf
