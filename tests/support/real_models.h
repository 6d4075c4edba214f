#pragma once

#include <string>
#include <vector>

#include "checkpoint/config.h"

// The shapes of released models, whole.
namespace strait::models {

ModelConfig qwen3_5_0_8b();
ModelConfig qwen3_6_27b();
ModelConfig qwen3_6_35b_a3b();
ModelConfig qwen3_8_2_4t();
ModelConfig qwen3_8_flash_next();
ModelConfig qwen3_next_80b();
ModelConfig qwen3_0_6b();
ModelConfig qwen3_30b_a3b();
ModelConfig qwen2_5_0_5b();
ModelConfig smollm2_135m();

struct Named {
  std::string name;
  ModelConfig config;
};

// All of the above, which covers every family, under the names of their releases.
std::vector<Named> all();

// Keeps one layer of each kind of mixer. The first has the per-layer embedding, if there is one.
ModelConfig shallow(ModelConfig config);

}  // namespace strait::models
