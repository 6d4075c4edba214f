#pragma once

#include "backend/cuda/device/async_copy.cuh"

// Products of bf16 tiles. A warpgroup (four warps) multiplies 64 x 16 by 16 x 64, each warp holding
// 16 rows. Hopper does that with wgmma. Other cards get mma.sync on the same layouts, so every
// kernel above this file is written once.
namespace strait::cuda {

inline constexpr int kWarpgroup = 128;

// A panel is rows of 64 bf16 in shared memory, starting at a multiple of 1024 bytes. The pieces of
// a row are permuted so that eight rows' pieces fall in different banks.
inline constexpr int kPanelWidth = 64;
inline constexpr int kPanelRowBytes = 128;
inline constexpr int kPanelBytes = 64 * kPanelRowBytes;
inline constexpr int kPanelSteps = kPanelWidth / 16;

STRAIT_DEVICE Shared panel_piece(Shared panel, int row, int piece) {
  return panel + row * kPanelRowBytes + ((piece ^ (row % 8)) << 4);
}

// Copies 64 rows into kPanels consecutive panels, with zeros past `rows` and `width`. Threads
// 0 to `threads` - 1 take part, a multiple of 64; row_at(r) is asked only for rows that exist.
template <int kPanels, class RowAt>
STRAIT_DEVICE void fetch_panels(Shared panels, int rows, int width, int thread, int threads,
                                RowAt row_at) {
  const int piece = thread % 8;
  for (int row = thread / 8; row < 64; row += threads / 8) {
    const Act* source = row_at(row < rows ? row : 0) + piece * kPiece;
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      copy_async(panel_piece(panels + panel * kPanelBytes, row, piece),
                 source + panel * kPanelWidth,
                 row < rows && panel * kPanelWidth + piece * kPiece < width);
    }
  }
}

// A warp's 16 x 16 left operand, or four 8 x 8 blocks.
struct Fragment {
  uint32_t at[4];
};

STRAIT_DEVICE Fragment filled_with(uint32_t pair) { return {pair, pair, pair, pair}; }

// Two floats as the sum of so many pairs of bf16, which go to the same place in each fragment.
template <int kPlanes>
STRAIT_DEVICE void split(float low, float high, Fragment (&planes)[kPlanes], int place) {
#pragma unroll
  for (Fragment& plane : planes) {
    const float2 part = unpack(plane.at[place] = pack(low, high));
    low -= part.x;
    high -= part.y;
  }
}

// Of two sets of sums, which let consecutive MMAs overlap.
STRAIT_DEVICE float4 both_sets(const float (&sums)[2][4]) {
  return {sums[0][0] + sums[1][0], sums[0][1] + sums[1][1], sums[0][2] + sums[1][2],
          sums[0][3] + sums[1][3]};
}

// A warp's 16 x 64 sums: at[j] has columns 8 j + 2 quad_lane() and the next, of row quad() and then
// of row quad() + 8.
struct Accumulator {
  float at[8][4] = {};

  // Columns 16 step to 16 step + 15, as the left operand of another product.
  STRAIT_DEVICE Fragment fragment(int step) const {
    const float (&left)[4] = at[2 * step];
    const float (&right)[4] = at[2 * step + 1];
    return {pack(left[0], left[1]), pack(left[2], left[3]), pack(right[0], right[1]),
            pack(right[2], right[3])};
  }

  // visit(sum, half, column), where the row is quad() + 8 half.
  template <class Visit>
  STRAIT_DEVICE void for_each(Visit visit) {
#pragma unroll
    for (int j = 0; j < 8; ++j) {
#pragma unroll
      for (int i = 0; i < 4; ++i) visit(at[j][i], i / 2, 8 * j + 2 * quad_lane() + i % 2);
    }
  }

  // visit(sum, next sum, half, column), for even columns.
  template <class Visit>
  STRAIT_DEVICE void for_each_pair(Visit visit) {
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      visit(at[j][0], at[j][1], 0, 8 * j + 2 * quad_lane());
      visit(at[j][2], at[j][3], 1, 8 * j + 2 * quad_lane());
    }
  }
};

// Lane 8 b + r gives the address of row r of block b.
template <bool kTransposed = false>
STRAIT_DEVICE Fragment load_blocks(Shared row) {
  Fragment f;
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(f.at[0]), "=r"(f.at[1]), "=r"(f.at[2]), "=r"(f.at[3])
                 : "r"(row)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(f.at[0]), "=r"(f.at[1]), "=r"(f.at[2]), "=r"(f.at[3])
                 : "r"(row)
                 : "memory");
  }
  return f;
}

