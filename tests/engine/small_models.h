#pragma once

#include "checkpoint/config.h"
#include "support/real_models.h"

namespace strait {

// A released model's kinds of layer and sizes of head, with little else.
inline ModelConfig miniature(const ModelConfig& released) {
  ModelConfig config = models::shallow(released);
  config.vocabulary = 256;
  config.draft_head = config.attention.output_gate;
  config.hidden_size = config.mlp.width = 64;
  config.attention.heads = 2;
  config.attention.kv_heads = 1;
  config.gdn.key_heads = 1;
  config.gdn.value_heads = 2;
  config.moe.experts = 8;
  config.moe.chosen = 2;
  config.moe.width = config.moe.shared_width = 32;
  config.streams.rank = 32;
  config.indexer.budget = 24;  // so that most requests drop blocks
  config.ple.heads_per_order = 2;
  config.ple.width = 64;
  config.ple.end_token = 5;
  return config;
}

}  // namespace strait
