#include "cli/vllm_flags.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <ranges>
#include <utility>

#include "base/error.h"
#include "engine/text_model.h"
#include "text/tools.h"

namespace strait {
namespace {

enum class Fate : uint8_t { kNotice, kRefusal, kRefusalUnlessOne, kTranslation };

// Flags that fare alike. A name ends in = if it takes a value, and in * if it takes several.
struct Group {
  Fate fate;
  std::string_view reason;
  std::string_view names;
};

constexpr std::string_view kOneGpu = "Strait runs on one GPU";
constexpr std::string_view kTextOnly = "Strait does not serve images, video or audio yet";

constexpr auto kGroups = std::to_array<Group>({
    {Fate::kNotice, "they tune vLLM's own machinery",
     "trust-remote-code enforce-eager async-scheduling enable-chunked-prefill mamba-cache-mode= "
     "mamba-cache-dtype= mamba-ssm-cache-dtype= mamba-block-size= mamba-backend= block-size= "
     "prefix-match-unit= prefix-caching-hash-algo= compilation-config= optimization-level= "
     "max-cudagraph-capture-size= cudagraph-capture-sizes* cuda-graph-sizes* "
     "max-seq-len-to-capture= attention-backend= attention-config= moe-backend= linear-backend= "
     "gdn-prefill-backend= kernel-config= enable-flashinfer-autotune performance-mode= "
     "all2all-backend= enable-expert-parallel enable-eplb eplb-config= disable-custom-all-reduce "
     "distributed-executor-backend= disable-cascade-attn disable-hybrid-kv-cache-manager "
     "calculate-kv-scales swap-space= kv-cache-memory-bytes= num-gpu-blocks-override= "
     "num-scheduler-steps= max-num-partial-prefills= max-long-partial-prefills= "
     "long-prefill-token-threshold= stream-interval= api-server-count= "
     "disable-frontend-multiprocessing tokenizer-mode= tokenizer-revision= code-revision= "
     "config-format= model-impl= model-loader-extra-config= safetensors-load-strategy= "
     "use-tqdm-on-load guided-decoding-backend= structured-outputs-config= "
     "chat-template-content-format= enable-sleep-mode disable-log-stats uvicorn-log-level= "
     "max-log-len= disable-fastapi-docs"},
    {Fate::kNotice,
     "Strait always calls tools, parses reasoning, counts cached tokens and heeds priorities",
     "enable-auto-tool-choice enable-reasoning reasoning-config= enable-prompt-tokens-details "
     "scheduling-policy="},
    {Fate::kNotice, "--speculative-config has taken their place, and drafting is on by default",
     "speculative-model= num-speculative-tokens="},
    {Fate::kNotice, kTextOnly,
     "mm-encoder-tp-mode= mm-encoder-attn-backend= mm-processor-cache-type= mm-processor-cache-gb= "
     "mm-processor-kwargs= media-io-kwargs= skip-mm-profiling disable-mm-preprocessor-cache"},
    {Fate::kNotice, "Strait has one log and one set of metrics",
     "enable-log-outputs enable-log-deltas log-config-file= log-error-stack "
     "disable-access-log-for-endpoints= enable-server-load-tracking enable-mfu-metrics "
     "kv-cache-metrics cudagraph-metrics otlp-traces-endpoint= collect-detailed-traces*"},
    {Fate::kNotice, "an allowed origin may use every method and header",
     "allowed-methods= allowed-headers="},
    {Fate::kNotice, "a token comes with up to 20 others", "max-logprobs="},

    {Fate::kRefusalUnlessOne, kOneGpu,
     "tensor-parallel-size= pipeline-parallel-size= data-parallel-size= data-parallel-size-local= "
     "decode-context-parallel-size= prefill-context-parallel-size= nnodes="},
    {Fate::kRefusal, kOneGpu,
     "node-rank= master-addr= master-port= headless data-parallel-address= data-parallel-rank= "
     "data-parallel-rpc-port= kv-transfer-config="},
    {Fate::kRefusal, kTextOnly,
     "allowed-media-domains* allowed-local-media-path= enable-mm-embeds"},
    {Fate::kRefusal, "Strait takes LoRA adapters only when they are merged into the weights",
     "enable-lora lora-modules* max-loras= max-lora-rank= max-cpu-loras= lora-dtype="},
    {Fate::kRefusal, "Strait speaks plain HTTP on TCP, and leaves TLS and the like to a proxy",
     "ssl-keyfile= ssl-certfile= ssl-ca-certs= ssl-cert-reqs= enable-ssl-refresh uds= root-path="},
    {Fate::kRefusal, "Strait runs no Python",
     "middleware= logits-processors* tool-parser-plugin= reasoning-parser-plugin= tool-server="},
    {Fate::kRefusal, "a request may not bring its own template", "trust-request-chat-template"},

    {Fate::kTranslation, "",
     "language-model-only limit-mm-per-prompt= rope-scaling= rope-theta= tokenizer= "
     "reasoning-parser= tool-call-parser= cpu-offload-gb= runner= task= enable-log-requests "
     "disable-uvicorn-access-log"},
});

struct Entry {
  const Group* group;
  Arity arity;
};

std::map<std::string, Entry> list_entries() {
  std::map<std::string, Entry> entries;
  for (const Group& group : kGroups) {
    for (const auto word : std::views::split(group.names, ' ')) {
      std::string name(word.begin(), word.end());
      if (name.ends_with('=') || name.ends_with('*')) {
        entries["--" + name.substr(0, name.size() - 1)] = {
            &group, name.ends_with('=') ? Arity::kOne : Arity::kMany};
      } else {
        entries["--" + name] = entries["--no-" + name] = {&group, Arity::kNone};
      }
    }
  }
  return entries;
}

bool is_one_of(std::string_view value, std::initializer_list<std::string_view> choices) {
  return std::ranges::count(choices, value) > 0;
}

[[noreturn]] void refuse(const std::string& what, std::string_view reason) {
  fail("{} is refused, since {}; leave it out", what, reason);
}

Json json_object(const Flag& flag) {
  Json json = Json::parse(flag.values.front(), nullptr, /*allow_exceptions=*/false);
  if (!json.is_object()) fail(R"({} takes a JSON object, quoted as in '{{"a": 1}}')", flag.name);
  return json;
}

// As {"image": 0}, {"image": {"count": 0}} or the older image=0,video=0.
bool allows_media(const Flag& limits) {
  const std::string& text = limits.values.front();
  if (text.find('=') != std::string::npos) {
    return std::ranges::any_of(std::views::split(text, ','), [](const auto& limit) {
      return !std::string_view(limit.begin(), limit.end()).ends_with("=0");
    });
  }
  return std::ranges::any_of(json_object(limits), [](const Json& limit) {
    return (limit.is_object() ? limit.value("count", Json()) : limit) != 0;
  });
}

class Translator {
 public:
  void add(Flag flag) {
    const auto entry = entries_.find(flag.name);
    if (entry == entries_.end()) return add_own(std::move(flag));
    const Group& group = *entry->second.group;
    if (group.fate == Fate::kNotice) {
      ignored_[group.reason].push_back(flag.name);
    } else if (group.fate == Fate::kTranslation) {
      add_translated(flag);
    } else if (group.fate == Fate::kRefusal) {
      if (!flag.name.starts_with("--no-")) refuse(flag.name, group.reason);
    } else if (flag.values.front() != "1") {
      refuse(flag.name + ' ' + flag.values.front(), group.reason);
    }
  }

