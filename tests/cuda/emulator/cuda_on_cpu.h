// What CUDA source needs to compile with g++. The .cc files implement the emu_* and ptx_* functions.
#pragma once
#include <stdint.h>

struct dim3 { unsigned x, y, z; };
struct Operand { void* target; uint64_t bits; };  // of a PTX instruction; only a result has a target
enum Shuffle { kIndex, kXor, kUp };

extern "C" {
dim3 emu_index(int which) __attribute__((const));
void* emu_static_shared(int id, unsigned bytes);
void* emu_dynamic_shared(unsigned alignment);
uint64_t __cvta_generic_to_shared(const void* pointer);
void __syncthreads();
void __syncwarp();
void __threadfence();
unsigned atomicInc(unsigned* counter, unsigned last);
uint64_t emu_shuffle(unsigned mask, uint64_t bits, Shuffle kind, int operand);
float emu_widen(unsigned short bits);
unsigned short emu_narrow(float value);
}

#ifndef EMULATOR_ITSELF
#define __global__
#define __device__
#define __host__
#define __launch_bounds__(...)
#define __forceinline__ __attribute__((noinline, no_sanitize("thread"), unused))
#define alignas(n) __attribute__((aligned(n)))  // TVM puts it where g++ takes only an attribute
#define threadIdx emu_index(0)
#define blockIdx emu_index(1)
#define uint unsigned
#define ushort unsigned short
#define uchar unsigned char
#define CUDART_INF_F __builtin_inff()
#define CUDART_NAN_F __builtin_nanf("")
#define CUDART_INF __builtin_inf()
#define CUDART_NAN __builtin_nan("")
#define EMU_INLINE static inline __attribute__((always_inline))

#define EMU_VECTORS(name, T)                                                       \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };                               \
  struct alignas(sizeof(T) < 8 ? 4 * sizeof(T) : 16) name##4 { T x, y, z, w; };    \
  EMU_INLINE name##2 make_##name##2(T x, T y) { return {x, y}; }                   \
  EMU_INLINE name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
EMU_VECTORS(float, float) EMU_VECTORS(int, int) EMU_VECTORS(uint, unsigned) EMU_VECTORS(longlong, long long)

#define EMU_UNARY(name) extern "C" float name##f(float); extern "C" double name(double);
#define EMU_BINARY(name) extern "C" float name##f(float, float); extern "C" double name(double, double);
EMU_UNARY(exp) EMU_UNARY(exp2) EMU_UNARY(log) EMU_UNARY(log2) EMU_UNARY(log1p) EMU_UNARY(sqrt) EMU_UNARY(erf)
EMU_UNARY(tanh) EMU_UNARY(fabs) EMU_UNARY(floor) EMU_UNARY(ceil) EMU_UNARY(round) EMU_UNARY(nearbyint) EMU_UNARY(trunc)
EMU_UNARY(sin) EMU_UNARY(cos) EMU_UNARY(tan) EMU_UNARY(asin) EMU_UNARY(acos) EMU_UNARY(atan) EMU_UNARY(sinh)
EMU_UNARY(expm1) EMU_UNARY(cosh) EMU_UNARY(asinh) EMU_UNARY(acosh) EMU_UNARY(atanh) EMU_BINARY(pow) EMU_BINARY(fmod)
EMU_INLINE float rsqrtf(float value) { return 1 / sqrtf(value); }

template <class To, class From> EMU_INLINE To emu_bits(From from) {
  To to{};
  __builtin_memcpy(&to, &from, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
  return to;
}
EMU_INLINE float __uint_as_float(unsigned bits) { return emu_bits<float>(bits); }
EMU_INLINE unsigned __float_as_uint(float value) { return emu_bits<unsigned>(value); }
EMU_INLINE unsigned __byte_perm(unsigned low, unsigned high, unsigned choice) {
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= ((uint64_t(high) << 32 | low) >> 8 * (choice >> 4 * i & 7) & 255) << 8 * i;
  return result;
}
EMU_INLINE int __popc(unsigned bits) { return __builtin_popcount(bits); }
template <class T> EMU_INLINE Operand emu_in(T value) { return {nullptr, emu_bits<uint64_t>(value)}; }
template <class T> EMU_INLINE Operand emu_out(T& value) { return {&value, 0}; }

#define EMU_SHUFFLE(name, kind)                                                              \
  template <class T> EMU_INLINE T name(unsigned mask, T value, int operand) {                 \
    return emu_bits<T>(emu_shuffle(mask, emu_bits<uint64_t>(value), kind, operand));          \
  }
EMU_SHUFFLE(__shfl_sync, kIndex) EMU_SHUFFLE(__shfl_xor_sync, kXor) EMU_SHUFFLE(__shfl_up_sync, kUp)

// One thread runs at a time, so any update is atomic.
template <class T> __forceinline__ T atomicCAS(T* at, T expected, T value) {
  T old = *at;
  if (old == expected) *at = value;
  return old;
}

struct half {
  unsigned short bits;
  half() = default;
  half(float value) : bits(emu_narrow(value)) {}
  operator float() const { return emu_widen(bits); }
};
EMU_INLINE half __float2half_rn(float value) { return value; }

// Calls a kernel with its arguments as cuLaunchKernel gets them.
template <int... I> struct EmuPositions {
  template <class... A> __forceinline__ static void call(void (*kernel)(A...), void** arguments) {
    kernel(*static_cast<A*>(arguments[I])...);
  }
};
template <class... A> static inline void emu_call(void (*kernel)(A...), void** arguments) {
  EmuPositions<__integer_pack(sizeof...(A))...>::call(kernel, arguments);
}
template <class... A> constexpr int emu_count(void (*)(A...)) { return sizeof...(A); }
#define EMULATE(kernel)                                                            \
  extern "C" void kernel##_thread(void** arguments) { emu_call(kernel, arguments); } \
  extern "C" const int kernel##_arguments = emu_count(kernel);
#endif
