// The maths of the indexer, which chooses the blocks that sparse attention reads.

#include <algorithm>
#include <numeric>

#include "backend/reference/maths.h"
#include "backend/reference/reference.h"

namespace strait::reference {

void Reference::run(const op::PoolKeys& op) {
  Table& out = make(op.out);
  // In place of the ring, every row's x is kept at its place.
  std::vector<KeyValue>& kept = caches_[op.history];
  for (int64_t r = 0; r < out.rows; ++r) {
    const auto [sequence, position, token] = rows_[r];
    kept.resize(std::max(std::ssize(kept), place(sequence, position) + 1));
    kept[place(sequence, position)].key.assign(values_[op.x][r].begin(), values_[op.x][r].end());
    if ((position + 1) % op.block != 0) continue;
    std::vector<float> sum(out.width);
    for (int p = position + 1 - op.block; p <= position; ++p)
      add_scaled(sum, 1, kept[place(sequence, p)].key);
    add_scaled(out[r], 1 / static_cast<float>(op.block), sum);
  }
}

// A key lies at the place of its block's last token.
void Reference::run(const op::StoreBlockKeys& op) {
  std::vector<KeyValue>& cache = caches_[op.cache];
  for (int64_t r = 0; r < std::ssize(rows_); ++r) {
    const int64_t index = place(rows_[r].sequence, rows_[r].position);
    cache.resize(std::max(std::ssize(cache), index + 1));
    cache[index].key.assign(values_[op.keys][r].begin(), values_[op.keys][r].end());
  }
}

std::vector<float> Reference::block_scores(const op::SelectBlocks& op, int64_t row) const {
  const Floats q = values_[op.q][row];
  std::vector<float> scores((rows_[row].position + 1) / op.block);
  for (int block = 0; block < std::ssize(scores); ++block) {
    const Floats key =
        caches_.at(op.cache)[place(rows_[row].sequence, (block + 1) * op.block - 1)].key;
    for (int head = 0; head < op.heads; ++head) {
      scores[block] += std::max(dot(piece(q, head, std::ssize(key)), key), 0.0F);
    }
  }
  return scores;
}

void Reference::run(const op::SelectBlocks& op) {
  Table& out = make(op.out);
  std::ranges::fill(out.data, op::SelectBlocks::kNoBlock);
  for (int64_t r = 0; r < out.rows; ++r) {
    const std::vector<float> scores = block_scores(op, r);
    std::vector<int> blocks(scores.size());
    std::iota(blocks.begin(), blocks.end(), 0);
    std::ranges::stable_sort(blocks, std::greater(), [&](int block) { return scores[block]; });
    blocks.resize(std::min(std::ssize(blocks), out.width));
    std::ranges::sort(blocks);
    std::ranges::copy(blocks, out[r].begin());
  }
}

std::vector<int> Reference::attended_positions(const op::Attend& op, int64_t row) const {
  const int end = rows_[row].position + 1;
  std::vector<int> positions;
  const auto add = [&](int first, int count) {
    for (int i = 0; i < count; ++i) positions.push_back(first + i);
  };
  if (op.blocks == kNoValue) {
    add(0, end);
    return positions;
  }
  for (const float block : values_[op.blocks][row]) {
    if (block != op::SelectBlocks::kNoBlock) add(static_cast<int>(block) * op.block, op.block);
  }
  add(end - end % op.block, end % op.block);
  return positions;
}

}  // namespace strait::reference
