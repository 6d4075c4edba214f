#pragma once

#include "backend/cuda/device/hopper.cuh"
#include "backend/cuda/tiling.h"

namespace strait::cuda {

// How 16 rows of a row-major matrix lie in a stage: as kPanels short panels, one after another.
// Pieces are permuted by their address, as the copy engine does it, so a stage may start at any
// multiple of 128 bytes.
template <int kPanels>
struct RowMajor {
  static constexpr int kHalfBytes = 8 * kPanelRowBytes;
  static constexpr int kBytes = 2 * kPanels * kHalfBytes;

  STRAIT_DEVICE static Shared address(Shared stage, int row, int byte) {
    const Shared plain = stage + row * kPanelRowBytes + byte % kPanelRowBytes;
    return (plain ^ (plain >> 3 & 0x70)) + byte / kPanelRowBytes * 2 * kHalfBytes;
  }

  template <class T>
  STRAIT_DEVICE static const T* at(const std::byte* stage, int row, int byte) {
    return static_cast<const T*>(
        __cvta_shared_to_generic(address(shared_address(stage), row, byte)));
  }

  // What a lane gives ldmatrix, where the lower half lies so far after the upper one.
  STRAIT_DEVICE static Shared lane_address(Shared upper, int to_lower = kHalfBytes) {
    return address(upper + lane_id() / 8 % 2 * to_lower, lane_id() % 8, lane_id() / 16 * 16);
  }

  // Bytes 32 step to 32 step + 31 of the first panel, as load_down() gives them.
  STRAIT_DEVICE static Fragment load_step(Shared lane_address, int step) {
    return load_blocks(lane_address ^ 32 * step);
  }

  class Source {
   public:
    Source() = default;

    STRAIT_DEVICE Source(const WeightView& matrix, TileRows tile, int chunk)
        : byte_(chunk * kPanels * kPanelRowBytes + 16 * piece()),
          upper_(matrix.data + int64_t{tile.upper + row()} * matrix.row_bytes + byte_),
          to_lower_((tile.lower - tile.upper) * matrix.row_bytes) {}

    template <class Copy>
    STRAIT_DEVICE void fetch(const WeightView& matrix, Shared stage, Copy copy) const {
#pragma unroll
      for (int i = 0; i < 2 * kPanels; ++i) {
        const int down = i % 2 * 4;
        const int across = i / 2 * kPanelRowBytes;
        const Shared target = address(stage, row() + down, 16 * piece()) + i / 2 * 2 * kHalfBytes;
        const std::byte* source = upper_ + down * matrix.row_bytes + across;
        copy(target, source, byte_ + across < matrix.row_bytes);
        copy(target + kHalfBytes, source + to_lower_, byte_ + across < matrix.row_bytes);
      }
    }

    STRAIT_DEVICE void advance(const WeightView&) {
      byte_ += kPanels * kPanelRowBytes;
      upper_ += kPanels * kPanelRowBytes;
    }

   private:
    STRAIT_DEVICE static int piece() { return threadIdx.x % 8; }
    STRAIT_DEVICE static int row() { return lane_id() / 8; }

    int byte_;
    const std::byte* upper_;
    int to_lower_;
  };
};

}  // namespace strait::cuda
