#include "plan/value.h"

namespace strait {

std::string_view explain(WideReason reason) {
  switch (reason) {
    case WideReason::kNone:
      break;
    case WideReason::kRecurrentState:
      return "recurrent state: 16 bits drift over a long prompt";
    case WideReason::kDecayGates:
      return "decay gates: their errors multiply along the sequence";
    case WideReason::kRouterWeights:
      return "router weights: a softmax of a few numbers a token";
    case WideReason::kIndexerScores:
      return "indexer scores: 16 bits would tie the blocks at the cut";
    case WideReason::kLogits:
      return "logits: 16 bits would tie the best tokens";
    case WideReason::kSplitSums:
      return "partial sums: an accumulator that several blocks share";
    case WideReason::kThreadTile:
      return "thread tile: the operands and sums of f32 vector units, sized for one core's cache";
    case WideReason::kRotaryFrequencies:
      return "rotary frequencies: the position multiplies their error";
    case WideReason::kQuantisationScales:
      return "quantisation scales: one for many narrow numbers";
    case WideReason::kStored:
      return "weight that the checkpoint stores as f32";
  }
  return "";
}

}  // namespace strait
