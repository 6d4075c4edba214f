// The maths of a residual that is several streams, and of the n-gram embedding that feeds them.

#include <algorithm>
#include <cmath>

#include "backend/reference/maths.h"
#include "backend/reference/reference.h"
#include "plan/host_table.h"

namespace strait::reference {

void Reference::run(const op::EmbedNgrams& op) {
  const HostTable table(plan_.weights[op.table], source_);
  Table& out = make(op.out);
  std::vector<int64_t> found(op.hash.heads());
  for (int64_t r = 0; r < out.rows; ++r) {
    const auto token_at = [&](int p) { return tokens_.at(place(rows_[r].sequence, p)); };
    op.hash.find_rows(rows_[r].position, token_at, found);
    table.gather(found, DType::kF32, std::as_writable_bytes(out[r]).data());
  }
}

void Reference::run(const op::Silu& op) {
  std::ranges::transform(values_[op.x].data, make(op.out).data.begin(),
                         [&](float x) { return silu(x * op.factor); });
}

void Reference::run(const op::Inject& op) {
  const Table& update = values_[op.update];
  Table& out = op.streams == kNoValue ? make(op.out) : values_[op.out] = values_[op.streams];
  const int64_t streams = out.width / update.width;
  for (int64_t r = 0; r < out.rows; ++r) {
    for (int64_t s = 0; s < streams; ++s) {
      const float weight = op.gates == kNoValue
                               ? 1
                               : 2 * sigmoid(values_[op.gates][r][s] / static_cast<float>(streams));
      add_scaled(piece(out[r], s, update.width), weight, update[r]);
    }
  }
}

void Reference::run(const op::MixStreams& op) {
  const Table& streams = values_[op.streams];
  Table& out = make(op.out);
  const float share = static_cast<float>(out.width) / static_cast<float>(streams.width);
  for (int64_t r = 0; r < out.rows; ++r) {
    for (int64_t i = 0; i < streams.width; ++i) {
      out[r][i % out.width] += streams[r][i] * sigmoid(values_[op.gates][r][i]) * share;
    }
  }
}

void Reference::run(const op::GateStreams& op) {
  const Table& value = values_[op.value];
  const int64_t size = value.width;
  Table& out = make(op.out);
  for (int64_t r = 0; r < out.rows; ++r) {
    for (int64_t s = 0; s < out.width / size; ++s) {
      const float match =
          dot(piece(values_[op.key][r], s, size), piece(values_[op.query][r], s, size)) /
          std::sqrt(static_cast<float>(size));
      const float root = std::sqrt(std::max(std::abs(match), 1e-6F));
      add_scaled(piece(out[r], s, size), sigmoid(match == 0 ? 0 : std::copysign(root, match)),
                 value[r]);
    }
  }
}

}  // namespace strait::reference
