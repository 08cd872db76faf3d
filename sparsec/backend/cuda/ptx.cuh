// The PTX instructions that sparsec's kernels call. Pointers named d, a and b point at registers.
// A module's source takes only the paragraphs that it uses.
#define SPARSEC_INLINE static __device__ __forceinline__

// CUDA's own max and min drop a NaN, where ONNX passes it on.
SPARSEC_INLINE float sparsec_max(float a, float b) {
  float d;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(d) : "f"(a), "f"(b));
  return d;
}
SPARSEC_INLINE float sparsec_min(float a, float b) {
  float d;
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(d) : "f"(a), "f"(b));
  return d;
}
template <class A, class B> SPARSEC_INLINE auto sparsec_max(A a, B b) { return a > b || a != a ? a : b; }
template <class A, class B> SPARSEC_INLINE auto sparsec_min(A a, B b) { return a < b || a != a ? a : b; }
#define max sparsec_max
#define min sparsec_min

SPARSEC_INLINE float sparsec_widen(unsigned bits) {
  float d;
  asm("cvt.f32.f16 %0, %1;" : "=f"(d) : "h"((unsigned short)bits));
  return d;
}

SPARSEC_INLINE unsigned sparsec_narrow(float low, float high) {
  unsigned d;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(d) : "f"(high), "f"(low));
  return d;
}

SPARSEC_INLINE unsigned sparsec_subtract_halves(unsigned a, unsigned b) {
  unsigned d;
  asm("sub.rn.f16x2 %0, %1, %2;" : "=r"(d) : "r"(a), "r"(b));
  return d;
}

SPARSEC_INLINE unsigned sparsec_multiply_halves(unsigned a, unsigned b) {
  unsigned d;
  asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(d) : "r"(a), "r"(b));
  return d;
}

// Keeps a call's first refusal of a value, for the host to raise.
SPARSEC_INLINE void sparsec_report(int64_t* refusal, int message, int64_t value) {
  if (atomicCAS((unsigned long long*)refusal, 0ull, (unsigned long long)message) == 0) refusal[1] = value;
}

// Gives the count before this one. The last of `total` calls leaves the counter at zero.
SPARSEC_INLINE int sparsec_count(unsigned* counter, int total) { return atomicInc(counter, total - 1); }

// After this, the thread sees what the first `count` arrivals wrote before their fences.
SPARSEC_INLINE void sparsec_await(const unsigned* counter, int count) {
  int seen;
  do {
    asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(seen) : "l"(counter) : "memory");
  } while (seen < count);
}

SPARSEC_INLINE unsigned sparsec_shared_address(const void* pointer) {
  return (unsigned)__cvta_generic_to_shared(pointer);
}

// Reads `bytes`, which is 16 or 0, and writes 16, the rest as zeros.
SPARSEC_INLINE void sparsec_copy(unsigned to, const void* from, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" : : "r"(to), "l"(from), "r"(bytes) : "memory");
}

SPARSEC_INLINE unsigned sparsec_load_shared8(unsigned at) {
  unsigned d;
  asm volatile("ld.shared.u8 %0, [%1];" : "=r"(d) : "r"(at) : "memory");
  return d;
}

SPARSEC_INLINE unsigned sparsec_load_shared16(unsigned at) {
  unsigned d;
  asm volatile("ld.shared.u16 %0, [%1];" : "=r"(d) : "r"(at) : "memory");
  return d;
}

SPARSEC_INLINE unsigned sparsec_load_shared32(unsigned at) {
  unsigned d;
  asm volatile("ld.shared.u32 %0, [%1];" : "=r"(d) : "r"(at) : "memory");
  return d;
}

SPARSEC_INLINE void sparsec_copy_commit() { asm volatile("cp.async.commit_group;" : : : "memory"); }

template <int pending> SPARSEC_INLINE void sparsec_copy_wait() {
  asm volatile("cp.async.wait_group %0;" : : "n"(pending) : "memory");
}

SPARSEC_INLINE void sparsec_load_matrices(unsigned* d, const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
      : "=r"(d[0]), "=r"(d[1]), "=r"(d[2]), "=r"(d[3]) : "r"(sparsec_shared_address(row)) : "memory");
}

SPARSEC_INLINE void sparsec_load_transposed(unsigned* d, const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
      : "=r"(d[0]), "=r"(d[1]), "=r"(d[2]), "=r"(d[3]) : "r"(sparsec_shared_address(row)) : "memory");
}

