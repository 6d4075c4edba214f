// The maths of each op. Reference::forward() rounds the results.

#include <algorithm>
#include <cmath>

#include "backend/reference/maths.h"
#include "backend/reference/reference.h"

namespace strait::reference {
namespace {

std::vector<float> unit_length(Floats x) {
  std::vector<float> unit(x.size());
  add_scaled(unit, 1 / std::sqrt(dot(x, x) + 1e-6F), x);
  return unit;
}

// What a cache of this dtype gives back.
std::vector<float> as_cached(Floats x, DType dtype, float scale) {
  std::vector<float> cached(x.begin(), x.end());
  if (dtype != DType::kFP8) return cached;
  for (float& element : cached) element = fp8_to_float(float_to_fp8(element / scale)) * scale;
  return cached;
}

// The input of one chosen expert, from a row that has one for each or one for all.
Floats input_for(Floats row, int64_t choice, int64_t columns) {
  return piece(row, std::ssize(row) == columns ? 0 : choice, columns);
}

}  // namespace

void Reference::pair_up(ValueId a, ValueId b, ValueId out, float (*combine)(float, float)) {
  std::ranges::transform(values_[a].data, values_[b].data, make(out).data.begin(), combine);
}

void Reference::normalise(std::span<float> x, const op::NormWeight& norm, int part) {
  const Floats weights = piece(Floats(weight(norm.weight).data), part, std::ssize(x));
  const float scale = 1 / std::sqrt(dot(x, x) / static_cast<float>(x.size()) + norm.epsilon);
  for (size_t i = 0; i < x.size(); ++i) x[i] = x[i] * scale * (norm.offset + weights[i]);
}

void Reference::run(const op::Embed& op) {
  Table& out = make(op.out);
  for (int64_t r = 0; r < out.rows; ++r) {
    const Row& row = rows_[r];
    std::ranges::copy(read(op.table, row.token, 1).data, out[r].begin());
    tokens_[place(row.sequence, row.position)] = row.token;
  }
}

void Reference::run(const op::Norm& op) {
  Table& out = values_[op.out] = values_[op.x];
  for (int64_t r = 0; r < out.rows; ++r) {
    for (int s = 0; s < op.streams; ++s)
      normalise(piece(out[r], s, out.width / op.streams), op.norm, s);
  }
}

void Reference::run(const op::Quantise& op) {
  constexpr int kBlock = op::Quantise::kBlock;
  Table& codes = make(op.codes);
  Table& scales = make(op.scales);
  for (int64_t block = 0; block < std::ssize(scales.data); ++block) {
    const Floats x = piece(Floats(values_[op.x].data), block, kBlock);
    float largest = 0;
    for (const float element : x) largest = std::max(largest, std::abs(element));
    const float scale = scales.data[block] = op::Quantise::scale_for(largest);
    for (int i = 0; i < kBlock; ++i) {
      codes.data[block * kBlock + i] = round_to(DType::kFP8, x[i] * (1 / scale));
    }
  }
}

void Reference::run(const op::Gather& op) {
  const int64_t columns = plan_.weights[op.order].columns;
  Table& out = make(op.out);
  for (int64_t r = 0; r < out.rows; ++r) {
    for (int64_t choice = 0; choice < out.width / columns; ++choice) {
      const float expert = op.experts == kNoValue ? 0 : values_[op.experts][r][choice];
      const Floats x = input_for(values_[op.x][r], choice, columns);
      std::ranges::transform(weight(op.order, static_cast<int>(expert)).data,
                             piece(out[r], choice, columns).begin(),
                             [&](float column) { return x[static_cast<size_t>(column)]; });
    }
  }
}

Table Reference::input(ValueId x, ValueId scales) const {
  Table table = values_[x];
  for (size_t i = 0; scales != kNoValue && i < table.data.size(); ++i) {
    table.data[i] *= values_[scales].data[i / op::Quantise::kBlock];
  }
  return table;
}

void Reference::run(const op::Project& op) {
  const Table x = input(op.x, op.x_scales);
  Table buffer(x.rows, plan_.values[op.outs.front()].stride);
  for (const op::Segment& segment : op.segments) {
    Table part = product(segment.matrix, 0, x);
    for (int64_t r = 0; r < x.rows; ++r) {
      if (segment.bias != kNoWeight) add_scaled(part[r], 1, weight(segment.bias).data);
      std::ranges::copy(part[r], buffer[r].begin() + segment.column);
    }
  }
  for (const ValueId id : op.outs) {
    Table& out = make(id);
    for (int64_t r = 0; r < x.rows; ++r) {
      std::ranges::copy(buffer[r].subspan(plan_.values[id].column, out.width), out[r].begin());
    }
  }
}

void Reference::run(const op::SwiGlu& op) {
  pair_up(op.gate, op.up, op.out, [](float gate, float up) { return silu(gate) * up; });
}

void Reference::run(const op::Add& op) {
  pair_up(op.residual, op.update, op.out, [](float a, float b) { return a + b; });
}

void Reference::run(const op::SigmoidGate& op) {
  pair_up(op.x, op.gate, op.out, [](float x, float gate) { return x * sigmoid(gate); });
}

void Reference::run(const op::Rotate& op) {
  const std::vector<float>& frequencies = weight(op.frequencies).data;
  const size_t pairs = frequencies.size();
  Table& out = values_[op.out] = values_[op.x];
  for (int64_t r = 0; r < out.rows; ++r) {
    for (int64_t n = 0; n < out.width / op.head_size; ++n) {
      const std::span<float> head = piece(out[r], n, op.head_size);
      if (op.norm.weight != kNoWeight) normalise(head, op.norm);
      for (size_t j = 0; j < pairs; ++j) {
        const float angle = static_cast<float>(rows_[r].position - op.lag) * frequencies[j];
        const float first = head[j];
        const float second = head[j + pairs];
        head[j] = (first * std::cos(angle) - second * std::sin(angle)) * op.magnitude;
        head[j + pairs] = (second * std::cos(angle) + first * std::sin(angle)) * op.magnitude;
      }
    }
  }
}

void Reference::run(const op::StoreKv& op) {
  std::vector<KeyValue>& cache = caches_[op.cache];
  const DType dtype = plan_.values[op.cache].dtype;
  for (int64_t r = 0; r < std::ssize(rows_); ++r) {
    const int64_t index = place(rows_[r].sequence, rows_[r].position);
    cache.resize(std::max(std::ssize(cache), index + 1));
    cache[index] = {as_cached(values_[op.k][r], dtype, op.scales.key),
                    as_cached(values_[op.v][r], dtype, op.scales.value)};
  }
}

void Reference::run(const op::Attend& op) {
  const std::vector<KeyValue>& cache = caches_[op.cache];
  const int size = op.head_size;
  Table& out = make(op.out);
  int64_t work = 0;
  for (const Row& row : rows_) work += 2 * out.width * row.position;
  parallel_for(out.rows * op.heads, work, [&](int64_t index) {
    const int64_t r = index % out.rows;
    const int64_t head = index / out.rows;
    const int64_t kv_head = head / (op.heads / op.kv_heads);
    const std::vector<int> positions = attended_positions(op, r);
    const auto cached = [&](int p) -> const KeyValue& {
      return cache[place(rows_[r].sequence, positions[p])];
    };
    const Floats query = piece(values_[op.q][r], head, size);
    std::vector<float> weights(positions.size());
    for (int p = 0; p < std::ssize(weights); ++p) {
      weights[p] = dot(query, piece(Floats(cached(p).key), kv_head, size)) /
                   std::sqrt(static_cast<float>(size));
    }
    softmax(weights);
    for (int p = 0; p < std::ssize(weights); ++p) {
      add_scaled(piece(out[r], head, size), weights[p],
                 piece(Floats(cached(p).value), kv_head, size));
    }
  });
}

void Reference::run(const op::Convolve& op) {
  const std::vector<float>& weights = weight(op.weight).data;
  Table& out = make(op.out);
  // The state is the rows of x from the first tap to the last.
  scan(op.history, ((op.taps - 1) * op.dilation + 1) * out.width, [&](int r, State& window) {
    std::ranges::copy(values_[op.x][r], std::shift_left(window.begin(), window.end(), out.width));
    for (int64_t channel = 0; channel < out.width; ++channel) {
      float sum = 0;
      for (int i = 0; i < op.taps; ++i) {
        sum += weights[channel * op.taps + i] * window[i * op.dilation * out.width + channel];
      }
      out[r][channel] = silu(sum);
    }
  });
}

void Reference::run(const op::DecayGates& op) {
  const std::vector<float>& a_log = weight(op.a_log).data;
  const std::vector<float>& dt_bias = weight(op.dt_bias).data;
  Table& out = make(op.out);
  const int64_t heads = out.width / 2;
  for (int64_t r = 0; r < out.rows; ++r) {
    for (int64_t n = 0; n < heads; ++n) {
      out[r][n] = -std::exp(a_log[n]) * softplus(values_[op.a][r][n] + dt_bias[n]);
      out[r][heads + n] = sigmoid(values_[op.b][r][n]);
    }
  }
}

void Reference::run(const op::DeltaRule& op) {
  const int key_heads = op.shape.key_heads;
  const int heads = op.shape.value_heads;
  const int key_size = op.shape.key_size;
  const int value_size = op.shape.value_size;
  Table& out = make(op.out);
  scan(op.state, int64_t{heads} * key_size * value_size, [&](int r, State& states) {
    const Floats qkv = values_[op.qkv][r];
    const Floats gates = values_[op.gates][r];
    parallel_for(heads, std::ssize(states), [&](int64_t n) {
      const int64_t key_head = op.shape.key_head_of(static_cast<int>(n));
      const std::vector<float> q = unit_length(piece(qkv, key_head, key_size));
      const std::vector<float> k = unit_length(piece(qkv, key_heads + key_head, key_size));
      const Floats v = piece(qkv.subspan(2 * key_heads * key_size), n, value_size);
      const std::span<float> state = piece(std::span(states), n, key_size * value_size);

      const float decay = std::exp(gates[n]);
      for (float& element : state) element *= decay;
      std::vector<float> surprise(v.begin(), v.end());
      for (int i = 0; i < key_size; ++i) add_scaled(surprise, -k[i], piece(state, i, value_size));
      const float scale = 1 / std::sqrt(static_cast<float>(key_size));
      for (int i = 0; i < key_size; ++i) {
        add_scaled(piece(state, i, value_size), k[i] * gates[heads + n], surprise);
        add_scaled(piece(out[r], n, value_size), q[i] * scale, piece(state, i, value_size));
      }
    });
  });
}

void Reference::run(const op::GatedNorm& op) {
  const int64_t size = std::ssize(weight(op.norm.weight).data);
  std::vector<float>& out = (values_[op.out] = values_[op.x]).data;
  for (int64_t n = 0; n < std::ssize(out) / size; ++n) {
    normalise(piece(std::span(out), n, size), op.norm);
  }
  for (size_t i = 0; i < out.size(); ++i)
    out[i] *= (op.sigmoid ? sigmoid : silu)(values_[op.gate].data[i]);
}

void Reference::run(const op::Route& op) {
  Table& experts = make(op.experts);
  Table& weights = make(op.weights);
  for (int64_t r = 0; r < experts.rows; ++r) {
    const Floats logits = values_[op.logits][r];
    std::vector<float> left(logits.begin(), logits.end());
    std::vector<float> shares = left;
    softmax(shares);
    for (int j = 0; j < op.chosen; ++j) {
      const auto best = std::ranges::max_element(left) - left.begin();
      left[best] = -INFINITY;
      experts[r][j] = static_cast<float>(best);
      weights[r][j] = op.renormalise ? logits[best] : shares[best];
    }
    if (op.renormalise) softmax(weights[r]);
  }
}

Table Reference::multiply_experts(WeightId matrix, const Table& experts, const Table& inputs) {
  std::map<int, std::vector<int64_t>> choices_of;
  for (int64_t choice = 0; choice < std::ssize(experts.data); ++choice) {
    choices_of[static_cast<int>(experts.data[choice])].push_back(choice);
  }
  Table result(std::ssize(experts.data), plan_.weights[matrix].rows);
  for (const auto& [expert, choices] : choices_of) {
    Table x(std::ssize(choices), plan_.weights[matrix].columns);
    for (int64_t i = 0; i < x.rows; ++i) {
      std::ranges::copy(
          input_for(inputs[choices[i] / experts.width], choices[i] % experts.width, x.width),
          x[i].begin());
    }
    const Table part = product(matrix, expert, x);
    for (int64_t i = 0; i < x.rows; ++i) std::ranges::copy(part[i], result[choices[i]].begin());
  }
  return result;
}

void Reference::run(const op::ExpertsUp& op) {
  const Table gate_up = multiply_experts(op.matrix, values_[op.experts], input(op.x, op.x_scales));
  const int64_t size = gate_up.width / 2;
  Table& out = make(op.out);
  for (int64_t choice = 0; choice < gate_up.rows; ++choice) {
    for (int64_t i = 0; i < size; ++i) {
      out.data[choice * size + i] = silu(gate_up[choice][i]) * gate_up[choice][size + i];
    }
  }
}

void Reference::run(const op::ExpertsDown& op) {
  make(op.out).data =
      multiply_experts(op.matrix, values_[op.experts], input(op.x, op.x_scales)).data;
}

void Reference::run(const op::Combine& op) {
  const Table& weights = values_[op.weights];
  Table& out = make(op.out);
  for (int64_t r = 0; r < out.rows; ++r) {
    for (int64_t j = 0; j < weights.width; ++j) {
      add_scaled(out[r], weights[r][j], piece(values_[op.routed][r], j, out.width));
    }
    if (op.shared != kNoValue) {
      add_scaled(out[r], sigmoid(values_[op.shared_gate][r][0]), values_[op.shared][r]);
    }
  }
}

void Reference::run(const op::SelectOutputs& op) {
  Table& out = make(op.out);
  for (int64_t i = 0; i < out.rows; ++i) {
    std::ranges::copy(values_[op.x][output_rows_[i]], out[i].begin());
  }
}

void Reference::run(const op::Sample& op) { logits_ = values_[op.logits]; }

}  // namespace strait::reference
