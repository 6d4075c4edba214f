#pragma once

#include <algorithm>
#include <optional>
#include <span>

#include "backend/cpu/panels.h"
#include "backend/cpu/pool.h"
#include "plan/host_table.h"
#include "plan/schedule.h"

namespace strait::cpu {

// A value in memory. It is false if the value is absent or stays on the chip.
template <class T>
struct Table {
  T* data = nullptr;
  int64_t stride = 0;
  int64_t width = 0;

  T* operator[](int64_t row) const { return data + row * stride; }
  explicit operator bool() const { return data != nullptr; }
};

// A weight that is no matrix, in its stored dtype. It is false if absent.
struct SmallWeight {
  const std::byte* data = nullptr;
  DType dtype = DType::kF32;

  explicit operator bool() const { return data != nullptr; }
};

// Calls body(row) for each of `count` rows. Work too small to share stays on this thread.
template <class Body>
void share_rows(Pool& pool, int count, int64_t width, const Body& body) {
  constexpr int64_t kTaskElements = 4096;
  const auto batch = static_cast<int>(ceil_div(kTaskElements, width));
  pool.run(ceil_div(count, batch), [&](int task, int) {
    for (int row = task * batch; row < std::min(count, (task + 1) * batch); ++row) body(row);
  });
}

// What a kernel sees of the step that runs.
struct Context {
  const Schedule& schedule;
  const Program& program;
  Pool& pool;
  std::byte* weights;
  std::span<const std::optional<HostTable>> host_tables;  // by weight
  std::byte* cache;
  std::byte* arena;
  const Step& step;
  Table<SlotProgress> progress;  // as the previous step left it, until Sample

  // The step's, with the stand-ins replaced, or a draft pass's; see StepState.
  std::span<const Sequence> sequences;
  std::span<const int32_t> tokens;  // once tokens are drawn, the one after each row
  StepShape shape;
  StepResult* result = nullptr;
  std::span<const int32_t> drafting_rows;  // the step's rows that the draft passes go on from

  template <class T>
  Table<T> table(ValueId id) const {
    if (id == kNoValue || program.offsets[id] == kOnChip) return {};
    const Value& value = schedule.plan.values[id];
    std::byte* data = (value.persistent() ? cache : arena) + program.offsets[id];
    return {reinterpret_cast<T*>(data), value.stride, value.width};
  }

  // A scratch buffer, cut into one row for each thread.
  template <class T>
  Table<T> per_thread(ValueId id) const {
    const Table<T> whole = table<T>(id);
    return {whole.data, whole.width / pool.threads(), whole.width / pool.threads()};
  }

  int rows(ValueId id) const {
    return schedule.plan.values[id].extent == Extent::kOutputs ? shape.outputs : shape.rows();
  }

  SmallWeight small_weight(WeightId id) const {
    if (id == kNoWeight) return {};
    return {weights + schedule.weight_offsets[id], schedule.plan.weights[id].dtype};
  }

  PackedMatrix matrix(WeightId id) const {
    return {schedule.plan.weights[id], weights + schedule.weight_offsets[id]};
  }

  const Sequence& sequence_of_row(int row) const {
    return std::ranges::upper_bound(sequences, row, {}, &Sequence::first_row)[-1];
  }

  int page(const Sequence& sequence, int position) const {
    return step.pages[sequence.first_page + position / kPageTokens];
  }

  // Calls body(row) for each row of a value.
  template <class Body>
  void for_rows(ValueId id, const Body& body) const {
    share_rows(pool, rows(id), schedule.plan.values[id].width, body);
  }
};

inline int position_of_row(const Sequence& sequence, int row) {
  return sequence.position + row - sequence.first_row;
}

}  // namespace strait::cpu
