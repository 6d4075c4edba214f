#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/tensor_source.h"
#include "checkpoint/config.h"
#include "engine/policy.h"
#include "plan/schedule.h"

namespace strait {

// How replies guess ahead. As it stands, they do not.
struct Speculation {
  int drafts = 0;             // the most that a step checks for a reply
  int head_drafts = 0;        // the most of those from the MTP head, if the model has one
  bool expects_head = false;  // the user has named it
  bool looks_up = false;
  int lookup_match = 0;  // see Policy; 0 leaves the choice to the engine
};

inline constexpr Speculation kDefaultSpeculation{
    .drafts = kMaxDrafts, .head_drafts = 5, .looks_up = true};

// What a user asks of the engine. A size of 0 leaves the choice to it.
struct EngineOptions {
  std::optional<Device> device;
  DType dtype = DType::kBF16;
  std::optional<DType> kv_dtype;  // the model's if empty
  int threads = 0;
  int max_model_len = 0;
  int max_num_batched_tokens = 0;
  int max_num_seqs = 1;
  double gpu_memory_utilization = 0.9;  // of what is free

  bool prefix_caching = false;
  int max_saved_states = 0;     // recurrent states that the prefix cache keeps
  double prefix_cache_gib = 0;  // of pages, beyond the most that running requests have held

  Speculation speculation;
  bool scores = false;  // requests may score their prompts, so many rows have logits
  Keep keep = Keep::kNothing;
};

inline constexpr EngineOptions kServerOptions{
    .max_num_seqs = 0, .prefix_caching = true, .scores = true};

// The one asked for, else the GPU if there is one and it runs the dtype.
Device choose_device(const EngineOptions& options);

// How much of a device's free memory a schedule may take.
int64_t usable_bytes(Device device, int64_t free_bytes, const EngineOptions& options);

// The largest schedule within `budget` bytes. What the options leave open shrinks to fit: the
// rows of a step, sequences, saved states and the context. Fails, with the numbers and the values
// that would fit, if that is not enough.
Schedule fit_schedule(const Plan& plan, int model_context, Device device,
                      const EngineOptions& options, int64_t budget = INT64_MAX, bool hopper = true);

// With the draft head, if the options want it and the model has one.
Plan record_plan(const ModelConfig& config, const TensorSource* tensors,
                 const EngineOptions& options);

// Chooses the device and fits the model into its free memory, loading nothing. A draft head that is
// broken or does not fit is left out, with a notice on standard error.
Schedule prepare_schedule(const ModelConfig& config, const TensorSource* tensors,
                          const EngineOptions& options);

// For a schedule that was fitted with these options.
Policy choose_policy(const Schedule& schedule, const EngineOptions& options);

// A plain sentence for each default that had to shrink for this schedule to fit, and for a draft
// head that was asked for in vain.
std::vector<std::string> describe_cuts(const Schedule& schedule, int model_context,
                                       const EngineOptions& options);

// Whether the model has a state that cannot be wound back.
bool is_recurrent(const Plan& plan);

}  // namespace strait
