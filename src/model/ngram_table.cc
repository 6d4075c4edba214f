#include "model/ngram_table.h"

#include <algorithm>

#include "base/error.h"
#include "base/quote.h"
#include "base/random.h"
#include "checkpoint/quantised/recipe.h"
#include "model/weights.h"

namespace strait {
namespace {

constexpr int kSeedStep = 10007;  // from one layer's hash to the next

bool is_prime(int64_t number) {
  for (int64_t divisor = 2; divisor * divisor <= number; ++divisor) {
    if (number % divisor == 0) return false;
  }
  return number >= 2;
}

// So that no product with a token passes 63 bits.
int64_t multiplier_bound(const ModelConfig& config) { return INT64_MAX / config.vocabulary; }

// As transformers builds it. Heads have consecutive primes for sizes, through all the layers.
NgramHash implied_hash(const ModelConfig& config, int ordinal) {
  const PleConfig& ple = config.ple;
  NgramHash hash{.end_token = ple.end_token};
  for (int i = 0; i < ple.order; ++i) {
    const uint64_t bits = random_bits(ple.seed + int64_t{kSeedStep} * ordinal, i + 1);
    hash.multipliers.push_back(1 + 2 * static_cast<int64_t>(bits % (multiplier_bound(config) / 2)));
  }
  int64_t offset = 0;
  int64_t size = ple.least_head_rows;
  for (int head = -ordinal * ple.heads(); head < ple.heads(); ++head, ++size) {
    while (!is_prime(size)) ++size;
    if (head < 0) continue;
    hash.head_sizes.push_back(size);
    hash.head_offsets.push_back(offset);
    offset += size;
  }
  return hash;
}

NgramHash stored_hash(TensorCatalog& catalog, const ModelConfig& config, const std::string& path) {
  const PleConfig& ple = config.ple;
  return {
      catalog.claim_integers(path + "layer_multipliers", ple.order, 1, multiplier_bound(config)),
      catalog.claim_integers(path + "ngram_heads_vocab_sizes", ple.heads(), 1, INT32_MAX),
      catalog.claim_integers(path + "ngram_heads_offsets", ple.heads(), 0, INT32_MAX),
      ple.end_token};
}

int64_t rows_reached(const NgramHash& hash) {
  int64_t rows = 0;
  for (int head = 0; head < hash.heads(); ++head) {
    rows = std::max(rows, hash.head_offsets[head] + hash.head_sizes[head]);
  }
  return rows;
}

void append_tensor(TensorCatalog& catalog, const std::string& name, Weight& table) {
  const TensorInfo info = catalog.claim_rows(name, table.columns, INT32_MAX - table.rows);
  if (!table.runs.empty() && (info.dtype != table.dtype || info.format != table.format)) {
    fail("tensor {} has another dtype than the shards before it; download the model again",
         quote(catalog.stored_name(name)));
  }
  table.dtype = info.dtype;
  table.format = info.format;
  table.rows += static_cast<int>(info.shape[0]);
  if (info.shape[0] > 0) table.runs.push_back({catalog.stored_name(name), 0, info.shape[0]});
}

// The table is one tensor, or shards that are numbered from 0.
void append_stored(TensorCatalog& catalog, const std::string& module, int most_shards,
                   int64_t needed_rows, Weight& table) {
  if (catalog.stores(table.name)) return append_tensor(catalog, table.name, table);
  for (int shard = 0;; ++shard) {
    const std::string name = fmt::format("{}.shard_{}.weight", module, shard);
    if (!catalog.stores(name)) {
      if (table.rows >= needed_rows || shard >= most_shards) return;
      fail("the weights lack tensor {}, a shard of the n-gram table; download the model again",
           quote(catalog.stored_name(name)));
    }
    append_tensor(catalog, name, table);
  }
}

}  // namespace

NgramTable find_ngram_table(TensorCatalog& catalog, const ModelConfig& config,
                            const std::string& path, int ordinal) {
  const PleConfig& ple = config.ple;
  const std::string module = path + "ngram_embedding";
  Weight table{.name = module + ".weight",
               .rows = 0,
               .columns = ple.width / ple.heads(),
               .dummy = variance_keeping_range(1)};
  if (!catalog.has_source()) {
    const NgramHash hash = implied_hash(config, ordinal);
    table.dtype = config.recipe && config.recipe->fp8_ngram_table ? DType::kFP8 : config.dtype;
    table.rows = static_cast<int>(round_up<int64_t>(rows_reached(hash), ple.row_multiple));
    return {table, hash};
  }

  const NgramHash hash = stored_hash(catalog, config, path);
  append_stored(catalog, module, ple.shards, rows_reached(hash), table);
  if (table.rows < rows_reached(hash)) {
    fail(
        "the n-gram table {} has {} rows, but its heads' offsets and sizes reach {}; download the "
        "model again",
        quote(catalog.stored_name(module)), table.rows, rows_reached(hash));
  }
  return {table, hash};
}

}  // namespace strait
