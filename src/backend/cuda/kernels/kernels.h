#pragma once

#include "backend/cuda/call.h"

// The host side of each kernel that plan/cuda_kernels.cc can choose.
namespace strait::cuda {

void embed(const Call& call);
void embed_ngrams(const Call& call);
void residual_norm(const Call& call);
void swiglu(const Call& call);
void quantise(const Call& call);
void scaled_silu(const Call& call);
void gather(const Call& call);

void read_streams(const Call& call);
void mix_streams(const Call& call);
void gate_streams(const Call& call);
void convolve_add(const Call& call);

void matvec(const Call& call);
void experts_up_matvec(const Call& call);
void experts_down_matvec(const Call& call);

void matmul(const Call& call);
void route(const Call& call);

void index_store(const Call& call);
void select_blocks(const Call& call);
void rotate_store(const Call& call);
void attend(const Call& call);

void gdn_step(const Call& call);
void gdn_convolve(const Call& call);
void gdn_chunks(const Call& call);
void gated_norm(const Call& call);

void sample(const Call& call);

void pair_rows(const Call& call);
void concatenate(const Call& call);
void select_drafting(const Call& call);
void propose(const Call& call);

// out[m, n] = x[m, k] weight[n, k]' + bias[n], in bf16 but for `out`.
struct Gemm {
  const void* x;
  int64_t x_stride;
  const void* weight;
  const void* bias;
  void* out;
  int64_t out_stride;
  DType out_dtype;
  int m;
  int n;
  int k;
  void* workspace;
  size_t workspace_bytes;
};
void run_gemm(Gpu& gpu, const Gemm& gemm);

// Brings a step from the host's tables to the device's, and resolves its stand-ins.
struct StepUpload {
  StepTables host;
  StepTables device;
  StepTables::Header header;
  int chunks;
  int pages;
  int saves;
  int biases;
  int padded_rows;
  int padded_outputs;
  const SlotProgress* progress;
  SlotProgress* host_progress;  // gets that of the step's slots, unless it is null
};
void upload_step(Gpu& gpu, StepUpload upload);

// Copies pages or slots. Both lists are in pinned memory.
void copy_cache(Gpu& gpu, std::span<const CacheRegion> regions, std::span<const CacheCopy> copies);

// For loading and measuring.
void fill_dummy(Gpu& gpu, std::byte* target, DType dtype, int64_t count, DummyGenerator generator);
void make_dummy_rows(cudaStream_t stream, const DummyCodes& codes, int64_t first_row, int rows,
                     std::byte* coded);
void pack_rows(cudaStream_t stream, const Weight& weight, std::byte* coded, int first_row, int rows,
               std::byte* matrix);
// Clears `same` unless each 128 rows of an FP8 matrix have the same scales.
void compare_scales(Gpu& gpu, const Weight& weight, const std::byte* matrix, uint8_t* same);
void read_through(Gpu& gpu, const std::byte* memory, int64_t bytes);
void stamp_time(Gpu& gpu, uint64_t* nanoseconds);

// What the code that this device runs was compiled with.
bool has_dependent_launch();
bool runs_hopper_code();

}  // namespace strait::cuda