// The four blocks of the 16 x 16 square at (16 row_step, 16 column_step), going down first...
template <bool kTransposed = false>
STRAIT_DEVICE Fragment load_down(Shared panel, int row_step, int column_step) {
  return load_blocks<kTransposed>(
      panel_piece(panel, 16 * row_step + lane_id() % 16, 2 * column_step + lane_id() / 16));
}

// ... or across first.
template <bool kTransposed = false>
STRAIT_DEVICE Fragment load_across(Shared panel, int row_step, int column_step) {
  return load_blocks<kTransposed>(panel_piece(panel,
                                              16 * row_step + lane_id() / 16 * 8 + lane_id() % 8,
                                              2 * column_step + lane_id() / 8 % 2));
}

STRAIT_DEVICE uint32_t transpose_block(uint32_t block) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(block));
  return block;
}

#define STRAIT_FOUR(x) "+f"((x)[0]), "+f"((x)[1]), "+f"((x)[2]), "+f"((x)[3])

// One warp: sums[16, 8] += a[16, 16] b[16, 8], on bf16 or f16.
template <class T = Act>
STRAIT_DEVICE void mma(float (&sums)[4], const Fragment& a, uint32_t b0, uint32_t b1) {
#define STRAIT_MMA(types)                                          \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." types               \
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : STRAIT_FOUR(sums)                                          \
      : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, Act>) {
    STRAIT_MMA("bf16.bf16");
  } else {
    STRAIT_MMA("f16.f16");
  }
#undef STRAIT_MMA
}

// The same for a[16, 8] b[8, 8] on floats, of which it reads the top 11 bits. A lane has columns
// quad_lane() and quad_lane() + 4 of `a`.
STRAIT_DEVICE void mma_floats(float (&sums)[4], float4 a, float b0, float b1) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
      "{%0,%1,%2,%3};"
      : STRAIT_FOUR(sums)
      : "r"(__float_as_uint(a.x)), "r"(__float_as_uint(a.y)), "r"(__float_as_uint(a.z)),
        "r"(__float_as_uint(a.w)), "r"(__float_as_uint(b0)), "r"(__float_as_uint(b1)));
}

// Which of a panel's axes a product sums over.
enum class Over { kColumns, kRows };

// Products go between begin_products() and end_products(). Their sums may be touched after
// await_products(), and then need settle(), which keeps the compiler from reading them early.
STRAIT_DEVICE void settle(Accumulator& sums) {
  sums.for_each([](float& sum, int, int) { asm volatile("" : "+f"(sum)::"memory"); });
}

#ifdef STRAIT_HOPPER

STRAIT_DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
STRAIT_DEVICE void end_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
// All but the last kPending runs.
template <int kPending = 0>
STRAIT_DEVICE void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// 128-byte swizzle, with groups of eight rows 1024 bytes apart, and panels one after another.
STRAIT_DEVICE uint64_t describe(Shared start) {
  return uint64_t{1} << 62 | uint64_t{64} << 32 | kPanelBytes / 16 << 16 | (start & 0x3FFFF) >> 4;
}

#define STRAIT_TEN(n) \
  ",%" #n "0,%" #n "1,%" #n "2,%" #n "3,%" #n "4,%" #n "5,%" #n "6,%" #n "7,%" #n "8,%" #n "9"
#define STRAIT_FIRST_8 "%0,%1,%2,%3,%4,%5,%6,%7"
#define STRAIT_FIRST_16 STRAIT_FIRST_8 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define STRAIT_FIRST_24 STRAIT_FIRST_16 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define STRAIT_FIRST_32 STRAIT_FIRST_24 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define STRAIT_FIRST_48 \
  STRAIT_FIRST_32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define STRAIT_FIRST_64 STRAIT_FIRST_48 ",%48,%49" STRAIT_TEN(5) ",%60,%61,%62,%63"
#define STRAIT_FIRST_128                                                               \
  STRAIT_FIRST_64 ",%64,%65,%66,%67,%68,%69" STRAIT_TEN(7) STRAIT_TEN(8) STRAIT_TEN(9) \
      STRAIT_TEN(10) STRAIT_TEN(11) ",%120,%121,%122,%123,%124,%125,%126,%127"
#define STRAIT_WGMMA(kind) "wgmma.mma_async.sync.aligned.m64n64" kind " {" STRAIT_FIRST_32 "}, "
#define STRAIT_SUMS(s)                                                                    \
  STRAIT_FOUR(s.at[0]), STRAIT_FOUR(s.at[1]), STRAIT_FOUR(s.at[2]), STRAIT_FOUR(s.at[3]), \
      STRAIT_FOUR(s.at[4]), STRAIT_FOUR(s.at[5]), STRAIT_FOUR(s.at[6]), STRAIT_FOUR(s.at[7])

