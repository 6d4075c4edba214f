#include "backend/cuda/load_weights.h"

#include <algorithm>
#include <atomic>
#include <future>
#include <thread>
#include <vector>

#include "backend/cuda/kernels/kernels.h"
#include "backend/cuda/resources.h"

namespace strait::cuda {
namespace {

constexpr int64_t kPieceBytes = 8 << 20;
constexpr unsigned kMostReaders = 12;

struct Piece {
  WeightId weight;
  int64_t first_row;
  int64_t rows;
};

// Reading from the page cache is slower than the bus, so several threads each read and send pieces.
void copy_pieces(const Gpu& gpu, const Schedule& schedule, const TensorSource* source,
                 const std::vector<Piece>& pieces) {
  int64_t largest = 0;
  int64_t total = 0;
  for (const Piece& piece : pieces) {
    const int64_t bytes = piece.rows * schedule.plan.weights[piece.weight].row_bytes();
    largest = std::max(largest, bytes);
    total += bytes;
  }
  std::atomic<size_t> next = 0;
  const auto read_and_send = [&] {
    const PinnedMemory buffer = allocate_pinned(largest);
    const Stream stream = make_stream();
    for (size_t i = next++; i < pieces.size(); i = next++) {
      const Piece& piece = pieces[i];
      const Weight& weight = schedule.plan.weights[piece.weight];
      read_rows(weight, source, piece.first_row, piece.rows, buffer.get());
      std::byte* target = gpu.weights + schedule.weight_offsets[piece.weight] +
                          piece.first_row * weight.row_bytes();
      check(cudaMemcpyAsync(target, buffer.get(), piece.rows * weight.row_bytes(),
                            cudaMemcpyHostToDevice, stream.get()));
      check(cudaStreamSynchronize(stream.get()));
    }
  };
  std::vector<std::future<void>> readers(
      std::min<int64_t>(std::clamp(std::thread::hardware_concurrency(), 1U, kMostReaders),
                        ceil_div(total, kPieceBytes)));
  for (auto& reader : readers) reader = std::async(std::launch::async, read_and_send);
  for (auto& reader : readers) reader.get();
}

}  // namespace

void load_weights(Gpu& gpu, const Schedule& schedule, const TensorSource* source) {
  // Kernels read the rows that pad a matrix.
  check(cudaMemsetAsync(gpu.weights, 0, schedule.memory.weights, gpu.stream));
  std::vector<Piece> pieces;
  for (WeightId id = 0; id < std::ssize(schedule.plan.weights); ++id) {
    const Weight& weight = schedule.plan.weights[id];
    const int64_t rows = int64_t{weight.groups} * weight.rows;
    if (source == nullptr && weight.computed.empty()) {
      fill_dummy(gpu, gpu.weights + schedule.weight_offsets[id], weight.dtype,
                 rows * weight.columns, dummy_generator(weight));
      continue;
    }
    const int64_t step = std::max<int64_t>(kPieceBytes / weight.row_bytes(), 1);
    for (int64_t first = 0; first < rows; first += step) {
      pieces.push_back({id, first, std::min(step, rows - first)});
    }
  }
  check(cudaStreamSynchronize(gpu.stream));
  copy_pieces(gpu, schedule, source, pieces);
}

}  // namespace strait::cuda
