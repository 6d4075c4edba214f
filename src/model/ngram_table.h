#pragma once

#include <string>

#include "checkpoint/config.h"
#include "model/tensor_catalog.h"
#include "plan/ngram_hash.h"
#include "plan/weight.h"

namespace strait {

// The hash reaches no row outside the table.
struct NgramTable {
  Weight table;
  NgramHash hash;
};

// The one that the checkpoint stores under `path`. With no checkpoint, the one that the config
// implies for its `ordinal`-th such layer.
NgramTable find_ngram_table(TensorCatalog& catalog, const ModelConfig& config,
                            const std::string& path, int ordinal);

}  // namespace strait
