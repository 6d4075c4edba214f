// The CUDA module: it launches what the schedule lists, from graphs where a step only decodes.
#include <algorithm>
#include <array>
#include <map>
#include <tuple>

#include "backend/cuda/ceilings.h"
#include "backend/cuda/load_weights.h"
#include "backend/cuda/mailbox.h"
#include "backend/cuda/ngram_fetcher.h"
#include "backend/module.h"
#include "base/error.h"

namespace strait::cuda {
namespace {

using Kernel = void (*)(const Call&);

Kernel find_kernel(std::string_view name) {
  static constexpr auto kKernels = std::to_array<std::pair<std::string_view, Kernel>>({
      {"embed", embed},
      {"embed_ngrams", embed_ngrams},
      {"residual_norm", residual_norm},
      {"swiglu", swiglu},
      {"silu", scaled_silu},
      {"read_streams", read_streams},
      {"mix_streams", mix_streams},
      {"gate_streams", gate_streams},
      {"convolve_add", convolve_add},
      {"index_store", index_store},
      {"select_blocks", select_blocks},
      {"matvec", matvec},
      {"experts_up_matvec", experts_up_matvec},
      {"experts_down_matvec", experts_down_matvec},
      {"matmul", matmul},
      {"matmul_fp8", matmul},
      {"quantise", quantise},
      {"gather", gather},
      {"route", route},
      {"experts_matmul", matmul},
      {"rotate_store", rotate_store},
      {"attend_splits", attend},
      {"attend_tiles", attend},
      {"gdn_step", gdn_step},
      {"gdn_convolve", gdn_convolve},
      {"gdn_chunks", gdn_chunks},
      {"gated_norm", gated_norm},
      {"sample", sample},
      {"pair_rows", pair_rows},
      {"concatenate", concatenate},
      {"select_drafting", select_drafting},
      {"propose", propose},
  });
  for (const auto& [known, kernel] : kKernels) {
    if (known == name) return kernel;
  }
  fail("the CUDA module lacks the kernel {}; rebuild it", name);
}

// Above this many rows a launch costs little beside its kernel.
constexpr int kMostGraphRows = 512;

// A program's launches before the first that needs n-grams, and the rest. The host looks the
// n-grams up while the first part runs.
std::array<std::span<const Launch>, 2> parts_of(const Program& program) {
  const auto cut = std::ranges::find_if(program.launches, [](const Launch& launch) {
    return launch.find<op::EmbedNgrams>() != nullptr;
  });
  return {{{program.launches.begin(), cut}, {cut, program.launches.end()}}};
}

class CudaBackend final : public Backend {
 public:
  CudaBackend(const Schedule& schedule, const TensorSource* source)
      : schedule_(schedule),
        limits_(schedule.options.limits),
        weights_(allocate_device(schedule.memory.weights)),
        cache_(allocate_device(schedule.memory.cache)),
        arena_(allocate_device(schedule.memory.arena)),
        mailboxes_{Mailbox(schedule), Mailbox(schedule)},
        ngrams_(schedule, source) {
    gpu_ = {.stream = stream_.get(),
            .cublas = cublas_.get(),
            .dependent_launch = has_dependent_launch(),
            .blocks_may_wait = waiting_ != nullptr,
            .weights = weights_.get(),
            .cache = cache_.get(),
            .arena = arena_.get(),
            .exchange = reinterpret_cast<Exchange*>(exchange_.get())};
    check(cudaMemsetAsync(gpu_.exchange, 0xFF, sizeof(Exchange), gpu_.stream));
    check(cudaDeviceGetAttribute(&gpu_.multiprocessors, cudaDevAttrMultiProcessorCount, 0));
    check(cudaDeviceGetAttribute(&gpu_.shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, 0));
    result_.resize(limits_.outputs, limits_.sequences);
    load_weights(gpu_, schedule, source);
    capture_graphs();
  }

  ~CudaBackend() override { cudaStreamSynchronize(gpu_.stream); }

