#pragma once

#include <span>

#include "backend/cuda/kernels/expert_tiles.h"
#include "backend/cuda/result.h"

namespace strait::cuda {

// Some rows of a matrix times an input. A route is one (row, choice) pair, numbered
// row * chosen + choice; a dense product has one a row.
struct Product {
  WeightView matrix;
  WeightView bias;
  int first_row = 0;    // of each group
  int width = 0;        // of the result
  bool gated = false;   // so many gate rows are followed by their up rows
  bool routed = false;  // each route has its expert's group
  Rows<std::byte> x;
  Rows<float> x_scales;  // if x is FP8
  int routes_a_row = 1;  // that share a row of x
  Result out;            // one row a route
  Rows<float> logits;    // in place of `out`
};

inline constexpr int kMostProducts = kCudaMaxSegments + 1;

// For a step of so many rows. It takes any weights on any card; see also direct_matmul.h.
void decoding_matmul(const Call& call, const Product& product, int rows);

// For quantised experts that seldom have two rows: each route is a product of its own.
void routes_matvec(const Call& call, const Product& product, Rows<int32_t> experts, int rows);

// For some of the direct FP8 products, and quicker where they have many tiles. Others have none.
int square_tiles(const Product& product, int rows);
void square_matmul(const Call& call, const Product& product, int rows);

}  // namespace strait::cuda
