// Projections and experts: the tiles' loops over blocks of rows, panels and terms.

namespace strait::cpu::HWY_NAMESPACE {

inline constexpr int kStreamLead = 3072;  // bytes

// Rows that one matrix multiplies together: entries first to first + rows of Product::order.
struct Block {
  int group;
  int first;
  int rows;
};

// out[entry] = matrix * x[entry / entries_per_row] + bias. An entry is a row of the step, or one of
// a row's chosen experts.
template <class T>
struct Product {
  PackedMatrix matrix;
  SmallWeight bias;
  Table<T> x;
  int entries = 0;
  int entries_per_row = 1;

  // For experts: the entries sorted by expert, where each block starts among them, and their
  // experts.
  const int32_t* order = nullptr;
  std::span<const int32_t> block_starts;
  const int32_t* experts = nullptr;

  // Where the result goes. If `gated`, the matrix is gate rows and then up rows, and `out` takes
  // their SwiGLU; the two themselves are stored only if a later op reads them.
  bool gated = false;
  Table<T> out;
  Table<float> wide_out;
  Table<T> gate;
  Table<T> up;

  QuantisedScratch quantised;

  bool takes_int8() const { return quantised.input && has_integer_codes(matrix.format); }
  int columns() const { return gated ? matrix.rows / 2 : matrix.rows; }
  int entry(int index) const { return order != nullptr ? order[index] : index; }

  int blocks() const {
    if (order != nullptr) return static_cast<int>(block_starts.size()) - 1;
    return ceil_div(entries, kBlockRows);
  }

  Block block(int index) const {
    if (order == nullptr) {
      // Of equal height, so that tasks take equal times, and in whole tiles.
      const int height = round_up(ceil_div(entries, blocks()), kTileRows);
      return {0, index * height, std::min(height, entries - index * height)};
    }
    const int first = block_starts[index];
    return {experts[order[first]], first, block_starts[index + 1] - first};
  }
};

// One task: a block of rows times a range of columns.
template <class T>
class ProductTask {
 public:
  ProductTask(const Product<T>& product, int block, int first_column, int columns, float* operands,
              float* sums, float* unpacked)
      : product_(product),
        block_(product.block(block)),
        multiplier_(Multiplier<T>::of(tile_dtype())),
        first_column_(first_column),
        columns_(columns),
        operands_(operands),
        sums_(sums),
        unpacked_(unpacked) {}

  // The terms that are staged at once: all of them if the rows are few, so that panels stream.
  static int staged_depth(int rows) { return kOperandRows / rows * kBlockDepth; }

  // `staged` says that this thread's last task had the same rows.
  void run(bool staged) {
    const int depth = product_.matrix.depth;
    const int slab = product_.takes_int8() ? depth : staged_depth(block_.rows);
    const int up_row = product_.columns() + first_column_;
    const int up_sums = round_up(columns_, kPanelWidth);
    for (int first = 0; first < depth; first += slab) {
      const int end = std::min(depth, first + slab);
      if (!product_.takes_int8() && (!staged || depth > slab)) stage(first, end);
      multiply(first_column_, first, end, sums_);
      if (product_.gated) multiply(up_row, first, end, sums_ + up_sums);
    }
    for (int row = 0; row < block_.rows; ++row) {
      const int entry = product_.entry(block_.first + row);
      float* sums = sums_ + row * kSumStride;
      add_bias(first_column_, sums);
      if (product_.gated) {
        float* ups = sums + up_sums + up_row % kPanelWidth;
        add_bias(up_row, ups);
        store_gated(sums, ups, entry);
      } else if (product_.wide_out) {
        convert(sums, columns_, product_.wide_out[entry] + first_column_);
      } else {
        convert(sums, columns_, product_.out[entry] + first_column_);
      }
    }
  }

 private:
  // Its sums have another order than the tiles', which f32's results must not depend on.
  bool takes_fp8_row() const {
    const int depth = product_.matrix.depth;
    return std::is_same_v<T, BF16> && block_.rows == 1 && depth <= staged_depth(1) &&
           depth % kFp8Terms == 0;
  }

  DType tile_dtype() const {
    const bool widened = is_fp8(product_.matrix.format) && !takes_fp8_row();
    return widened ? kDType<WidenedFp8<T>> : product_.matrix.dtype;
  }

  void stage(int first, int end) {
    const int terms = std::min<int>(end, product_.x.width) - first;
    const auto source = [&](int row) {
      return product_.x[product_.entry(block_.first + row) / product_.entries_per_row] + first;
    };
    // Rows lie too far apart for the hardware to see the next ones coming.
    constexpr int kLead = 4;
    for (int row = 0; row < block_.rows; ++row) {
      if (row + kLead < block_.rows) prefetch(source(row + kLead), std::min(terms, kBlockDepth));
      multiplier_.stage(source(row), terms, block_.rows, row, operands_);
    }
  }

