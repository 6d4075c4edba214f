// The kernels that only move rows, whatever their dtype and the instruction set.

#include <array>
#include <cstring>

#include "backend/cpu/kernels.h"

namespace strait::cpu {
namespace {

Table<std::byte> bytes_of(const Context& context, ValueId id) {
  const Table<std::byte> table = context.table<std::byte>(id);
  const int size = size_of(context.schedule.plan.values[id].dtype);
  return {table.data, table.stride * size, table.width * size};
}

// Calls copy(a part's row, its place in the whole row, its bytes).
template <class Copy>
void for_parts(const Context& context, ValueId whole, const std::vector<ValueId>& parts,
               Copy copy) {
  context.for_rows(whole, [&](int row) {
    std::byte* place = bytes_of(context, whole)[row];
    for (const ValueId id : parts) {
      const Table<std::byte> part = bytes_of(context, id);
      copy(part[row], place, part.width);
      place += part.width;
    }
  });
}

void concatenate(const Context& context, const Launch& launch) {
  const auto& op = *launch.find<op::Concatenate>();
  for_parts(context, op.out, op.parts, [](std::byte* part, std::byte* place, int64_t bytes) {
    std::memcpy(place, part, bytes);
  });
}

void split(const Context& context, const Launch& launch) {
  const auto& op = *launch.find<op::Split>();
  for_parts(context, op.x, op.parts, [](std::byte* part, std::byte* place, int64_t bytes) {
    std::memcpy(part, place, bytes);
  });
}

void select_drafting(const Context& context, const Launch& launch) {
  const auto& op = *launch.find<op::SelectDrafting>();
  const Table<std::byte> x = bytes_of(context, op.x);
  const Table<std::byte> out = bytes_of(context, op.out);
  context.for_rows(op.out,
                   [&](int row) { std::memcpy(out[row], x[context.drafting_rows[row]], x.width); });
}

}  // namespace

KernelTable copying_kernels() {
  static constexpr auto kKernels = std::to_array<NamedKernel>(
      {{"concatenate", concatenate}, {"select_drafting", select_drafting}, {"split", split}});
  return kKernels;
}

}  // namespace strait::cpu
