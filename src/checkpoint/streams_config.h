#pragma once

#include "checkpoint/config.h"
#include "checkpoint/json_object.h"

namespace strait {

// Adds what only qwen4_exp has to a config whose layers are known: the streams, the indexer, the
// per-layer embeddings and the GDN's gate.
void read_streams_config(const JsonObject& json, ModelConfig& config);

}  // namespace strait
