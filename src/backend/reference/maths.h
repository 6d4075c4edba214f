#pragma once

#include <cmath>
#include <cstdint>
#include <functional>

#include "backend/reference/table.h"

namespace strait::reference {

inline float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }
inline float silu(float x) { return x * sigmoid(x); }
inline float softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }

float dot(Floats a, Floats b);

// sum += factor * x
void add_scaled(std::span<float> sum, float factor, Floats x);

void softmax(std::span<float> scores);

// Row r of the result is `matrix` times row r of `x`.
Table multiply(const Table& matrix, const Table& x);

// Calls `body` for each index, on several threads if `work` multiplications are worth them.
void parallel_for(int64_t count, int64_t work, const std::function<void(int64_t)>& body);

}  // namespace strait::reference
