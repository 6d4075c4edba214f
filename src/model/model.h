#pragma once

#include <optional>

#include "base/tensor_source.h"
#include "checkpoint/config.h"
#include "plan/plan.h"

namespace strait {

// Records the model's step, checking every tensor's presence and shape. With no source it assumes
// the tensors that the config implies. The KV cache has the model's dtype unless `kv_dtype` is
// given.
Plan record_model(const ModelConfig& config, const TensorSource* source, DType model_dtype,
                  int max_drafts, std::optional<DType> kv_dtype = std::nullopt);

}  // namespace strait