  Translation finish() {
    if (!overrides_.empty()) result_.flags.push_back({"--hf-overrides", {overrides_.dump()}});
    for (const auto& [reason, names] : ignored_) {
      result_.notices.push_back(
          fmt::format("no effect, since {}: {}", reason, fmt::join(names, " ")));
    }
    return std::move(result_);
  }

 private:
  void add_translated(const Flag& flag) {
    const std::string& name = flag.name;
    const std::string value = flag.values.empty() ? "" : flag.values.front();
    if (name == "--no-language-model-only" ||
        (name == "--limit-mm-per-prompt" && allows_media(flag))) {
      refuse(name, kTextOnly);
    } else if (name == "--cpu-offload-gb" && !is_one_of(value, {"0", "0.0"})) {
      refuse(name, "Strait keeps all weights on one device");
    } else if (is_one_of(name, {"--runner", "--task"}) && !is_one_of(value, {"auto", "generate"})) {
      refuse(name + ' ' + value, "Strait only generates text");
    } else if (is_one_of(name, {"--no-enable-log-requests", "--disable-uvicorn-access-log"})) {
      result_.flags.push_back({"--disable-log-requests"});
    } else if (name == "--rope-scaling") {
      overrides_["rope_scaling"] = json_object(flag);
    } else if (name == "--rope-theta") {
      overrides_["rope_theta"] = Json::accept(value) ? Json::parse(value) : Json(value);
    } else if (name == "--tokenizer") {
      result_.claims.tokenizer = value;
    } else if (name == "--reasoning-parser") {
      if (!is_one_of(value, {"", "qwen3", "deepseek_r1"})) {
        refuse(name + ' ' + value, "Strait reads reasoning between think tags, as qwen3 does");
      }
      result_.claims.reasoning_parser = value;
    } else if (name == "--tool-call-parser") {
      if (!is_one_of(value, {"qwen3_coder", "qwen3_xml", "hermes"})) {
        refuse(name + ' ' + value, "Strait reads the calls of qwen3_coder, qwen3_xml and hermes");
      }
      result_.claims.tool_call_parser = value;
    }
  }