SPARSEC_INLINE void sparsec_mma_f16(float* d, const unsigned* a, const unsigned* b) {
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

SPARSEC_INLINE void sparsec_mma_tf32(float* d, const unsigned* a, const unsigned* b) {
  asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

template <int selector>
SPARSEC_INLINE void sparsec_mma_sparse(float* d, const unsigned* a, const unsigned* b, unsigned metadata) {
  asm volatile("mma.sp::ordered_metadata.sync.aligned.m16n8k32.row.col.f32.f16.f16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9, %10, %11}, {%0, %1, %2, %3}, %12, %13;"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), "r"(b[2]), "r"(b[3]),
        "r"(metadata), "n"(selector));
}

// The rest is for sm_90a alone.
// This makes what this thread wrote to shared memory visible to wgmma.
SPARSEC_INLINE void sparsec_proxy_fence() { asm volatile("fence.proxy.async.shared::cta;" : : : "memory"); }
SPARSEC_INLINE void sparsec_wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" : : : "memory"); }
SPARSEC_INLINE void sparsec_wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" : : : "memory"); }
SPARSEC_INLINE void sparsec_wgmma_wait() { asm volatile("wgmma.wait_group.sync.aligned 0;" : : : "memory"); }

// Keeps the compiler from moving a use of the register across a wgmma fence or wait.
SPARSEC_INLINE void sparsec_pin(float* d) { asm volatile("" : "+f"(d[0]) : : "memory"); }

// Rows of 128 bytes, swizzled (mode 1 in bits 62 and 63), with 1024 bytes from one group of eight to the next.
SPARSEC_INLINE unsigned long long sparsec_descriptor(const void* rows) {
  return (sparsec_shared_address(rows) & 0x3FFFF) >> 4 | 1ull << 16 | (1024ull >> 4) << 32 | 1ull << 62;
}

#define SPARSEC_SUM_NAMES \
  "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, " \
  "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
  "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63}, "
#define SPARSEC_SUMS \
  "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]), "+f"(d[4]), "+f"(d[5]), "+f"(d[6]), "+f"(d[7]), \
  "+f"(d[8]), "+f"(d[9]), "+f"(d[10]), "+f"(d[11]), "+f"(d[12]), "+f"(d[13]), "+f"(d[14]), "+f"(d[15]), \
  "+f"(d[16]), "+f"(d[17]), "+f"(d[18]), "+f"(d[19]), "+f"(d[20]), "+f"(d[21]), "+f"(d[22]), "+f"(d[23]), \
  "+f"(d[24]), "+f"(d[25]), "+f"(d[26]), "+f"(d[27]), "+f"(d[28]), "+f"(d[29]), "+f"(d[30]), "+f"(d[31]), \
  "+f"(d[32]), "+f"(d[33]), "+f"(d[34]), "+f"(d[35]), "+f"(d[36]), "+f"(d[37]), "+f"(d[38]), "+f"(d[39]), \
  "+f"(d[40]), "+f"(d[41]), "+f"(d[42]), "+f"(d[43]), "+f"(d[44]), "+f"(d[45]), "+f"(d[46]), "+f"(d[47]), \
  "+f"(d[48]), "+f"(d[49]), "+f"(d[50]), "+f"(d[51]), "+f"(d[52]), "+f"(d[53]), "+f"(d[54]), "+f"(d[55]), \
  "+f"(d[56]), "+f"(d[57]), "+f"(d[58]), "+f"(d[59]), "+f"(d[60]), "+f"(d[61]), "+f"(d[62]), "+f"(d[63])
SPARSEC_INLINE void sparsec_wgmma_f16(float* d, const unsigned* a, const void* rows) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 "
      SPARSEC_SUM_NAMES "{%64, %65, %66, %67}, %68, 1, 1, 1, 0;"
      : SPARSEC_SUMS : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(sparsec_descriptor(rows)));
}
template <int selector>
SPARSEC_INLINE void sparsec_wgmma_sparse(float* d, const unsigned* a, const void* rows, unsigned metadata) {
  asm volatile("wgmma.mma_async.sp.sync.aligned.m64n128k32.f32.f16.f16 "
      SPARSEC_SUM_NAMES "{%64, %65, %66, %67}, %68, %69, %70, 1, 1, 1, 0;"
      : SPARSEC_SUMS
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(sparsec_descriptor(rows)), "r"(metadata), "n"(selector));
}
