// Projections of many rows: lists a launch's products, and gives each to a kernel that can read it.
#include <array>

#include "backend/cuda/kernels/direct_matmul.h"
#include "backend/cuda/kernels/kernels.h"
#include "backend/cuda/kernels/products.h"
#include "plan/ledger.h"

namespace strait::cuda {
namespace {

// With more rows, cuBLASLt is quicker at bf16.
constexpr int kMostDirectRows = 256;

bool is_bf16(const WeightView& weight) {
  return weight.format == Format::kFloat && weight.dtype == DType::kBF16;
}

// Views a value that has `parts` results of experts side by side as one row for each.
template <class T>
Rows<T> by_route(Rows<T> value, int parts) {
  return parts == 1 ? value : Rows<T>{value.data, value.width / parts, value.width / parts};
}

class Launcher {
 public:
  explicit Launcher(const Call& call) : call_(call) {}

  template <class ExpertOp>
  void add_experts(const ExpertOp& op, bool gated) {
    const WeightView matrix = call_.weight(op.matrix);
    const Rows<int32_t> experts = call_.value<int32_t>(op.experts);
    const int chosen = experts.width;
    const auto inputs = static_cast<int>(call_.schedule.plan.values[op.x].width / matrix.columns);
    const Result out = Result::of(call_, op.out);
    rows_ = call_.rows(op.x);
    const Product product{.matrix = matrix,
                          .width = gated ? matrix.rows / 2 : matrix.rows,
                          .gated = gated,
                          .routed = true,
                          .x = by_route(call_.bytes(op.x), inputs),
                          .x_scales = by_route(call_.value<float>(op.x_scales), inputs),
                          .routes_a_row = chosen / inputs,
                          .out = {by_route(out.plain, chosen), by_route(out.codes, chosen),
                                  by_route(out.scales, chosen)}};
    const bool by_routes = !out.codes && suits_routes(matrix, chosen);
    const bool awaits_input = count_ > 0 && direct_[0].gated;
    if (awaits_input && (by_routes || !call_.gpu.blocks_may_wait)) finish();
    by_routes ? routes_matvec(call_, product, experts, rows_) : add(product);
  }

  void add_project(const op::Project& project) {
    const auto* swiglu = call_.launch.find<op::SwiGlu>();
    const ValueId last = project.outs.back();
    const Value& described = call_.schedule.plan.values[last];
    rows_ = call_.rows(project.x);
    for (const op::Segment& segment : project.segments) {
      Product product{.matrix = call_.weight(segment.matrix),
                      .bias = call_.weight(segment.bias),
                      .x = call_.bytes(project.x),
                      .x_scales = call_.value<float>(project.x_scales)};
      if (swiglu != nullptr && segment.column == 0) {
        product.width = call_.value(swiglu->gate).width;
        product.gated = true;
        product.out = Result::of(call_, swiglu->out);
        add(product);
        product.gated = false;
        product.first_row = 2 * product.width;
      }
      product.width = product.matrix.rows - product.first_row;
      if (product.width == 0) continue;
      if (described.dtype == DType::kF32) {
        product.logits = call_.value<float>(last);
      } else {
        // The first results may have no address of their own.
        product.out = {call_.value(last)};
        product.out.plain.data += segment.column + product.first_row - described.column;
      }
      add(product);
    }
  }

  void finish() {
    // A product leaves the others only if that is worth a launch.
    const int multiprocessors = call_.gpu.multiprocessors;
    const int least_tiles = count_ > 1 ? 4 * multiprocessors : multiprocessors / 2;
    int left = 0;
    for (const Product& product : std::span(direct_).first(count_)) {
      if (square_tiles(product, rows_) >= least_tiles) {
        square_matmul(call_, product, rows_);
      } else {
        direct_[left++] = product;
      }
    }
    count_ = 0;
    if (left > 0) direct::multiply(call_, std::span(direct_).first(left), rows_);
  }

 private:
  // A product for each route reads some experts again, but decodes them in half the instructions.
  // It wins while the bytes that it reads for a brick stay under what a direct product's time is
  // worth.
  bool suits_routes(const WeightView& matrix, int chosen) const {
    if (!matrix.is_bricks()) return false;
    constexpr int kLeastBytes = 576;  // narrower bricks are no quicker
    const int worth = call_.schedule.options.hopper ? 1100 : 2200;
    const double reads =
        rows_ * chosen / evenly_routed_experts(matrix.padded_rows / matrix.rows, chosen, rows_);
    return reads * std::max(Bricks(layout_of(matrix.format)).bytes(), kLeastBytes) <= worth;
  }

  void add(const Product& p) {
    const bool suits_library = is_bf16(p.matrix) && is_bf16(p.bias) && !p.routed;
    const bool readable =
        call_.schedule.options.hopper &&
        suits_direct_kernel(p.matrix.format, p.matrix.dtype, static_cast<bool>(p.x_scales)) &&
        (!p.logits || p.matrix.is_bricks());
    const bool in_company = call_.launch.ops.size() > 1;
    if (readable && (!suits_library || in_company || rows_ <= kMostDirectRows)) {
      direct_.at(count_++) = p;
    } else if (suits_library) {
      run_library(p);
    } else {
      decoding_matmul(call_, p, rows_);
    }
  }

  void run_library(const Product& p) const {
    const Rows<std::byte> workspace = call_.bytes(call_.launch.scratch.front());
    const Gemm gemm{.x = p.x.data,
                    .x_stride = p.x.stride / static_cast<int>(sizeof(Act)),
                    .weight = p.matrix.data,
                    .bias = p.bias.data,
                    .out = p.logits ? static_cast<void*>(p.logits.data) : p.out.plain.data,
                    .out_stride = p.logits ? p.logits.stride : p.out.plain.stride,
                    .out_dtype = p.logits ? DType::kF32 : DType::kBF16,
                    .m = rows_,
                    .n = p.matrix.padded_rows,
                    .k = p.matrix.columns,
                    .workspace = workspace.data,
                    .workspace_bytes = static_cast<size_t>(workspace.width)};
    run_gemm(call_.gpu, gemm);
  }

  const Call& call_;
  int rows_ = 0;
  std::array<Product, kMostProducts> direct_;
  int count_ = 0;
};

}  // namespace

void matmul(const Call& call) {
  Launcher launcher(call);
  if (const auto* up = call.launch.find<op::ExpertsUp>()) launcher.add_experts(*up, true);
  // Backwards, which puts the bf16 parts first. Their tiles take the longest.
  for (auto op = call.launch.ops.rbegin(); op != call.launch.ops.rend(); ++op) {
    if (const auto* project = std::get_if<op::Project>(&*op)) launcher.add_project(*project);
    if (const auto* down = std::get_if<op::ExpertsDown>(&*op)) launcher.add_experts(*down, false);
  }
  launcher.finish();
}

}  // namespace strait::cuda
