#include "backend/cuda/load_weights.h"

#include <algorithm>
#include <atomic>
#include <future>
#include <thread>
#include <vector>

#include "backend/cuda/kernels/kernels.h"
#include "backend/cuda/resources.h"
#include "plan/cuda_packing.h"

namespace strait::cuda {
namespace {

constexpr int64_t kPieceBytes = 8 << 20;
constexpr unsigned kMostReaders = 12;

struct Piece {
  WeightId weight;
  int first_row;
  int rows;
};

// Sends pieces on a stream of its own. Quantised rows go through a buffer on the device, which
// packs them.
class Sender {
 public:
  Sender(const Gpu& gpu, const Schedule& schedule, const TensorSource* source, int64_t largest)
      : gpu_(gpu), schedule_(schedule), source_(source), largest_(largest) {}

  void send(const Piece& piece) {
    const Weight& weight = schedule_.plan.weights[piece.weight];
    std::byte* matrix = gpu_.weights + schedule_.weight_offsets[piece.weight];
    if (weight.quantised() && !coded_) coded_ = allocate_device(largest_);
    if (weight.quantised() && source_ == nullptr) {
      make_dummy_rows(stream_.get(), dummy_codes(weight), piece.first_row, piece.rows,
                      coded_.get());
    } else {
      if (!read_) read_ = allocate_pinned(largest_);
      read_rows(weight, source_, piece.first_row, piece.rows, read_.get());
      check(cudaMemcpyAsync(
          weight.quantised() ? coded_.get() : matrix + piece.first_row * weight.row_bytes(),
          read_.get(), piece.rows * weight.loaded_row_bytes(), cudaMemcpyHostToDevice,
          stream_.get()));
    }
    if (weight.quantised()) {
      pack_rows(stream_.get(), weight, coded_.get(), piece.first_row, piece.rows, matrix);
    }
    check(cudaStreamSynchronize(stream_.get()));
  }

 private:
  const Gpu& gpu_;
  const Schedule& schedule_;
  const TensorSource* source_;
  int64_t largest_;
  Stream stream_ = make_stream();
  PinnedMemory read_;
  DeviceMemory coded_;
};

// Reading from the page cache is slower than the bus, so several threads each read and send pieces.
void send_pieces(const Gpu& gpu, const Schedule& schedule, const TensorSource* source,
                 const std::vector<Piece>& pieces) {
  int64_t largest = 0;
  int64_t total = 0;
  for (const Piece& piece : pieces) {
    const int64_t bytes = piece.rows * schedule.plan.weights[piece.weight].loaded_row_bytes();
    largest = std::max(largest, bytes);
    total += bytes;
  }
  std::atomic<size_t> next = 0;
  const auto work = [&] {
    Sender sender(gpu, schedule, source, largest);
    for (size_t i = next++; i < pieces.size(); i = next++) sender.send(pieces[i]);
  };
  std::vector<std::future<void>> readers(
      std::min<int64_t>(std::clamp(std::thread::hardware_concurrency(), 1U, kMostReaders),
                        ceil_div(total, kPieceBytes)));
  for (auto& reader : readers) reader = std::async(std::launch::async, work);
  for (auto& reader : readers) reader.get();
}

// Most FP8 checkpoints have a scale for each square of 128 by 128, or one for a whole tensor.
// Products are then quicker. Whether merged and reordered rows keep to the squares is plain only
// here.
std::vector<uint8_t> find_square_scales(Gpu& gpu, const Schedule& schedule) {
  std::vector<uint8_t> same;
  same.reserve(schedule.plan.weights.size());
  for (const Weight& weight : schedule.plan.weights)
    same.push_back(is_fp8(weight.format) && !weight.on_host ? 1 : 0);
  const DeviceMemory memory = allocate_device(std::ssize(same));
  auto* flags = reinterpret_cast<uint8_t*>(memory.get());
  check(cudaMemcpyAsync(flags, same.data(), same.size(), cudaMemcpyHostToDevice, gpu.stream));
  for (size_t id = 0; id < same.size(); ++id) {
    if (same[id] == 0) continue;
    compare_scales(gpu, schedule.plan.weights[id], gpu.weights + schedule.weight_offsets[id],
                   flags + id);
  }
  check(cudaMemcpyAsync(same.data(), flags, same.size(), cudaMemcpyDeviceToHost, gpu.stream));
  check(cudaStreamSynchronize(gpu.stream));
  return same;
}

}  // namespace

void load_weights(Gpu& gpu, const Schedule& schedule, const TensorSource* source) {
  // Kernels read the rows that pad a matrix.
  check(cudaMemsetAsync(gpu.weights, 0, schedule.memory.weights, gpu.stream));
  std::vector<Piece> pieces;
  for (WeightId id = 0; id < std::ssize(schedule.plan.weights); ++id) {
    const Weight& weight = schedule.plan.weights[id];
    if (weight.on_host) continue;
    const int64_t rows = int64_t{weight.groups} * weight.rows;
    if (source == nullptr && weight.computed.empty() && !weight.quantised()) {
      fill_dummy(gpu, gpu.weights + schedule.weight_offsets[id], weight.dtype,
                 rows * weight.columns, dummy_generator(weight));
      continue;
    }
    const int64_t step =
        round_up<int64_t>(ceil_div(kPieceBytes, weight.loaded_row_bytes()), Bricks::kRows);
    for (int64_t first = 0; first < rows; first += step) {
      pieces.push_back(
          {id, static_cast<int>(first), static_cast<int>(std::min(step, rows - first))});
    }
  }
  check(cudaStreamSynchronize(gpu.stream));
  send_pieces(gpu, schedule, source, pieces);
  gpu.square_scales = find_square_scales(gpu, schedule);
}

}  // namespace strait::cuda
