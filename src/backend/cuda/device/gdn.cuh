#pragma once

#include "backend/cuda/device/narrow.cuh"

// What the GDN's kernels for short and for long sequences share.
namespace strait::cuda {

inline constexpr float kKeyEpsilon = 1e-6F;

struct Convolution {
  Rows<Act> x;
  WeightView weight;
  int taps;
  Rows<Act> history;
  int ring;

  static Convolution of(const Call& call) {
    const auto& op = call.op<op::Convolve>();
    return {call.value(op.x), call.weight(op.weight), op.taps, call.value(op.history), op.ring};
  }

  // The weight on the row `back` places before the newest; 0 beyond the last tap.
  STRAIT_DEVICE float tap(int channel, int back) const {
    return back < taps ? element(weight, channel * taps + taps - 1 - back) : 0;
  }

  // Those of an even channel and the next, the oldest first.
  STRAIT_DEVICE Piece taps_of_pair(int channel) const {
    static_assert(2 * kCudaMaxTaps == kPiece);
    if (taps == kCudaMaxTaps) return piece_of(weight, channel * kCudaMaxTaps);
    return Piece::of([&](int i) {
      return tap(channel + i / kCudaMaxTaps, kCudaMaxTaps - 1 - i % kCudaMaxTaps);
    });
  }

  STRAIT_DEVICE bool remembers(int position, int back) const {
    return back < taps && back <= position;
  }

  STRAIT_DEVICE Act* past(int slot, int position) const {
    return history[slot] + position % ring * x.width;
  }
};

struct Gates {
  Rows<Act> a;
  Rows<Act> b;
  WeightView a_log;
  WeightView dt_bias;

  static Gates of(const Call& call) {
    const auto& op = call.op<op::DecayGates>();
    return {call.value(op.a), call.value(op.b), call.weight(op.a_log), call.weight(op.dt_bias)};
  }

  // What of a head needs no input.
  STRAIT_DEVICE float2 constants(int head) const {
    return {-expf(element(a_log, head)), element(dt_bias, head)};
  }

  // (g, beta)
  STRAIT_DEVICE static float2 from(float a, float b, float2 constants) {
    const float time = a + constants.y;
    return {constants.x * (time > 20 ? time : log1pf(expf(time))), sigmoid(b)};
  }
};

// A slot is [value head][value element][key element].
struct DeltaState {
  Rows<float> slots;
  Rows<Act> keys;
  Rows<float> deltas;
  Rows<float> decays;
  op::DeltaShape shape;

  static DeltaState of(const Call& call) {
    const auto& op = call.op<op::DeltaRule>();
    return {call.value<float>(op.state), call.value(op.pending_keys),
            call.value<float>(op.pending_deltas), call.value<float>(op.pending_decays), op.shape};
  }

  STRAIT_DEVICE float* row(int slot, int head, int element) const {
    return slots[slot] + (head * shape.value_size + element) * shape.key_size;
  }

  // A pending row changes the state to decay S + delta key'.
  STRAIT_DEVICE Act* pending_key(int slot, int head, int row) const {
    return keys[slot] + (head * kPendingRows + row) * shape.key_size;
  }
  STRAIT_DEVICE float* pending_delta(int slot, int head, int row) const {
    return deltas[slot] + (head * kPendingRows + row) * shape.value_size;
  }
  STRAIT_DEVICE float& pending_decay(int slot, int head, int row) const {
    return decays[slot][head * kPendingRows + row];
  }

  // Where a value head's q and v start among the channels.
  STRAIT_DEVICE int q_at(int head) const { return shape.key_head_of(head) * shape.key_size; }
  STRAIT_DEVICE int v_at(int head) const { return 2 * shape.keys() + head * shape.value_size; }
};

struct OutputNorm {
  Rows<Act> gate;
  NormView norm;
  Result out;
  bool by_sigmoid;

  // A head takes this many lanes, a piece each.
  static constexpr int kLanes = kCudaMaxDeltaSize / kPiece;

  static OutputNorm of(const Call& call) {
    const auto& op = call.op<op::GatedNorm>();
    return {call.value(op.gate), call.norm(op.norm), Result::of(call, op.out), op.sigmoid};
  }

  // All that multiplies a piece but its head's scale.
  STRAIT_DEVICE Piece factors(const Piece& weight, const Piece& z) const {
    return Piece::of(
        [&](int i) { return (norm.offset + weight[i]) * sigmoid(z[i]) * (by_sigmoid ? 1 : z[i]); });
  }

  // The whole warp calls it; lanes beyond a head pass zeros.
  STRAIT_DEVICE Piece apply(const Piece& x, const Piece& factors) const {
    const float squares = reduce_lanes<kLanes>(x.sum_of_squares(), Sum{});
    const float scale = inverse_rms(norm, squares, norm.weight.columns);
    return Piece::of([&](int i) { return x[i] * scale * factors[i]; });
  }
};

}  // namespace strait::cuda
