#pragma once

#include <optional>

#include "base/tensor_source.h"
#include "checkpoint/config.h"
#include "plan/plan.h"

namespace strait {

// Whether there is an MTP head to record.
bool has_draft_head(const ModelConfig& config, const TensorSource* source);

// Records the model's step, checking every tensor's presence and shape. With no source it assumes
// the tensors that the config implies. The KV cache has the model's dtype unless `kv_dtype` is
// given. Without `draft_passes`, of which there are at most `max_drafts`, the MTP head is left out.
Plan record_model(const ModelConfig& config, const TensorSource* source, DType model_dtype,
                  int max_drafts, std::optional<DType> kv_dtype = std::nullopt,
                  int draft_passes = 0);

}  // namespace strait