// sums += a times the panel's columns (or rows) 16 step to 16 step + 15.
template <Over kOver>
STRAIT_DEVICE void multiply(Accumulator& sums, const Fragment& a, Shared panel, int step) {
  constexpr bool kRows = kOver == Over::kRows;
  asm volatile(STRAIT_WGMMA("k16.f32.bf16.bf16") "{%32,%33,%34,%35}, %36, 1, 1, 1, %37;"
               : STRAIT_SUMS(sums)
               : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]),
                 "l"(describe(panel) + step * (kRows ? kPanelRowBytes : 2)), "n"(kRows ? 1 : 0));
}

// sums += left right'
STRAIT_DEVICE void multiply_panels(Accumulator& sums, Shared left, Shared right) {
#pragma unroll
  for (int step = 0; step < kPanelSteps; ++step) {
    asm volatile(STRAIT_WGMMA("k16.f32.bf16.bf16") "%32, %33, 1, 1, 1, 0, 0;"
                 : STRAIT_SUMS(sums)
                 : "l"(describe(left) + 2 * step), "l"(describe(right) + 2 * step));
  }
}

// sums += a times rows 16 step to 16 step + 15 of four panels, in one instruction.
STRAIT_DEVICE void multiply_rows(Accumulator (&sums)[4], const Fragment& a, Shared panels,
                                 int step) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n256k16.f32.bf16.bf16 {" STRAIT_FIRST_128
               "}, {%128,%129,%130,%131}, %132, 1, 1, 1, 1;"
               : STRAIT_SUMS(sums[0]), STRAIT_SUMS(sums[1]), STRAIT_SUMS(sums[2]),
                 STRAIT_SUMS(sums[3])
               : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]),
                 "l"(describe(panels) + step * kPanelRowBytes));
}

#else

STRAIT_DEVICE void begin_products() {}
STRAIT_DEVICE void end_products() {}
template <int kPending = 0>
STRAIT_DEVICE void await_products() {}

template <Over kOver>
STRAIT_DEVICE void multiply(Accumulator& sums, const Fragment& a, Shared panel, int step) {
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    const Fragment b =
        kOver == Over::kRows ? load_down<true>(panel, step, j) : load_across(panel, j, step);
    mma(sums.at[2 * j], a, b.at[0], b.at[1]);
    mma(sums.at[2 * j + 1], a, b.at[2], b.at[3]);
  }
}

STRAIT_DEVICE void multiply_panels(Accumulator& sums, Shared left, Shared right) {
#pragma unroll
  for (int step = 0; step < kPanelSteps; ++step) {
    multiply<Over::kColumns>(sums, load_down(left, threadIdx.x / kWarp % 4, step), right, step);
  }
}

#endif

template <int kPanels>
STRAIT_DEVICE void multiply_rows(Accumulator (&sums)[kPanels], const Fragment& a, Shared panels,
                                 int step) {
#pragma unroll
  for (int i = 0; i < kPanels; ++i)
    multiply<Over::kRows>(sums[i], a, panels + i * kPanelBytes, step);
}

// A warp's 16 x 64 left operand.
struct Strip {
  Fragment at[kPanelSteps];

  Strip() = default;

  STRAIT_DEVICE explicit Strip(const Accumulator& sums) {
#pragma unroll
    for (int step = 0; step < kPanelSteps; ++step) at[step] = sums.fragment(step);
    settle();
  }

  // Keeps the compiler from finishing the operand after begin_products().
  STRAIT_DEVICE void settle() {
#pragma unroll
    for (Fragment& f : at) {
      asm volatile("" : "+r"(f.at[0]), "+r"(f.at[1]), "+r"(f.at[2]), "+r"(f.at[3]));
    }
  }
};

template <Over kOver>
STRAIT_DEVICE void multiply(Accumulator& sums, const Strip& a, Shared panel) {
#pragma unroll
  for (int step = 0; step < kPanelSteps; ++step) multiply<kOver>(sums, a.at[step], panel, step);
}

template <int kCount>
STRAIT_DEVICE void settle(Accumulator (&sums)[kCount]) {
#pragma unroll
  for (Accumulator& each : sums) settle(each);
}

// Runs products() on these sums, and meanwhile() while they are in flight.
template <class Products, class Meanwhile, class... Sums>
STRAIT_DEVICE void run_products(Products products, Meanwhile meanwhile, Sums&... sums) {
  (settle(sums), ...);
  begin_products();
  products();
  end_products();
  meanwhile();
  await_products();
  (settle(sums), ...);
}

struct Idle {
  STRAIT_DEVICE void operator()() const {}
};

}  // namespace strait::cuda