  // Terms first to end of the panels that hold the task's columns, from `matrix_row` on.
  void multiply(int matrix_row, int first, int end, float* sums) {
    const PackedMatrix& matrix = product_.matrix;
    const int first_strip = matrix_row / kPanelWidth * 2;
    const int columns = round_up(matrix_row % kPanelWidth + columns_, kPanelWidth);
    if (matrix.format != Format::kFloat) {
      return multiply_quantised({matrix, block_.group, first_strip, columns / kStripWidth}, first,
                                end, sums);
    }
    for (int column = 0; column < columns; column += kPanelWidth) {
      const std::byte* weights = matrix.strip(block_.group, first_strip + column / kStripWidth);
      const auto* operands = reinterpret_cast<const std::byte*>(operands_);
      for (int term = first; term < end; term += kBlockDepth) {
        // One tile prefetches just ahead of itself; several fetch all that the next ones need.
        const int next = term + kBlockDepth < end ? term + kBlockDepth : matrix.depth + first;
        const int upcoming =
            block_.rows > kTileRows ? (next - term) * matrix.term_bytes : kStreamLead;
        multiplier_.multiply({.weights = weights + term * matrix.term_bytes,
                              .strip_bytes = matrix.stream_bytes(),
                              .term_bytes = matrix.term_bytes,
                              .depth = std::min(kBlockDepth, end - term),
                              .operands = operands,
                              .sums = sums + column,
                              .sum_stride = kSumStride,
                              .resume = term > 0,
                              .upcoming = upcoming},
                             block_.rows);
        operands += block_.rows * kOperandStride * multiplier_.operand_bytes;
      }
    }
  }

  void multiply_quantised(const Strips& strips, int first, int end, float* sums) const {
    const PackedMatrix& matrix = product_.matrix;
    if (product_.takes_int8()) {
      Int8Row rows[kBlockRows];
      const int padded = block_.rows == 1 ? 1 : round_up(block_.rows, kHeldRows);
      for (int row = 0; row < padded; ++row) {
        const int entry = product_.entry(block_.first + std::min(row, block_.rows - 1));
        rows[row] = product_.quantised.input[entry / product_.entries_per_row];
      }
      return integer_kernels(matrix.format).multiply({strips, {rows, rows + padded}, sums});
    }
    if (takes_fp8_row()) return multiply_fp8_row(strips, operands_, sums, unpacked_);
    multiply_staged<T>(strips, first, end, block_.rows, operands_, multiplier_.operand_bytes, sums,
                       unpacked_);
  }

  void add_bias(int matrix_row, float* sums) const {
    if (!product_.bias) return;
    for (int i = 0; i < columns_; i += kLanes) {
      const Vector bias = load(product_.bias, matrix_row + i, columns_ - i);
      store(hn::Add(load(sums + i), bias), sums + i);
    }
  }

  void store_gated(const float* gates, const float* ups, int entry) const {
    if (product_.gate) convert(gates, columns_, product_.gate[entry] + first_column_);
    if (product_.up) convert(ups, columns_, product_.up[entry] + first_column_);
    if (!product_.out) return;
    // A projection's gate and up are values of the plan, and so rounded; an expert's are not.
    const bool listed = product_.order == nullptr;
    T* out = product_.out[entry] + first_column_;
    for (int i = 0; i < columns_; i += kLanes) {
      const Vector gate = listed ? rounded<T>(load(gates + i)) : load(gates + i);
      const Vector up = listed ? rounded<T>(load(ups + i)) : load(ups + i);
      store(hn::Mul(silu<T>(gate), up), out + i, columns_ - i);
    }
  }