  // A flag that both have, with a value that perhaps only vLLM has.
  void add_own(Flag flag) {
    if (flag.name == "--hf-overrides") return overrides_.update(json_object(flag));
    if (is_one_of(flag.name, {"--default-chat-template-kwargs", "--override-generation-config"})) {
      json_object(flag);  // now, and not after a download
    } else if (flag.name == "--allowed-origins" && flag.values.front().starts_with('[')) {
      const Json list = Json::parse(flag.values.front(), nullptr, /*allow_exceptions=*/false);
      if (!list.is_array() || !std::ranges::all_of(list, &Json::is_string)) {
        fail(R"(--allowed-origins takes origins, or a JSON list quoted as in '["*"]')");
      }
      if (list.empty()) return;
      flag.values = list.get<std::vector<std::string>>();
    } else if (flag.name == "--dtype") {
      map_dtype(flag.values.front());
    } else if (flag.name == "--kv-cache-dtype") {
      map_kv_dtype(flag.values.front());
    } else if (flag.name == "--quantization") {
      map_quantisation(flag.values.front());
    } else if (flag.name == "--load-format" &&
               !is_one_of(flag.values.front(), {"auto", "safetensors", "dummy"})) {
      ignored_[kGroups.front().reason].push_back(flag.name);
      return;
    }
    result_.flags.push_back(std::move(flag));
  }

  void map_dtype(std::string& value) {
    if (is_one_of(value, {"half", "float16", "fp16"})) {
      result_.notices.push_back("--dtype " + value + " runs as bfloat16, which is as narrow");
      value = "bfloat16";
    }
    if (value == "bf16") value = "bfloat16";
    if (is_one_of(value, {"float", "fp32"})) value = "float32";
  }

  void map_kv_dtype(std::string& value) {
    if (value == "fp8_e5m2") {
      result_.notices.emplace_back("--kv-cache-dtype fp8_e5m2 runs as E4M3, which is as narrow");
    }
    if (is_one_of(value, {"fp8_e4m3", "fp8_e5m2"})) value = "fp8";
    if (is_one_of(value, {"bfloat16", "bf16", "float16"})) value = "auto";
  }

  void map_quantisation(std::string& value) {
    if (is_one_of(value, {"awq", "awq_marlin", "gptq", "gptq_marlin", "marlin", "moe_wna16",
                          "auto-round", "compressed-tensors", "compressed_tensors", "modelopt",
                          "modelopt_fp4", "modelopt_mixed", "gguf"})) {
      result_.claims.stored_format = std::exchange(value, "");
    }
    if (is_one_of(value, {"None", "none"})) value.clear();
    if (is_one_of(value, {"bitsandbytes", "torchao", "experts_int8", "quark"})) {
      fail("--quantization {} is refused, since Strait has no such format; use fp8 or q8_0", value);
    }
  }

  const std::map<std::string, Entry> entries_ = list_entries();
  std::map<std::string_view, std::vector<std::string>> ignored_;  // by reason
  Json overrides_ = Json::object();
  Translation result_;
};

}  // namespace

KnownFlags vllm_flags() {
  KnownFlags flags;
  for (const auto& [name, entry] : list_entries()) flags[name] = entry.arity;
  return flags;
}

Translation translate(std::vector<Flag> flags) {
  Translator translator;
  for (Flag& flag : flags) translator.add(std::move(flag));
  return translator.finish();
}

std::vector<std::string> check_claims(const Claims& claims, const ModelFiles& files,
                                      const TextModel& model) {
  if (!claims.stored_format.empty() && !files.gguf && !files.config.recipe) {
    fail(
        "--quantization {} names a checkpoint's format, and this one is not quantised; leave it "
        "out, or use fp8 or q8_0",
        claims.stored_format);
  }
  std::vector<std::string> notices;
  if (!claims.tokenizer.empty()) {
    if (!files.gguf) refuse("--tokenizer", "Strait uses the tokenizer in the model's folder");
    notices.emplace_back("--tokenizer has no effect, since a GGUF file holds its own");
  }
  if (!claims.reasoning_parser.empty() && !model.reasons()) {
    notices.emplace_back("--reasoning-parser has no effect, since the template shows no reasoning");
  }
  const ToolFormat format = model.tool_format();
  const std::string& parser = claims.tool_call_parser;
  if (!parser.empty() && format != (parser == "hermes" ? ToolFormat::kJson : ToolFormat::kXml)) {
    notices.push_back(
        fmt::format("--tool-call-parser {} has no effect, since the template {}", parser,
                    format == ToolFormat::kNone ? "offers no tools"
                                                : "shows another form of call, which is read"));
  }
  return notices;
}

}  // namespace strait