  void submit(const Step& step) override {
    const StepShape shape = shape_of(step);
    const auto graph = shape.long_rows == 0 ? graphs_.lower_bound(shape.rows()) : graphs_.end();
    if (graph == graphs_.end()) {
      const Program& program = schedule_.program_for(shape.rows());
      const int chunks = upload(step, shape);
      const auto [first, rest] = parts_of(program);
      enqueue_launches(program, first, shape, chunks);
      fetch_ngrams(step);
      enqueue_launches(program, rest, shape, chunks);
    } else {
      const StepShape padded = bucket_shape(graph->first);
      upload(step, padded);
      const auto& [first, rest] = graph->second;
      check(cudaGraphLaunch(first.get(), gpu_.stream));
      fetch_ngrams(step);
      if (rest) check(cudaGraphLaunch(rest.get(), gpu_.stream));
      if (shape.draft_passes > 0) {
        const Program* program = &schedule_.program_for(padded.rows());
        const auto passes = draft_graphs_.lower_bound(
            {program, shape.draft_passes, shape.drafts_rare_tokens, shape.drafting});
        check(cudaGraphLaunch(passes->second.get(), gpu_.stream));
      }
    }
    seal();
  }

  const StepResult& collect() override {
    if (collected_ == submitted_) fail("no step is in flight");
    mailboxes_[collected_++ % kMaxStepsInFlight].await(result_);
    return result_;
  }

  // A tiny kernel between launches reads the device's clock, which adds about 1 µs to each.
  std::vector<double> profile(const Step& step) override {
    const StepShape shape = shape_of(step);
    const Program& program = schedule_.program_for(shape.rows());
    const size_t launches = program.launches.size();
    std::vector<uint64_t> stamps(launches + 1);
    const auto bytes = static_cast<int64_t>(stamps.size() * sizeof(uint64_t));
    const DeviceMemory clock = allocate_device(bytes);
    const int chunks = upload(step, shape);
    fetch_ngrams(step);
    const Graph graph = capture(gpu_.stream, [&] {
      enqueue_launches(program, program.launches, shape, chunks,
                       reinterpret_cast<uint64_t*>(clock.get()));
    });
    check(cudaGraphLaunch(graph.get(), gpu_.stream));
    seal();
    collect();
    check(cudaMemcpy(stamps.data(), clock.get(), bytes, cudaMemcpyDeviceToHost));
    std::vector<double> seconds(launches);
    for (size_t i = 0; i < launches; ++i) {
      if (runs_in(program.launches[i], schedule_.plan, shape)) {
        seconds[i] = static_cast<double>(stamps[i + 1] - stamps[i]) / 1e9;
      }
    }
    return seconds;
  }

  Ceilings measure_ceilings() override { return cuda::measure_ceilings(gpu_); }

  void read_arena(int64_t offset, std::span<std::byte> target) override {
    check(cudaMemcpy(target.data(), gpu_.arena + offset, target.size(), cudaMemcpyDeviceToHost));
  }

  void poison(bool cache_too) override {
    check(cudaMemsetAsync(gpu_.arena, 0xFF, schedule_.memory.arena, gpu_.stream));
    if (cache_too) check(cudaMemsetAsync(gpu_.cache, 0xFF, schedule_.memory.cache, gpu_.stream));
  }

 private:
  // The largest step of short sequences with so many rows.
  StepShape bucket_shape(int rows) const {
    return {.short_sequences = std::min(rows, limits_.sequences),
            .short_rows = rows,
            .outputs = std::min(rows, limits_.outputs)};
  }

  void capture_graphs() {
    const int decoding = std::max(limits_.sequences * (1 + limits_.drafts), kCudaFewRows);
    const int most = std::min({decoding, limits_.rows, kMostGraphRows});
    for (int rows = 0; rows < most;) {
      rows = std::min(next_cuda_bucket(rows), most);
      const Program& program = schedule_.program_for(rows);
      for (Graph* graph = graphs_[rows].data(); const auto part : parts_of(program)) {
        if (part.empty()) continue;
        *graph++ =
            capture(gpu_.stream, [&] { enqueue_launches(program, part, bucket_shape(rows), 0); });
      }
    }
    for (const Program& program : schedule_.programs) {
      const int most_drafting =
          std::min({most, program.max_rows, limits_.sequences, limits_.outputs});
      for (int drafting = 0; drafting < most_drafting;) {
        drafting = std::min(next_cuda_bucket(drafting), most_drafting);
        for (int passes = 1; passes <= schedule_.plan.draft_passes; ++passes) {
          for (const bool rare : {false, true}) {
            // With no rows of its own, a step has only its passes to launch.
            const StepShape shape{
                .drafting = drafting, .draft_passes = passes, .drafts_rare_tokens = rare};
            draft_graphs_[{&program, passes, rare, drafting}] = capture(
                gpu_.stream, [&] { enqueue_launches(program, program.launches, shape, 0); });
          }
        }
      }
    }
  }

  StepTables tables_of(const Program& program, bool of_draft_pass = false) const {
    const ValueId tables = program.launches.front().scratch.front();
    return StepTables::at(gpu_.arena + program.offsets[tables], limits_, of_draft_pass);
  }

