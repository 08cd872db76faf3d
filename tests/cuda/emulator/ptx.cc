// The PTX instructions, written from the manual's chapters on matrix fragments. Operands come in the manual's order.
// The manual draws the sparse metadata only as a figure: the layout here is ELayout_64x32 of CUTLASS
// (cute/atom/mma_traits_sm90_gmma_sparse.hpp), and PyTorch's reordering of metadata for mma.sp
// (torch/sparse/_semi_structured_conversions.py) gives the same.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "emulator.h"

using namespace emu;

namespace {
#ifdef __aarch64__
using Half = __fp16;
#else
using Half = _Float16;
#endif

template <class To, class From> To bits_as(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}
float real(const Operand& operand) { return bits_as<float>(operand.bits); }
float& result(const Operand& operand) { return *static_cast<float*>(operand.target); }
float tf32(const Operand& operand) { return bits_as<float>(operand.bits & 0xffffe000); }
// Element i of a fragment of packed fp16 values.
float element(const Operand* registers, int i) { return emu_widen(registers[i / 2].bits >> i % 2 * 16); }

// A lane's groupID and threadID_in_group.
#define FOR_LANES for (int lane = 0, group = 0, member = 0; lane < 32; ++lane, group = lane >> 2, member = lane % 4)

void need_whole_warp(Thread** lanes) {
  for (int i = 0; i < 32; ++i)
    if (!lanes[i]) fault("an .aligned instruction needs all 32 lanes");
}

// The manual leaves the rounding open. This is what Fasi et al. (2021) measured on an A100: the exact products and the
// accumulator are aligned to the largest of them and cut to 25 bits, and their sum is cut to 24.
float truncated_sum(const double* terms, int count) {
  double largest = 0, sum = 0;
  for (int i = 0; i < count; ++i) largest = std::max(largest, std::fabs(terms[i])), sum += terms[i];
  if (!std::isfinite(sum) || largest == 0) return sum;
  const double unit = bits_as<double>(bits_as<uint64_t>(largest) & 0x7ffull << 52) * 0x1p-24, per_unit = 1 / unit;
  int64_t units = 0;
  for (int i = 0; i < count; ++i) units += int64_t(terms[i] * per_unit);
  return bits_as<double>(bits_as<uint64_t>(units * unit) & ~0ull << 29);
}

// Each row of A lists the entries that the hardware multiplies, which it adds in two blocks.
struct Matrices {
  struct { float value; int column; } a[16][16];
  float b[32][128];
  int entries = 16;  // of a row

  void set_a(int row, int entry, float value) { a[row][entry] = {value, entry}; }

  float product(int row, int column, float sum) const {
    for (int first = 0, block = entries / 2; first < entries; first += block) {
      double terms[9] = {sum};
      for (int i = 0; i < block; ++i) terms[1 + i] = double(a[row][first + i].value) * b[a[row][first + i].column][column];
      sum = truncated_sum(terms, 1 + block);
    }
    return sum;
  }

  void read_f16_a(Thread** lanes, int at) {
    FOR_LANES for (int i = 0; i < 8; ++i)
      set_a(group + (i & 2 ? 8 : 0), member * 2 + (i & 1) + (i >= 4 ? 8 : 0), element(lanes[lane]->operands + at, i));
  }

  void read_sparse_a(Thread** lanes, int at, int metadata_at) {
    const uint64_t selector = lanes[0]->operands[metadata_at + 1].bits;
    if (selector > 1) fault("the sparsity selector must be 0 or 1");
    FOR_LANES for (int i = 0; i < 8; i += 2) {
      const int row = group + (i & 2 ? 8 : 0), first = member * 4 + (i >= 4 ? 16 : 0);
      const uint64_t metadata = lanes[group * 4 + selector * 2 + first / 16]->operands[metadata_at].bits;
      const unsigned pair = metadata >> (row / 8 * 16 + first % 16) & 15;
      if ((pair & 3) >= pair >> 2) fault("the two indices of a group must ascend");
      a[row][first / 2] = {element(lanes[lane]->operands + at, i), first + int(pair & 3)};
      a[row][first / 2 + 1] = {element(lanes[lane]->operands + at, i + 1), first + int(pair >> 2)};
    }
  }

  void read_f16_b(Thread** lanes, int at, int elements) {
    FOR_LANES for (int i = 0; i < elements; ++i)
      b[member * 2 + (i & 1) + i / 2 * 8][group] = element(lanes[lane]->operands + at, i);
  }

