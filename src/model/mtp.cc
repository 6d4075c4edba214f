// The MTP head is one attention layer with a cache of its own. Its row t joins the trunk's state at
// token t with token t + 1, and predicts token t + 2.

#include <fmt/format.h>

#include <algorithm>

#include "model/blocks.h"

namespace strait {
namespace {

// The layer's input, from a state and the token after it.
Act join(Recorder& ops, const Weights& head, const ModelConfig& config, const Weight& embedding,
         Act state) {
  const int hidden = config.hidden_size;
  const int streams = config.streams.count;
  Act token = ops.embed_next("next.embeddings", embedding);
  token = ops.norm("next.normed", token, head.norm("pre_fc_norm_embedding", hidden));
  state = ops.norm("state.normed", state, head.norm("pre_fc_norm_hidden", streams * hidden));
  if (streams == 1) {
    return ops.project(ops.concatenate("pair", {token, state}),
                       head.linear("joined", {"fc", hidden, 2 * hidden}));
  }

  std::vector<Act> parts = ops.split("state.stream", state, streams);
  token = ops.project(token, head.linear("next.projected", {"fc_embedding", hidden, hidden}));
  for (int stream = 0; stream < streams; ++stream) {
    const Act projected = ops.project(
        parts[stream],
        head.linear(fmt::format("state.projected{}", stream), {"fc_hidden", hidden, hidden}));
    parts[stream] = ops.add(fmt::format("joined.stream{}", stream), token, projected);
  }
  return ops.concatenate("joined", parts);
}

// Qwen's vocabularies start with the tokens of English and code, by falling frequency, and end with
// control tokens. Nothing breaks if one does not: steps draft the rest where the text has them.
op::RareTokens rare_tokens(int vocabulary) {
  constexpr int kCommon = 98304;
  constexpr int kControl = 512;
  if (vocabulary < 4 * kControl) return {};
  return {std::min(kCommon, vocabulary / 2), vocabulary - kControl};
}

// Weights may take a tenth more than their files, and 128 MB. Packing needs some of that.
bool has_room_for_copy(const Recorder& ops, const Weight& head) {
  return narrowed(head).bytes() <= ops.weight_bytes() / 16 + (120 << 20);
}

void propose(Recorder& ops, const Weight& head, bool from_copy, Act x) {
  if (!from_copy) return ops.propose(ops.logits(x, head), {}, std::nullopt);
  const op::RareTokens rare = rare_tokens(head.rows);
  if (rare.count() == 0) return ops.propose(ops.logits(x, narrowed(head)), rare, std::nullopt);

  const std::string& tensor = head.runs.front().tensor;
  Weight of_common = head;
  of_common.name += "[common]";
  of_common.rows -= rare.count();
  of_common.runs = {{tensor, 0, rare.first}, {tensor, rare.end, head.rows - rare.end}};
  Weight of_rare = head;
  of_rare.name += "[rare]";
  of_rare.rows = rare.count();
  of_rare.runs = {{tensor, rare.first, rare.count()}};
  const Wide logits = ops.logits(x, narrowed(of_common));
  ops.propose(logits, rare, ops.logits(x, narrowed(of_rare), "rare_logits"));
}

}  // namespace

void draft_head(Recorder& ops, const Weights& model, const ModelConfig& config,
                const Weights::Tables& tables, Act trunk, int passes) {
  const int hidden = config.hidden_size;
  const bool streams = config.streams.count > 1;
  const Weights head = model.in("mtp");
  const Weights layer = head.in("layers.0");

  // Every row of a step enters the head's cache, which takes little of the layer. A plain residual
  // is handed on after its final norm, and streams before their final mix.
  ops.set_scope("mtp.");
  Act state = streams ? trunk : ops.norm("state", trunk, model.norm("norm", hidden));
  const Act joined = join(ops, head, config, tables.embedding, state);
  fill_attention_cache(
      ops, layer.in("self_attn"), config,
      streams ? mix_streams(ops, layer.in("attn_hyper_connection"), config, "mixer", joined)
              : ops.norm("mixer.input", joined, layer.norm("input_layernorm", hidden)));

  const bool from_copy = has_room_for_copy(ops, tables.head);

  // Only the rows that draft go through all of it.
  for (int pass = 0; pass < passes; ++pass) {
    ops.set_scope(fmt::format("mtp.pass{}.", pass), "mtp.");
    Act x = pass == 0 ? ops.select_drafting("joined", joined)
                      : join(ops, head, config, tables.embedding, state);
    x = decoder_layer(ops, layer, config, config.draft_layer(), x);
    const Act input = head_input(ops, head, config, x);
    propose(ops, tables.head, from_copy, input);
    state = streams ? x : input;
  }
}

}  // namespace strait
