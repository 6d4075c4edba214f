#pragma once

#include <vector>

#include "ops/cases.h"

// Models of one or two layers with dummy weights.
namespace strait::test_models {

// A mixture of experts with GDN heads of 16 by 24.
TestModel tiny();

// A dense hybrid with heads of the released sizes, but few of them.
TestModel narrow();

// No width is a multiple of anything.
TestModel odd();

// tiny() and odd() with Flash-Next's streams, n-gram tables and sparse attention. Short inputs
// already drop blocks and hold the end token.
TestModel flash();
TestModel flash_odd();

// Those two, and variants with other lengths of a block or an FP8 cache.
std::vector<TestModel> flash_variants();

// Budgets of several pages, the released one among them.
std::vector<TestModel> flash_long();

// The five single models above, and the other blocks and weight dtypes.
std::vector<TestModel> small();

// Each has some of a released model's widths, and is shrunk where they are not its point.
std::vector<TestModel> real_widths();

// For each format a hybrid with a dense layer and one of experts, whose matrices all have it.
std::vector<TestModel> each_format();

// Formats and column orders that differ within a projection, and between routed and shared experts.
std::vector<TestModel> mixed_formats();

// W8A8 layers, each with a projection that has many tiles of weights.
std::vector<TestModel> wide_fp8();

// Quantised hyper-connections, some with two formats in one projection.
std::vector<TestModel> flash_formats();

// Interleaved value heads and an FP8 cache, as variants of tiny(), narrow() and odd().
std::vector<TestModel> other_caches();

// GPU models with the released attention's four key heads, and a bf16 or an FP8 cache.
std::vector<TestModel> with_four_key_heads();

// With an MTP head that has a pass for each draft: small models, quantised ones and released
// widths.
std::vector<TestModel> with_draft_heads();

// Little more than a head, whose logits have a standard deviation of about `spread`.
TestModel sampler(int vocabulary, float spread);

// GPU models with kernels whose blocks wait for each other.
std::vector<TestModel> with_waiting_blocks();

// GPU models whose blocks go round their rings of weights many times in a short step.
std::vector<TestModel> with_busy_rings();

}  // namespace strait::test_models