  // K-major with the 128-byte swizzle, which exchanges address bits 4 to 6 with their XOR with bits 7 to 9.
  void read_shared_b(Thread** lanes, uint64_t descriptor, int depth) {
    if (descriptor >> 62 != 1 || (descriptor >> 49 & 7)) fault("only the 128-byte swizzle at offset 0 is emulated");
    const uint64_t start = (descriptor & 0x3fff) << 4, stride = (descriptor >> 32 & 0x3fff) << 4;
    for (int n = 0; n < 128; ++n)
      for (int k = 0; k < depth; ++k) {
        const uint64_t address = start + n / 8 * stride + n % 8 * 128 + k * 2;
        const char* at = shared_pointer(address ^ (address >> 3 & 0x70));
        access(*lanes[n % 32], at, 2, false);
        if (!is_fenced(at)) fault("wgmma reads shared memory that was written without a proxy fence");
        if (k % 8 == 0) lanes[n % 32]->wgmma_reads.push_back(at);
        b[k][n] = emu_widen(*reinterpret_cast<const unsigned short*>(at));
      }
  }

  void accumulate(Thread** lanes, int c_at) const {
    FOR_LANES for (int i = 0; i < 4; ++i) {
      Operand* operands = lanes[lane]->operands;
      result(operands[i]) = product(group + i / 2 * 8, member * 2 + i % 2, result(operands[c_at + i]));
    }
  }

  // `flags` are scale-d, imm-scale-a, imm-scale-b and imm-trans-b.
  void accumulate_later(Thread** lanes, int flags) const {
    const Operand* flag = lanes[0]->operands + flags;
    if (flag[0].bits != 1 || flag[1].bits != 1 || flag[2].bits != 1 || flag[3].bits) fault("only D += A B is emulated");
    FOR_LANES {
      if (!lanes[lane]->wgmma_fenced) fault("wgmma without a wgmma.fence");
      for (int i = 0; i < 64; ++i) {
        float* to = &result(lanes[lane]->operands[i]);
        float& sum = lanes[lane]->running_sums.try_emplace(to, *to).first->second;
        sum = product(group + (i & 2 ? 8 : 0), i / 4 * 8 + member * 2 + i % 2, sum);
        lanes[lane]->open_products.push_back({to, sum});
      }
    }
  }
};

#define WARP_WIDE(name)                                                                            \
  void name(Thread** lanes);                                                                       \
  extern "C" void ptx_##name(Operand* operands) {                                                  \
    with_warp([](Thread** lanes) { need_whole_warp(lanes), name(lanes); }, operands);              \
  }                                                                                                \
  void name(Thread** lanes)
}  // namespace

WARP_WIDE(mma_sync_aligned_m16n8k16_row_col_f32_f16_f16_f32) {
  Matrices m;
  m.read_f16_a(lanes, 4), m.read_f16_b(lanes, 8, 4), m.accumulate(lanes, 10);
}

WARP_WIDE(mma_sync_aligned_m16n8k8_row_col_f32_tf32_tf32_f32) {
  Matrices m;
  m.entries = 8;
  FOR_LANES {
    const Operand* operands = lanes[lane]->operands;
    for (int i = 0; i < 4; ++i) m.set_a(group + i % 2 * 8, member + i / 2 * 4, tf32(operands[4 + i]));
    for (int i = 0; i < 2; ++i) m.b[member + i * 4][group] = tf32(operands[8 + i]);
  }
  m.accumulate(lanes, 10);
}

WARP_WIDE(mma_sp_ordered_metadata_sync_aligned_m16n8k32_row_col_f32_f16_f16_f32) {
  Matrices m;
  m.read_sparse_a(lanes, 4, 16), m.read_f16_b(lanes, 8, 8), m.accumulate(lanes, 12);
}

// Warp w of a warpgroup holds rows 16w to 16w + 15 of A and D, so each warp can be worked out alone.
WARP_WIDE(wgmma_mma_async_sync_aligned_m64n128k16_f32_f16_f16) {
  Matrices m;
  m.read_f16_a(lanes, 64), m.read_shared_b(lanes, lanes[0]->operands[68].bits, 16), m.accumulate_later(lanes, 69);
}

WARP_WIDE(wgmma_mma_async_sp_sync_aligned_m64n128k32_f32_f16_f16) {
  Matrices m;
  m.read_sparse_a(lanes, 64, 69), m.read_shared_b(lanes, lanes[0]->operands[68].bits, 32);
  m.accumulate_later(lanes, 71);
}

// Lanes 8i to 8i + 7 give the rows of matrix i. Each lane gets one word of row groupID of each matrix.
WARP_WIDE(ldmatrix_sync_aligned_m8n8_x4_shared_b16) {
  FOR_LANES for (int i = 0; i < 4; ++i) {
    const uint64_t row = lanes[i * 8 + group]->operands[4].bits;
    if (row % 16) fault("misaligned ldmatrix");
    const char* word = shared_pointer(row + member * 4);
    access(*lanes[lane], word, 4, false);
    std::memcpy(lanes[lane]->operands[i].target, word, 4);
  }
}