  const Product<T>& product_;
  Block block_;
  Multiplier<T> multiplier_;
  int first_column_;
  int columns_;
  float* operands_;
  float* sums_;
  float* unpacked_;
};

template <class T>
void multiply(const Context& context, const Launch& launch, const Product<T>& product) {
  const int blocks = product.blocks();
  if (blocks == 0) return;
  const Table<float> operands = context.per_thread<float>(launch.scratch[0]);
  const Table<float> sums = context.per_thread<float>(launch.scratch[1]);

  // Small tasks even out the threads' ends, but cost more if each must stage its rows anew.
  const bool staged_once =
      product.takes_int8() ||
      ProductTask<T>::staged_depth(ceil_div(product.entries, blocks)) >= product.matrix.depth;
  // So they do if each turns from the gate's streams to the up's after only a few quantised strips.
  const bool short_streams = product.gated && product.matrix.format != Format::kFloat;
  const int wanted_tasks = context.pool.threads() * (staged_once && !short_streams ? 16 : 4);
  const int panels = ceil_div(product.columns(), kPanelWidth);
  const int task_columns = kPanelWidth * std::clamp(panels * blocks / wanted_tasks, 1,
                                                    kTaskPanels / (product.gated ? 2 : 1));
  const int ranges = ceil_div(product.columns(), task_columns);

  // The last float of a thread's operands is padding, and notes which block they hold.
  const auto staged_block = [&](int thread) -> float& { return operands[thread + 1][-1]; };
  for (int thread = 0; thread < context.pool.threads(); ++thread) staged_block(thread) = -1;

  context.pool.run(blocks * ranges, [&](int task, int thread) {
    // Neighbouring tasks share their weights, or if those differ by block, their rows.
    const bool experts = product.order != nullptr;
    const int block = experts ? task / ranges : task % blocks;
    const int column = (experts ? task % ranges : task / blocks) * task_columns;
    const auto mark = static_cast<float>(block);
    ProductTask<T>(product, block, column, std::min(task_columns, product.columns() - column),
                   operands[thread], sums[thread], product.quantised.tiles[thread])
        .run(std::exchange(staged_block(thread), mark) == mark);
  });
}

// The buffer that a projection's results share.
template <class T>
Table<T> shared_buffer(const Context& context, const op::Project& project, int column) {
  for (const ValueId id : project.outs) {
    if (const Table<T> out = context.table<T>(id)) {
      return {out.data - context.schedule.plan.values[id].column + column, out.stride};
    }
  }
  return {};
}

// Project, and the SwiGlu of its two results if the launch has one.
template <class T>
void project(const Context& context, const Launch& launch) {
  const auto& op = *launch.find<op::Project>();
  const Table<T> x = context.table<T>(op.x);
  QuantisedScratch quantised(context, launch, 2, x.width);
  for (const op::Segment& segment : op.segments) {
    quantised.prepare(context.pool, context.matrix(segment.matrix).format, x, context.rows(op.x));
    Product<T> product{.matrix = context.matrix(segment.matrix),
                       .bias = context.small_weight(segment.bias),
                       .x = x,
                       .entries = context.rows(op.x),
                       .quantised = quantised};
    if (const auto* swiglu = launch.find<op::SwiGlu>()) {
      product.gated = true;
      product.out = context.table<T>(swiglu->out);
      product.gate = context.table<T>(swiglu->gate);
      product.up = context.table<T>(swiglu->up);
    } else if (context.schedule.plan.values[op.outs.front()].dtype == kDType<T>) {
      product.out = shared_buffer<T>(context, op, segment.column);
    } else {
      product.wide_out = shared_buffer<float>(context, op, segment.column);
    }
    multiply(context, launch, product);
  }
}

// Sorts entries by expert into `order`, and cuts each expert's into blocks. Returns their starts,
// and after them the end of the last.
inline std::span<const int32_t> group_by_expert(std::span<const int32_t> experts, int32_t* order,
                                                std::span<int32_t> ends, int32_t* starts) {
  std::ranges::fill(ends, 0);
  for (const int32_t expert : experts) ++ends[expert];
  size_t blocks = 0;
  int32_t first = 0;
  for (int32_t& end : ends) {
    const int32_t count = std::exchange(end, first);
    for (int32_t done = 0; done < count; done += kBlockRows) starts[blocks++] = first + done;
    first += count;
  }
  starts[blocks] = first;
  for (int32_t entry = 0; entry < first; ++entry) order[ends[experts[entry]]++] = entry;
  return {starts, blocks + 1};
}

// Each chosen expert has its own part of a row of `out`, and may have one of `x` too.
template <class T, class Experts>
void multiply_experts(const Context& context, const Launch& launch) {
  constexpr bool kUp = std::is_same_v<Experts, op::ExpertsUp>;
  const auto& op = *launch.find<Experts>();
  const Table<int32_t> experts = context.table<int32_t>(op.experts);
  const auto chosen = static_cast<int>(experts.width);
  const auto by_entry = [&](ValueId id) {
    const Table<T> rows = context.table<T>(id);
    return Table<T>{rows.data, rows.width / chosen, rows.width / chosen};
  };
  const int entries = context.rows(op.x) * chosen;
  int32_t* order = context.table<int32_t>(launch.scratch[2]).data;
  const Table<int32_t> ends = context.table<int32_t>(launch.scratch[3]);
  int32_t* starts = context.table<int32_t>(launch.scratch[4]).data;
  const bool shared =
      context.table<T>(op.x).width == context.schedule.plan.weights[op.matrix].columns;
  const Table<T> x = shared ? context.table<T>(op.x) : by_entry(op.x);
  QuantisedScratch quantised(context, launch, 5, x.width);
  quantised.prepare(context.pool, context.matrix(op.matrix).format, x,
                    shared ? context.rows(op.x) : entries);
  multiply<T>(context, launch,
              {.matrix = context.matrix(op.matrix),
               .x = x,
               .entries = entries,
               .entries_per_row = shared ? chosen : 1,
               .order = order,
               .block_starts = group_by_expert({experts.data, experts.data + entries}, order,
                                               {ends.data, ends.data + ends.width}, starts),
               .experts = experts.data,
               .gated = kUp,
               .out = by_entry(op.out),
               .quantised = quantised});
}

}  // namespace strait::cpu::HWY_NAMESPACE
