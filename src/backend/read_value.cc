#include <algorithm>

#include "backend/backend.h"
#include "base/error.h"

namespace strait {

std::vector<float> read_value(Backend& backend, const Schedule& schedule, const StepShape& shape,
                              ValueId value) {
  const Value& described = schedule.plan.values[value];
  const Program& program = schedule.program_for(shape.rows());
  const int64_t offset = program.offsets[value];
  if (offset == kOnChip || described.persistent()) fail("{} is not in the arena", described.name);
  const Launch& maker = *std::ranges::find_if(program.launches, [&](const Launch& launch) {
    return std::ranges::count(launch.stores, value) > 0;
  });
  const int64_t rows = is_asked_for(maker, shape)
                           ? rows_of(described.extent, RowSet::kAll, shape_for(maker, shape))
                           : 0;
  if (rows == 0) return {};
  const int64_t stride = described.stride * size_of(described.dtype);
  std::vector<std::byte> stored((rows - 1) * stride + described.row_bytes());
  backend.read_arena(offset, stored);
  std::vector<float> values(rows * described.width);
  for (int64_t row = 0; row < rows; ++row) {
    to_floats(described.dtype, &stored[row * stride],
              std::span(values).subspan(row * described.width, described.width));
  }
  return values;
}

}  // namespace strait