// Transposed, a lane gets column groupID of rows 2t and 2t + 1 of each matrix.
WARP_WIDE(ldmatrix_sync_aligned_m8n8_x4_trans_shared_b16) {
  FOR_LANES for (int i = 0; i < 4; ++i) for (int half = 0; half < 2; ++half) {
    const uint64_t row = lanes[i * 8 + member * 2 + half]->operands[4].bits;
    if (row % 16) fault("misaligned ldmatrix");
    const char* value = shared_pointer(row + group * 2);
    access(*lanes[lane], value, 2, false);
    std::memcpy(static_cast<char*>(lanes[lane]->operands[i].target) + half * 2, value, 2);
  }
}

extern "C" {
float emu_widen(unsigned short bits) {
  static const std::vector<float> table = [] {
    std::vector<float> values;
    for (unsigned i = 0; i < 1 << 16; ++i) values.push_back(bits_as<Half>(i));
    return values;
  }();
  return table[bits];
}
unsigned short emu_narrow(float value) { return bits_as<unsigned short>(Half(value)); }

void ptx_cvt_f32_f16(Operand* o) { result(o[0]) = emu_widen(o[1].bits); }
void ptx_cvt_rn_f16x2_f32(Operand* o) {
  *static_cast<unsigned*>(o[0].target) = unsigned(emu_narrow(real(o[1]))) << 16 | emu_narrow(real(o[2]));
}
#define ON_PAIRS(name, operation)                                                                           \
  void ptx_##name##_f16x2(Operand* o) {                                                                     \
    const auto half = [&](int i) { return emu_narrow(element(o + 1, i) operation element(o + 2, i)); };     \
    *static_cast<unsigned*>(o[0].target) = unsigned(half(1)) << 16 | half(0);                               \
  }
ON_PAIRS(sub_rn, -) ON_PAIRS(mul_rn, *)
void ptx_max_NaN_f32(Operand* o) {
  result(o[0]) = std::isunordered(real(o[1]), real(o[2])) ? NAN : std::fmax(real(o[1]), real(o[2]));
}
void ptx_min_NaN_f32(Operand* o) {
  result(o[0]) = std::isunordered(real(o[1]), real(o[2])) ? NAN : std::fmin(real(o[1]), real(o[2]));
}

#define LOAD_SHARED(width)                                              \
  void ptx_ld_shared_u##width(Operand* o) {                             \
    const char* at = shared_pointer(o[1].bits);                         \
    access(*self, at, width / 8, false);                                \
    *static_cast<unsigned*>(o[0].target) = *reinterpret_cast<const uint##width##_t*>(at); \
  }
LOAD_SHARED(8) LOAD_SHARED(16) LOAD_SHARED(32)

void ptx_cp_async_cg_shared_global(Operand* o) {
  const Copy copy{shared_pointer(o[0].bits), reinterpret_cast<const char*>(o[1].bits), unsigned(o[3].bits)};
  if (o[2].bits != 16 || copy.bytes > 16 || o[0].bits % 16 || o[1].bits % 16) fault("misaligned cp.async");
  if (!is_device(copy.from, copy.bytes)) fault("global read out of bounds");
  begin_copy(copy.to, 16);
  self->open_copies.push_back(copy);
}
void ptx_cp_async_commit_group(Operand*) { self->copies.emplace_back().swap(self->open_copies); }
void ptx_cp_async_wait_group(Operand* o) {
  for (; self->copies.size() > o[0].bits; self->copies.pop_front())
    for (const Copy& copy : self->copies.front()) {
      access(*self, copy.to, 16, true);
      std::memset(copy.to, 0, 16);
      std::memcpy(copy.to, copy.from, copy.bytes);
      self->unfenced.push_back(copy);
    }
}

void ptx_fence_proxy_async_shared_cta(Operand*) {
  for (const Copy& copy : self->unfenced) set_fenced(copy.to, 16);
  self->unfenced.clear();
}
void ptx_wgmma_fence_sync_aligned(Operand*) { self->wgmma_fenced = true; }
void ptx_wgmma_commit_group_sync_aligned(Operand*) {
  self->products.insert(self->products.end(), self->open_products.begin(), self->open_products.end());
  self->open_products.clear();
}
void ptx_wgmma_wait_group_sync_aligned(Operand* o) {
  if (o[0].bits) fault("only wgmma.wait_group 0 is emulated");
  for (const Product& product : self->products) *product.to = product.value;
  for (const char* chunk : self->wgmma_reads) access(*self, chunk, 16, false);
  self->products.clear(), self->running_sums.clear(), self->wgmma_reads.clear();
  self->wgmma_fenced = false;
}
}