  // Returns the number of chunks.
  int upload(const Step& step, const StepShape& padded) {
    if (submitted_ - collected_ == kMaxStepsInFlight) fail("too many steps are in flight");
    check_step(step, limits_, schedule_.plan.vocabulary, schedule_.plan.draft_passes);
    const Program& program = schedule_.program_for(padded.rows());
    const ValueId progress = program.launches.front().find<op::Embed>()->progress;
    Mailbox& mailbox = mailboxes_[submitted_ % kMaxStepsInFlight];
    mailbox.post_copies(gpu_, step);
    StepUpload upload = mailbox.post(step);
    upload.device = tables_of(program);
    upload.padded_rows = padded.rows();
    upload.padded_outputs = padded.outputs;
    upload.progress = reinterpret_cast<SlotProgress*>(gpu_.cache + program.offsets[progress]);
    if (ngrams_.needs_progress(step)) upload.host_progress = host_progress();
    upload_step(gpu_, upload);
    if (upload.host_progress != nullptr) check(cudaEventRecord(uploaded_.get(), gpu_.stream));
    return upload.chunks;
  }

  // A token's n-grams cannot be looked up before it is drawn, so that waits for the step before.
  void fetch_ngrams(const Step& step) {
    if (ngrams_.needs_progress(step)) check(cudaEventSynchronize(uploaded_.get()));
    ngrams_.fetch(step, host_progress(), mailboxes_[submitted_ % kMaxStepsInFlight].ngram_rows());
  }

  SlotProgress* host_progress() const { return reinterpret_cast<SlotProgress*>(progress_.get()); }

  void seal() { mailboxes_[submitted_++ % kMaxStepsInFlight].seal(gpu_.stream); }

  void enqueue_launches(const Program& program, std::span<const Launch> launches,
                        const StepShape& shape, int chunks, uint64_t* stamps = nullptr) {
    const StepTables of_step = tables_of(program);
    const StepTables of_pass = tables_of(program, /*of_draft_pass=*/true);
    if (stamps != nullptr) stamp_time(gpu_, stamps++);
    for (const Launch& launch : launches) {
      if (runs_in(launch, schedule_.plan, shape)) {
        const bool drafts = launch.pass != kNoPass;
        find_kernel(launch.kernel)({gpu_, schedule_, program, launch, drafts ? of_pass : of_step,
                                    shape_for(launch, shape), drafts ? 0 : chunks});
      }
      if (stamps != nullptr) stamp_time(gpu_, stamps++);
    }
  }

  const Schedule& schedule_;
  const Limits& limits_;
  Claim waiting_ = claim_waiting();
  Stream stream_ = make_stream();
  Cublas cublas_ = make_cublas();
  DeviceMemory weights_;
  DeviceMemory cache_;
  DeviceMemory arena_;
  DeviceMemory exchange_ = allocate_device(sizeof(Exchange));
  Gpu gpu_;
  std::array<Mailbox, kMaxStepsInFlight> mailboxes_;
  NgramFetcher ngrams_;
  PinnedMemory progress_ = allocate_pinned(limits_.slots * int64_t{sizeof(SlotProgress)});
  Event uploaded_ = make_event(cudaEventDisableTiming);
  std::map<int, std::array<Graph, 2>> graphs_;  // by rows; see parts_of()
  // What follows one of those, by its program, the passes, their tokens and the sequences that
  // draft.
  std::map<std::tuple<const Program*, int, bool, int>, Graph> draft_graphs_;
  uint64_t submitted_ = 0;
  uint64_t collected_ = 0;
  StepResult result_;
};

std::optional<DeviceInfo> probe() {
  int devices = 0;
  cudaDeviceProp properties{};
  if (cudaGetDeviceCount(&devices) != cudaSuccess || devices == 0) return std::nullopt;
  check(cudaGetDeviceProperties(&properties, 0));
  if (properties.major < 8) return std::nullopt;  // no bf16 tensor cores
  size_t free = 0;
  size_t total = 0;
  check(cudaMemGetInfo(&free, &total));
  return DeviceInfo{properties.name, static_cast<int64_t>(free), runs_hopper_code()};
}

std::unique_ptr<Backend> make(const Schedule& schedule, const TensorSource* source) {
  return std::make_unique<CudaBackend>(schedule, source);
}

}  // namespace
}  // namespace strait::cuda

extern "C" __attribute__((visibility("default")))
const strait::BackendModule strait_backend_module{strait::cuda::probe, strait::cuda::make};
