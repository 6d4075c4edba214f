#include "model/blocks.h"
#include "model/rotary.h"

namespace strait {

std::vector<Linear> indexer_projections(const Weights& weights, const ModelConfig& config) {
  const int size = config.indexer.head_size;
  const int queries = config.indexer.heads * size;
  const LinearShape both{"index_qk_proj", queries + size, config.hidden_size};
  return {weights.linear("indexer.q", both, {"query", both.rows, {{0, queries}}}),
          weights.linear("indexer.k", both, {"key", both.rows, {{queries, size}}})};
}

BlockChoice choose_blocks(Recorder& ops, const Weights& weights, const ModelConfig& config, Act q,
                          Act k) {
  const int size = config.indexer.head_size;
  const int block = config.indexer.block;
  q = ops.rotate("indexer.q_rotated", q, size, weights.norm("q_layernorm", size),
                 rotary_spec(config.rope));
  k = block_keys(ops, weights, config, k);
  return ops.select_blocks("indexer.blocks", q, k, block, config.indexer.budget / block);
}

Act block_keys(Recorder& ops, const Weights& weights, const ModelConfig& config, Act k) {
  const int size = config.indexer.head_size;
  const int block = config.indexer.block;
  k = ops.pool_keys("indexer.pooled", k, block);
  // A block's key is made at its last token, and has the position of its first.
  return ops.rotate("indexer.k_rotated", k, size, weights.norm("k_layernorm", size),
                    rotary_spec(config.rope),
                    /*lag=*/block - 1);
}

}  // namespace strait
