#pragma once

#include "backend/cuda/device/basics.cuh"

namespace strait::cuda {

// Rows that attend together: a short sequence, a chunk of a long one, or one row that has chosen
// its blocks.
struct Unit {
  int sequence;
  int first_row;
  int rows;  // 0 if it only fills a bucket
  int position;
  int seen;  // tokens that the first row reads

  STRAIT_DEVICE int pages() const { return rows > 0 ? ceil_div(seen + rows - 1, kPageTokens) : 0; }
};

// One of a unit's `count` runs of pages. If there are several, each has a slot for its sums.
struct Split {
  int unit;
  int index;
  int count;  // 0 if there is no such split
  int first_slot;
};

// Cuts the units' contexts so that `places` blocks get about as many pages each, whatever the
// lengths. Only the device knows those.
struct ContextSplits {
  StepTables step;
  bool of_chunks;
  int units;  // the most that there are
  int places;
  int least_pages;
  // Only in sparse attention.
  Rows<int32_t> blocks;
  int block_shift;
  int first_row;

  STRAIT_DEVICE Unit unit(int index) const {
    if (index >= units) return {};
    if (blocks) {
      const StepTables::Row row = step.rows[first_row + index];
      const int dropped = max(((row.position + 1) >> block_shift) - blocks.width, 0);
      return {row.sequence, first_row + index, row.page >= 0 ? 1 : 0, row.position,
              row.position + 1 - (dropped << block_shift)};
    }
    if (of_chunks) {
      // The last chunks have the most to do, so they go first.
      const StepTables::Chunk chunk = step.chunks[units - 1 - index];
      const int position = step.rows[chunk.first_row].position;
      return {chunk.sequence, chunk.first_row, chunk.rows, position, position + 1};
    }
    const Sequence& sequence = step.sequences[index];
    return {index, sequence.first_row, index < step.header->short_sequences ? sequence.rows : 0,
            sequence.position, sequence.position + 1};
  }

  // A whole warp calls either of these.
  STRAIT_DEVICE Split of_block(int block) const {
    if (places <= 1) return {block, 0, 1};
    return find(block, [&](int, int end) { return block < end; });
  }
  STRAIT_DEVICE Split of_unit(int wanted) const {
    return find(0, [&](int unit, int) { return unit == wanted; });
  }

 private:
  // The first unit that matches(unit, end of its blocks).
  template <class Matches>
  STRAIT_DEVICE Split find(int block, Matches matches) const {
    const int first_pages = unit(lane_id()).pages();
    int total = first_pages;
#pragma unroll 4
    for (int i = kWarp + lane_id(); i < units; i += kWarp) total += unit(i).pages();
    total = max(__reduce_add_sync(kAllLanes, total), 1);
    int2 before{};
    for (int first = 0; first < units; first += kWarp) {
      const int pages = first == 0 ? first_pages : unit(first + lane_id()).pages();
      const int count = max(min(pages * places / total, pages / least_pages), min(pages, 1));
      const int slots = count > 1 ? count : 0;
      const int2 end{before.x + sum_through_lane(count), before.y + sum_through_lane(slots)};
      const unsigned found = __ballot_sync(kAllLanes, matches(first + lane_id(), end.x));
      const int lane = found != 0 ? __ffs(found) - 1 : kWarp - 1;
      const auto of_lane = [&](int value) { return __shfl_sync(kAllLanes, value, lane); };
      if (found != 0)
        return {first + lane, block - of_lane(end.x - count), of_lane(count),
                of_lane(end.y - slots)};
      before = {of_lane(end.x), of_lane(end.y)};
    }
    return {};
  }
};

}  // namespace strait::cuda
