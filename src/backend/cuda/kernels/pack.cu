// Turns CodedRows into bricks or FP8 rows while a model loads.
#include "backend/cuda/device/weight_layouts.cuh"
#include "backend/cuda/kernels/kernels.h"

namespace strait::cuda {
namespace {

constexpr int kWarps = 4;

struct PackArguments {
  Layout layout;
  int columns;
  int rows;
  std::byte* coded;
  std::byte* target;
};

// Past the end of the row or the matrix a scale is 0.
STRAIT_DEVICE void write_record(const PackArguments& a, const CodedRow& row, bool exists, int first,
                                uint8_t* record) {
  const Bricks bricks(a.layout);
  const auto write_wide = [&](int field_at, int index, float value) {
    if (bricks.layout.block_dtype == DType::kF32) {
      reinterpret_cast<float*>(record + field_at)[index] = value;
    } else if (bricks.layout.block_dtype == DType::kF16) {
      reinterpret_cast<__half*>(record + field_at)[index] = value;
    } else {
      reinterpret_cast<__nv_bfloat16*>(record + field_at)[index] = value;
    }
  };
  for (int i = 0; i < bricks.blocks(); ++i) {
    const int column = first + i * bricks.layout.block;
    const bool inside = exists && column < a.columns;
    const int block = a.layout.row_scale ? 0 : column / a.layout.block;
    write_wide(0, i, !inside ? 0 : a.layout.row_scale ? *row.row_scale : row.block_scales[block]);
    if (a.layout.offsets == Offsets::kNone) continue;
    const float offset = inside ? row.block_offsets[block] : 0;
    if (a.layout.offsets == Offsets::kZeroPoint) {
      record[bricks.block_offsets_at() + i] = static_cast<uint8_t>(offset);
    } else {
      write_wide(bricks.block_offsets_at(), i, offset);
    }
  }
  for (int i = 0; i < bricks.groups(); ++i) {
    const int group = first / a.layout.group + i;
    const bool inside = exists && group < row.groups;

    record[bricks.group_scales_at() + i] = inside ? row.group_scales[group] : 0;
    if (a.layout.has_group_offset_bytes()) {
      record[bricks.group_offsets_at() + i] = inside ? row.group_offsets[group] : 0;
    }
  }
}

// One warp a brick.
template <Codes kCodes, int kBits>
__global__ void pack_kernel(const __grid_constant__ PackArguments a) {
  const Bricks bricks(a.layout);
  const int chunks = ceil_div(a.columns, Bricks::kColumns);
  const int brick = blockIdx.x * kWarps + threadIdx.x / kWarp;
  if (brick >= ceil_div(a.rows, Bricks::kRows) * chunks) return;
  const int index = brick / chunks * Bricks::kRows + quad();
  const int first = brick % chunks * Bricks::kColumns;
  const bool exists = index < a.rows;
  const CodedRow row(a.layout, a.columns, a.coded + index * CodedRow::bytes(a.layout, a.columns));
  std::byte* target = a.target + int64_t{brick} * bricks.bytes();

  constexpr BrickOrder kOrder{kCodes, kBits};
  uint32_t words[kBits] = {};
#pragma unroll
  for (int pair = 0; pair < 16; ++pair) {
#pragma unroll
    for (int element = 0; element < 2; ++element) {
      const int column = first + 8 * pair + 2 * quad_lane() + element;
      const uint32_t code = exists && column < a.columns ? row.codes[column] : 0;
#pragma unroll
      for (int bit = 0; bit < kBits; ++bit) {
        const BrickOrder::Place place = kOrder.place(pair, element, bit);
        words[place.word] |= (code >> bit & 1) << place.bit;
      }
    }
  }
#pragma unroll
  for (int word = 0; word < kBits; ++word) {
    reinterpret_cast<uint32_t*>(target)[kOrder.word_at(lane_id(), word)] = words[word];
  }
  if (quad_lane() == 0) {
    write_record(
        a, row, exists, first,
        reinterpret_cast<uint8_t*>(target) + bricks.code_bytes() + quad() * bricks.record_bytes());
  }
}

// One block a row.
__global__ void pack_fp8_kernel(PackArguments a, Fp8Rows rows, int first_row) {
  const CodedRow row(a.layout, a.columns,
                     a.coded + blockIdx.x * CodedRow::bytes(a.layout, a.columns));
  const int index = first_row + blockIdx.x;
  for (int i = threadIdx.x; i < a.columns; i += blockDim.x) {
    a.target[rows.code_at(index, i)] = std::byte{row.codes[i]};
    if (const int block = i / Fp8Rows::kBlock; i % Fp8Rows::kBlock == 0) {
      *reinterpret_cast<float*>(a.target + rows.scale_at(index, block)) =
          a.layout.row_scale ? *row.row_scale : row.block_scales[block];
    }
  }
}

// The grid is (squares down, squares across), with a thread on each row.
__global__ void compare_scales_kernel(const std::byte* matrix, Fp8Rows rows, uint8_t* same) {
  const int first = blockIdx.x * Fp8Rows::kBlock;
  const auto* scales = reinterpret_cast<const float*>(matrix + rows.scale_at(first, blockIdx.y));
  if (first + threadIdx.x < rows.rows && scales[threadIdx.x] != scales[0]) *same = 0;
}

// One block a row.
__global__ void dummy_rows_kernel(DummyCodes codes, int64_t first_row, std::byte* coded) {
  const CodedRow row(codes.layout, codes.columns,
                     coded + blockIdx.x * CodedRow::bytes(codes.layout, codes.columns));
  codes.fill(first_row + blockIdx.x, row, threadIdx.x, blockDim.x);
}

}  // namespace

void pack_rows(cudaStream_t stream, const Weight& weight, std::byte* coded, int first_row, int rows,
               std::byte* matrix) {
  PackArguments a{layout_of(weight.format), weight.columns, rows, coded, matrix};
  if (is_fp8(weight.format)) {
    pack_fp8_kernel<<<rows, kWarps * kWarp, 0, stream>>>(
        a, {cuda_padded_rows(weight), weight.columns}, first_row);
  } else {
    a.target += Bricks(a.layout).row_at(first_row, weight.columns);
    const int count = ceil_div(rows, Bricks::kRows) * ceil_div(weight.columns, Bricks::kColumns);
    auto start = [&]<class Layout>(Layout) {
      pack_kernel<Layout::Share::kCodes, Layout::Share::kBits>
          <<<ceil_div(count, kWarps), kWarps * kWarp, 0, stream>>>(a);
    };
    with_bricks<kFirstBrickFormat, kFormatCount>(static_cast<int>(weight.format), start);
  }
  check(cudaGetLastError());
}

void compare_scales(Gpu& gpu, const Weight& weight, const std::byte* matrix, uint8_t* same) {
  const Fp8Rows rows{cuda_padded_rows(weight), weight.columns};
  const dim3 grid(ceil_div(rows.rows, Fp8Rows::kBlock), rows.stride() / Fp8Rows::kBlock);
  compare_scales_kernel<<<grid, Fp8Rows::kBlock, 0, gpu.stream>>>(matrix, rows, same);
  check(cudaGetLastError());
}

void make_dummy_rows(cudaStream_t stream, const DummyCodes& codes, int64_t first_row, int rows,
                     std::byte* coded) {
  dummy_rows_kernel<<<rows, kWarps * kWarp, 0, stream>>>(codes, first_row, coded);
  check(cudaGetLastError());
}

}  // namespace strait::cuda
