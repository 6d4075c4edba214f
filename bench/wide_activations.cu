// Prints what the dtype rule saves: the time of writing and reading each of four activations as
// bf16 and as f32, for one layer of Qwen3.6-35B-A3B. Strait's own kernels have no f32 form, so
// these stand-ins move the same bytes.
#include <cublasLt.h>
#include <cuda_bf16.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <type_traits>

namespace {

using Bf16 = __nv_bfloat16;

constexpr int kRows = 8192;
constexpr int kHidden = 2048;
constexpr int kWidth = 4096;
constexpr int kEach = 8;  // elements of a thread
constexpr int kThreads = 256;
constexpr int kBlocks = kRows * kWidth / kEach / kThreads;

template <class Status>
void check(Status status) {
  if (status == Status{}) return;
  std::fprintf(stderr, "CUDA or cuBLAS failed with status %d\n", static_cast<int>(status));
  std::exit(1);
}

template <class T>
struct alignas(16) Piece {
  T at[kEach];
};

template <class T>
__device__ Piece<T>& piece_of(void* values) {
  return static_cast<Piece<T>*>(values)[blockIdx.x * kThreads + threadIdx.x];
}

// Varied values, since a product of zeros draws less power and runs faster.
template <class T>
__global__ void fill(void* values) {
  Piece<T> piece;
  for (int i = 0; i < kEach; ++i)
    piece.at[i] = __sinf((blockIdx.x * 37 + threadIdx.x * kEach + i) % 1021);
  piece_of<T>(values) = piece;
}

// Normalises heads of kHead unless that is 0, and gates unless Gate is void.
template <class X, int kHead, class Gate>
__global__ void consume(void* xs, void* gates, void* out) {
  const Piece<X> x = piece_of<X>(xs);
  float factors[kEach];
  float scale = 1;
  if constexpr (kHead > 0) {
    float squares = 0;
    for (const float value : x.at) squares += value * value;
    for (int distance = 1; distance < kHead / kEach; distance *= 2)
      squares += __shfl_xor_sync(~0U, squares, distance);
    scale = rsqrtf(squares / kHead + 1e-6F);
  }
  for (float& factor : factors) factor = scale;
  if constexpr (!std::is_void_v<Gate>) {
    const Piece<Gate> gate = piece_of<Gate>(gates);
    for (int i = 0; i < kEach; ++i)
      factors[i] = __fdividef(scale, 1 + __expf(-static_cast<float>(gate.at[i])));
  }
  Piece<Bf16> result;
  for (int i = 0; i < kEach; ++i) result.at[i] = static_cast<float>(x.at[i]) * factors[i];
  piece_of<Bf16>(out) = result;
}

void* filled_buffer() {
  void* buffer = nullptr;
  check(cudaMalloc(&buffer, sizeof(float) * kRows * kWidth));
  fill<Bf16><<<kBlocks, kThreads>>>(buffer);
  return buffer;
}

cublasLtMatrixLayout_t layout(cudaDataType type, int rows, int columns) {
  cublasLtMatrixLayout_t made = nullptr;
  check(cublasLtMatrixLayoutCreate(&made, type, rows, columns, rows));
  return made;
}

template <class Work>
float median_microseconds(Work work) {
  std::array<cudaEvent_t, 52> marks{};
  for (cudaEvent_t& mark : marks) {
    check(cudaEventCreate(&mark));
    work();
    check(cudaEventRecord(mark));
  }
  check(cudaDeviceSynchronize());
  std::array<float, marks.size() - 1> times{};
  for (size_t i = 0; i < times.size(); ++i)
    check(cudaEventElapsedTime(&times[i], marks[i], marks[i + 1]));
  std::ranges::sort(times);
  return 1000 * times[times.size() / 2];
}

// For gdn.core, gdn.z, attn.q and attn.gate, stored as T.
template <class T>
std::array<float, 4> times_as() {
  void* const input = filled_buffer();
  void* const weights = filled_buffer();
  void* const stored = filled_buffer();
  void* const other = filled_buffer();
  void* const out = filled_buffer();

  cublasLtHandle_t cublas = nullptr;
  check(cublasLtCreate(&cublas));
  cublasLtMatmulDesc_t product = nullptr;
  check(cublasLtMatmulDescCreate(&product, CUBLAS_COMPUTE_32F, CUDA_R_32F));
  const cublasOperation_t transposed = CUBLAS_OP_T;
  check(cublasLtMatmulDescSetAttribute(product, CUBLASLT_MATMUL_DESC_TRANSA, &transposed,
                                       sizeof(transposed)));
  auto* const of_weights = layout(CUDA_R_16BF, kHidden, kWidth);
  auto* const of_input = layout(CUDA_R_16BF, kHidden, kRows);
  auto* const of_result = layout(sizeof(T) == 4 ? CUDA_R_32F : CUDA_R_16BF, kWidth, kRows);
  const auto project = [&] {
    const float one = 1;
    const float zero = 0;
    check(cublasLtMatmul(cublas, product, &one, weights, of_weights, input, of_input, &zero, stored,
                         of_result, stored, of_result, nullptr, nullptr, 0, nullptr));
  };
  const auto time = [&](auto write, auto read, void* xs, void* gates) {
    return median_microseconds([&] {
      write();
      read<<<kBlocks, kThreads>>>(xs, gates, out);
    });
  };
  return {
      time([&] { fill<T><<<kBlocks, kThreads>>>(stored); }, consume<T, 128, Bf16>, stored, other),
      time(project, consume<Bf16, 128, T>, other, stored),
      time(project, consume<T, 256, void>, stored, nullptr),
      time(project, consume<Bf16, 0, T>, other, stored)};
}

}  // namespace

int main() {
  const std::array narrow = times_as<Bf16>();
  const std::array wide = times_as<float>();
  std::printf("| Value | bf16, µs | f32, µs | Added, µs |\n|---|---|---|---|\n");
  for (int i = 0; const char* name : {"gdn.core", "gdn.z", "attn.q", "attn.gate"}) {
    std::printf("| `%s` | %.0f | %.0f | %.0f |\n", name, narrow[i], wide[i], wide[i] - narrow[i]);
    ++i;
  }
}
