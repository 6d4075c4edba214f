#include "cli/bench_report.h"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/format_bytes.h"
#include "cli/console.h"
#include "cli/report.h"
#include "engine/sizing.h"

namespace strait {
namespace {

struct Speed {
  double gb_per_second = 0;
  double bandwidth_share = 0;
  double tflop_per_second = 0;
  double compute_share = 0;
};

Speed speed_of(const Work& work, const Ceilings& ceilings) {
  if (work.seconds <= 0) return {};
  const double bytes = work.bytes / work.seconds;
  const double flops = work.flops / work.seconds;
  return {bytes * 1e-9, bytes / ceilings.bytes_per_second, flops * 1e-12,
          flops / ceilings.flops_per_second};
}

double seconds_of(const StepProbe& probe) {
  double seconds = 0;
  for (const KernelTime& kernel : probe.kernels) seconds += kernel.work.seconds;
  return seconds;
}

double milliseconds_a_step(const Phase& phase) { return 1e3 * phase.work.seconds / phase.steps; }

double experts_if_even(const ModelConfig& config, const StepProbe& probe) {
  return evenly_routed_experts(config.moe.experts, config.moe.chosen, probe.shape.rows());
}

void add_speed(Json& json, const std::string& prefix, const Speed& speed) {
  json[prefix + "gb_per_s"] = speed.gb_per_second;
  json[prefix + "bandwidth_share"] = speed.bandwidth_share;
  json[prefix + "tflop_per_s"] = speed.tflop_per_second;
  json[prefix + "compute_share"] = speed.compute_share;
}

void add_probe(Json& json, const std::string& phase, const StepProbe& probe,
               const ModelConfig& config, const Ceilings& ceilings) {
  if (probe.experts_touched > 0) {
    json[phase + "_experts"] = {{"rows", probe.shape.rows()},
                                {"touched", probe.experts_touched},
                                {"evenly_routed", experts_if_even(config, probe)}};
  }
  for (const KernelTime& kernel : probe.kernels) {
    Json entry = {{"kernel", kernel.kernel},
                  {"makes", kernel.makes},
                  {"calls", kernel.calls},
                  {"seconds", kernel.work.seconds},
                  {"time_share", kernel.work.seconds / seconds_of(probe)}};
    add_speed(entry, "", speed_of(kernel.work, ceilings));
    json[phase + "_profile"].push_back(std::move(entry));
  }
}

Json to_json(const Case& one, const ModelConfig& config, const Ceilings& ceilings) {
  const Rates& rates = one.rates;
  Json json = {{"input_len", one.workload.input_length},
               {"output_len", one.workload.output_length},
               {"concurrency", one.workload.concurrency},
               {"prefill_tokens_per_s", rates.prefill.tokens_per_second()},
               {"decode_tokens_per_s", rates.decode.tokens_per_second()},
               {"total_tokens_per_s", rates.total_tokens_per_second},
               {"decode_batch", rates.decode.tokens / std::max(rates.decode.steps, 1)},
               {"preemptions", rates.preemptions}};
  add_speed(json, "prefill_", speed_of(rates.prefill.work, ceilings));
  add_speed(json, "decode_", speed_of(rates.decode.work, ceilings));
  if (one.probes.prefill) add_probe(json, "prefill", *one.probes.prefill, config, ceilings);
  if (one.probes.decode) add_probe(json, "decode", *one.probes.decode, config, ceilings);
  if (one.rounds) {
    const auto& [drafts, with_drafts, probe] = *one.rounds;
    json["round_drafts"] = drafts;
    json["round_rows"] = with_drafts.decode.tokens / with_drafts.decode.steps;
    json["round_ms"] = milliseconds_a_step(with_drafts.decode);
    json["round_accepted_drafts"] = with_drafts.accepted_drafts;
    add_speed(json, "round_", speed_of(with_drafts.decode.work, ceilings));
    if (probe) add_probe(json, "round", *probe, config, ceilings);
  }
  return json;
}

Json to_json(const Findings& findings, const ModelConfig& config, const Schedule& schedule) {
  Json json = describe_schedule(config, schedule);
  json["device_name"] = findings.device_name;
  if (schedule.options.device == Device::kCpu) {
    json["threads"] = schedule.options.threads;
  } else {
    json["gpu_memory_bytes"] = findings.gpu_bytes;
  }
  json["peak_memory_bytes"] = findings.peak_host_bytes;
  json["load_peak_memory_bytes"] = findings.load_peak_host_bytes;
  json["load_seconds"] = findings.load_seconds;
  json["ceiling_gb_per_s"] = findings.ceilings.bytes_per_second * 1e-9;
  json["ceiling_tflop_per_s"] = findings.ceilings.flops_per_second * 1e-12;
  for (const Case& one : findings.cases) {
    if (findings.cases.size() == 1) {
      json.update(to_json(one, config, findings.ceilings));
    } else {
      json["cases"].push_back(to_json(one, config, findings.ceilings));
    }
  }
  return json;
}

std::string percent(double share) { return fmt::format("{:.1f}%", 100 * share); }

std::vector<std::string> with_speed(std::vector<std::string> row, const Speed& speed) {
  row.insert(row.end(),
             {fmt::format("{:.1f}", speed.gb_per_second), percent(speed.bandwidth_share),
              fmt::format("{:.3f}", speed.tflop_per_second), percent(speed.compute_share)});
  return row;
}

std::string describe(std::string_view phase, const StepProbe& probe, const ModelConfig& config,
                     const Ceilings& ceilings) {
  std::string text;
  if (probe.experts_touched > 0) {
    text += fmt::format(
        "A {} step (rows {}) touches {:.1f} experts a layer; evenly routed, {:.1f}\n", phase,
        probe.shape.rows(), probe.experts_touched, experts_if_even(config, probe));
  }
  if (probe.kernels.empty()) return text;
  std::vector<std::vector<std::string>> rows{
      {"kernel", "makes", "calls", "us", "of step", "GB/s", "of peak", "TFLOP/s", "of peak"}};
  for (const auto& [kernel, makes, calls, work] : probe.kernels) {
    rows.push_back(
        with_speed({kernel, makes, std::to_string(calls), fmt::format("{:.1f}", work.seconds * 1e6),
                    percent(work.seconds / seconds_of(probe))},
                   speed_of(work, ceilings)));
  }
  return fmt::format("\n{}Kernels of a {} step (rows {}), {:.3f} ms in all:\n{}", text, phase,
                     probe.shape.rows(), seconds_of(probe) * 1e3, format_table("<<>>>>>>>", rows));
}

std::string describe(const Case& one, const ModelConfig& config, const Ceilings& ceilings) {
  std::vector<std::vector<std::string>> rows{
      {"", "tok/s", "tok/step", "GB/s", "of peak", "TFLOP/s", "of peak"}};
  for (const auto& [name, phase] :
       {std::pair("prefill", one.rates.prefill), std::pair("decode", one.rates.decode)}) {
    if (phase.steps == 0) continue;
    rows.push_back(with_speed({name, fmt::format("{:.1f}", phase.tokens_per_second()),
                               std::to_string(phase.tokens / phase.steps)},
                              speed_of(phase.work, ceilings)));
  }
  rows.push_back({"both", fmt::format("{:.1f}", one.rates.total_tokens_per_second)});
  std::string text = fmt::format("\n{}\n{}", title_of(one.workload), format_table("<>>>>>>", rows));
  if (one.rates.preemptions > 0) {
    text += fmt::format("The cache ran out: {} preemptions\n", one.rates.preemptions);
  }
  if (one.rounds) {
    const Phase& phase = one.rounds->rates.decode;
    text += fmt::format(
        "A round of {} MTP drafts and their check (rows {}) takes {:.3f} ms, at {} of the peak "
        "bandwidth\n",
        one.rounds->drafts, phase.tokens / phase.steps, milliseconds_a_step(phase),
        percent(speed_of(phase.work, ceilings).bandwidth_share));
  }
  if (one.probes.prefill) text += describe("prefill", *one.probes.prefill, config, ceilings);
  if (one.probes.decode) text += describe("decode", *one.probes.decode, config, ceilings);
  if (one.rounds && one.rounds->probe)
    text += describe("round", *one.rounds->probe, config, ceilings);
  return text;
}

std::string describe(const Findings& findings, const ModelConfig& config,
                     const Schedule& schedule) {
  const bool on_cpu = schedule.options.device == Device::kCpu;
  std::string text = fmt::format(
      "{}, {} of weights, {} on {}{}\nLoaded in {:.2f} s and {}; peak memory {}{}\n"
      "Measured peaks: {:.1f} GB/s, {:.3f} TFLOP/s\n",
      config.architecture, format_bytes(schedule.memory.weights), name_of(schedule.plan.dtype),
      findings.device_name, on_cpu ? fmt::format(", {} threads", schedule.options.threads) : "",
      findings.load_seconds, format_bytes(findings.load_peak_host_bytes),
      format_bytes(findings.peak_host_bytes),
      on_cpu ? "" : fmt::format(", and {} on the GPU", format_bytes(findings.gpu_bytes)),
      findings.ceilings.bytes_per_second * 1e-9, findings.ceilings.flops_per_second * 1e-12);
  for (const Case& one : findings.cases) text += describe(one, config, findings.ceilings);
  return text;
}

}  // namespace

std::string title_of(const Workload& workload) {
  return fmt::format("input {}, output {}, concurrency {}", workload.input_length,
                     workload.output_length, workload.concurrency);
}

void print_findings(const Findings& findings, const ModelConfig& config, const Schedule& schedule,
                    bool as_json) {
  if (as_json) {
    print_json(to_json(findings, config, schedule));
  } else {
    print_out(describe(findings, config, schedule));
  }
}

}  // namespace strait
