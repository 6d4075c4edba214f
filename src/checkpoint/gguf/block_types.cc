#include "checkpoint/gguf/block_types.h"

#include <array>
#include <bit>
#include <cstring>

namespace strait::gguf {
namespace {

using Bytes = const uint8_t*;

float half(Bytes bytes) {
  float value = 0;
  to_floats(DType::kF16, reinterpret_cast<const std::byte*>(bytes), {&value, 1});
  return value;
}

// Byte i holds a field of kBits for each of the codes i, i + kRun, i + 2 kRun and so on, lowest
// first. With a kShift they are those codes' upper bits.
template <int kBits, size_t kRun, int kShift = 0>
void unpack(Bytes __restrict bytes, uint8_t* __restrict codes) {
#pragma GCC unroll 8
  for (size_t field = 0; field < 8 / kBits; ++field) {
    for (size_t i = 0; i < kRun; ++i) {
      const int bits = bytes[i] >> (field * kBits) & ((1 << kBits) - 1);
      uint8_t& code = codes[field * kRun + i];
      code = (kShift > 0 ? code : 0) | bits << kShift;
    }
  }
}

// The same for a block of 256 codes, which is several such runs.
template <int kBits, size_t kRun, int kShift = 0>
void unpack_256(Bytes bytes, uint8_t* codes) {
  for (size_t at = 0; at < 256 * kBits / 8; at += kRun) {
    unpack<kBits, kRun, kShift>(bytes + at, codes + at * 8 / kBits);
  }
}

// Bit i of four bytes is the fifth bit of code i.
void add_fifth_bits(Bytes bytes, uint8_t* codes) {
  for (size_t i = 0; i < 4; ++i) {
    // Byte j keeps bit j, and the sum carries that into its top bit.
    const uint64_t picked = bytes[i] * 0x0101010101010101ULL & 0x8040201008040201;
    uint64_t eight = 0;
    std::memcpy(&eight, codes + 8 * i, 8);
    eight |= (picked + 0x7F7F7F7F7F7F7F7F) >> 3 & 0x1010101010101010;
    std::memcpy(codes + 8 * i, &eight, 8);
  }
}

// Each function below decodes block `b` of a row.

void q8_0(Bytes __restrict block, size_t b, const CodedRow& row) {
  row.block_scales[b] = half(block);
  std::array<uint8_t, 32> codes{};
  for (size_t i = 0; i < 32; ++i) codes[i] = block[2 + i] ^ 0x80;
  std::memcpy(row.codes + 32 * b, codes.data(), 32);
}

// Q4_0, Q4_1, Q5_0, Q5_1 and IQ4_NL.
template <int kBits, bool kOffset>
void small_block(Bytes block, size_t b, const CodedRow& row) {
  row.block_scales[b] = half(block);
  if (kOffset) row.block_offsets[b] = half(block + 2);
  const Bytes rest = block + (kOffset ? 4 : 2);
  unpack<4, 16>(rest + (kBits == 5 ? 4 : 0), row.codes + 32 * b);
  if (kBits == 5) add_fifth_bits(rest, row.codes + 32 * b);
}

void q2_k(Bytes block, size_t b, const CodedRow& row) {
  std::memcpy(row.group_scales + 16 * b, block, 16);
  unpack_256<2, 32>(block + 16, row.codes + 256 * b);
  row.block_scales[b] = half(block + 80);
  row.block_offsets[b] = -half(block + 82);
}

void q3_k(Bytes block, size_t b, const CodedRow& row) {
  unpack_256<2, 32>(block + 32, row.codes + 256 * b);
  unpack_256<1, 32, 2>(block, row.codes + 256 * b);
  uint8_t* scales = row.group_scales + 16 * b;
  unpack<4, 8>(block + 96, scales);
  unpack<2, 4, 4>(block + 104, scales);
  for (size_t j = 0; j < 16; ++j) scales[j] -= 32;
  row.block_scales[b] = half(block + 108);
}

template <int kBits>
void q4_k_or_q5_k(Bytes block, size_t b, const CodedRow& row) {
  row.block_scales[b] = half(block);
  row.block_offsets[b] = -half(block + 2);
  const Bytes packed = block + 4;
  uint8_t* scales = row.group_scales + 8 * b;
  uint8_t* offsets = row.group_offsets + 8 * b;
  for (size_t j = 0; j < 4; ++j) {
    scales[j] = packed[j] & 63;
    offsets[j] = packed[j + 4] & 63;
    scales[j + 4] = (packed[j + 8] & 15) | packed[j] >> 6 << 4;
    offsets[j + 4] = packed[j + 8] >> 4 | packed[j + 4] >> 6 << 4;
  }
  unpack_256<4, 32>(block + (kBits == 5 ? 48 : 16), row.codes + 256 * b);
  if (kBits == 5) unpack_256<1, 32, 4>(block + 16, row.codes + 256 * b);
}

void q6_k(Bytes block, size_t b, const CodedRow& row) {
  unpack_256<4, 64>(block, row.codes + 256 * b);
  unpack_256<2, 32, 4>(block + 128, row.codes + 256 * b);
  std::memcpy(row.group_scales + 16 * b, block + 192, 16);
  row.block_scales[b] = half(block + 208);
}

void iq4_xs(Bytes block, size_t b, const CodedRow& row) {
  row.block_scales[b] = half(block);
  for (size_t j = 0; j < 8; ++j) {
    const int low = block[4 + j / 2] >> (j % 2 * 4) & 15;
    const int high = block[2 + j / 4] >> (j % 4 * 2) & 3;
    row.group_scales[8 * b + j] = (low | high << 4) - 32;
  }
  unpack_256<4, 16>(block + 8, row.codes + 256 * b);
}

void mxfp4(Bytes block, size_t b, const CodedRow& row) {
  row.block_scales[b] = block[0] == 0 ? 0x1p-127F : std::bit_cast<float>(uint32_t{block[0]} << 23);
  unpack<4, 16>(block + 1, row.codes + 32 * b);
}

void nvfp4(Bytes block, size_t b, const CodedRow& row) {
  for (size_t j = 0; j < 4; ++j) {
    // These scales have no sign, and what would be NaN stands for zero.
    const uint8_t scale = block[j] & 0x7F;
    row.group_scales[4 * b + j] = scale == 0x7F ? 0 : scale;
    unpack<4, 8>(block + 4 + 8 * j, row.codes + 64 * b + 16 * j);
  }
}

template <auto kDecodeBlock, int kBytes>
constexpr BlockType coded(uint32_t id, std::string_view name, int weights, Format format) {
  const auto decode = [](const std::byte* blocks, int count, const CodedRow& row) {
    for (size_t b = 0; b < static_cast<size_t>(count); ++b) {
      kDecodeBlock(reinterpret_cast<Bytes>(blocks) + b * kBytes, b, row);
    }
  };
  return {id, name, weights, kBytes, format, DType::kBF16, decode};
}

constexpr BlockType floats(uint32_t id, std::string_view name, DType dtype) {
  return {id, name, 1, size_of(dtype), Format::kFloat, dtype};
}

// clang-format off
constexpr auto kBlockTypes = std::to_array<BlockType>({
    floats(0, "F32", DType::kF32),
    floats(1, "F16", DType::kF16),
    floats(30, "BF16", DType::kBF16),
    coded<small_block<4, false>, 18>(2, "Q4_0", 32, Format::kQ4_0),
    coded<small_block<4, true>, 20>(3, "Q4_1", 32, Format::kQ4_1),
    coded<small_block<5, false>, 22>(6, "Q5_0", 32, Format::kQ5_0),
    coded<small_block<5, true>, 24>(7, "Q5_1", 32, Format::kQ5_1),
    coded<q8_0, 34>(8, "Q8_0", 32, Format::kQ8_0),
    coded<q2_k, 84>(10, "Q2_K", 256, Format::kQ2K),
    coded<q3_k, 110>(11, "Q3_K", 256, Format::kQ3K),
    coded<q4_k_or_q5_k<4>, 144>(12, "Q4_K", 256, Format::kQ4K),
    coded<q4_k_or_q5_k<5>, 176>(13, "Q5_K", 256, Format::kQ5K),
    coded<q6_k, 210>(14, "Q6_K", 256, Format::kQ6K),
    coded<small_block<4, false>, 18>(20, "IQ4_NL", 32, Format::kIq4Nl),
    coded<iq4_xs, 136>(23, "IQ4_XS", 256, Format::kIq4Xs),
    coded<mxfp4, 17>(39, "MXFP4", 32, Format::kMxfp4),
    coded<nvfp4, 36>(40, "NVFP4", 64, Format::kNvfp4),

    {9, "Q8_1"}, {15, "Q8_K"}, {16, "IQ2_XXS"}, {17, "IQ2_XS"}, {18, "IQ3_XXS"}, {19, "IQ1_S"},
    {21, "IQ3_S"}, {22, "IQ2_S"}, {24, "I8"}, {25, "I16"}, {26, "I32"}, {27, "I64"}, {28, "F64"},
    {29, "IQ1_M"}, {31, "Q4_0_4_4"}, {32, "Q4_0_4_8"}, {33, "Q4_0_8_8"}, {34, "TQ1_0"},
    {35, "TQ2_0"}, {41, "Q1_0"}, {42, "Q2_0"}, {43, "F8_E4M3"},
});
// clang-format on

}  // namespace

const BlockType* find_block_type(uint32_t id) {
  for (const BlockType& type : kBlockTypes) {
    if (type.id == id) return &type;
  }
  return nullptr;
}

}  // namespace strait::gguf
