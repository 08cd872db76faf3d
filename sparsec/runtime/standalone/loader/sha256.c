/* SHA-256 (FIPS 180-4). Loading hashes all the weights, so it uses the processor's instructions where there are any. */
#include "loader.h"

#include <stdio.h>
#include <string.h>

static const uint32_t ROUND_CONSTANTS[64] = {
    0x428a2f98, 0x71374491, 0xb5c0fbcf, 0xe9b5dba5, 0x3956c25b, 0x59f111f1, 0x923f82a4, 0xab1c5ed5,
    0xd807aa98, 0x12835b01, 0x243185be, 0x550c7dc3, 0x72be5d74, 0x80deb1fe, 0x9bdc06a7, 0xc19bf174,
    0xe49b69c1, 0xefbe4786, 0x0fc19dc6, 0x240ca1cc, 0x2de92c6f, 0x4a7484aa, 0x5cb0a9dc, 0x76f988da,
    0x983e5152, 0xa831c66d, 0xb00327c8, 0xbf597fc7, 0xc6e00bf3, 0xd5a79147, 0x06ca6351, 0x14292967,
    0x27b70a85, 0x2e1b2138, 0x4d2c6dfc, 0x53380d13, 0x650a7354, 0x766a0abb, 0x81c2c92e, 0x92722c85,
    0xa2bfe8a1, 0xa81a664b, 0xc24b8b70, 0xc76c51a3, 0xd192e819, 0xd6990624, 0xf40e3585, 0x106aa070,
    0x19a4c116, 0x1e376c08, 0x2748774c, 0x34b0bcb5, 0x391c0cb3, 0x4ed8aa4a, 0x5b9cca4f, 0x682e6ff3,
    0x748f82ee, 0x78a5636f, 0x84c87814, 0x8cc70208, 0x90befffa, 0xa4506ceb, 0xbef9a3f7, 0xc67178f2,
};

static uint32_t rotate(uint32_t word, int bits) { return word >> bits | word << (32 - bits); }

static void compress_plainly(uint32_t state[8], const uint8_t* block) {
  uint32_t w[64], v[8];
  memcpy(w, block, SHA256_BLOCK);
  for (int t = 0; t < 16; t++) w[t] = __builtin_bswap32(w[t]);
  for (int t = 16; t < 64; t++) {
    uint32_t far = w[t - 15], near = w[t - 2];
    w[t] = w[t - 16] + (rotate(far, 7) ^ rotate(far, 18) ^ far >> 3) + w[t - 7] +
           (rotate(near, 17) ^ rotate(near, 19) ^ near >> 10);
  }
  memcpy(v, state, sizeof v);
#pragma GCC unroll 64
  for (int t = 0; t < 64; t++) { /* the variables stay in place, and their roles move round */
    uint32_t a = v[-t & 7], b = v[(1 - t) & 7], c = v[(2 - t) & 7];
    uint32_t e = v[(4 - t) & 7], f = v[(5 - t) & 7], g = v[(6 - t) & 7];
    uint32_t sum = v[(7 - t) & 7] + (rotate(e, 6) ^ rotate(e, 11) ^ rotate(e, 25)) + (g ^ (e & (f ^ g))) +
                   ROUND_CONSTANTS[t] + w[t];
    v[(3 - t) & 7] += sum;
    v[(7 - t) & 7] = sum + (rotate(a, 2) ^ rotate(a, 13) ^ rotate(a, 22)) + ((a & b) | (c & (a | b)));
  }
  for (int at = 0; at < 8; at++) state[at] += v[at];
}

#if defined(__x86_64__)
#include <immintrin.h>
static const char FEATURE[] = "sha_ni";

__attribute__((target("sha,sse4.1"))) static void compress_natively(uint32_t s[8], const uint8_t* block) {
  const __m128i big_endian = _mm_setr_epi8(3, 2, 1, 0, 7, 6, 5, 4, 11, 10, 9, 8, 15, 14, 13, 12);
  __m128i abef = _mm_set_epi32(s[0], s[1], s[4], s[5]), cdgh = _mm_set_epi32(s[2], s[3], s[6], s[7]), w[16];
#pragma GCC unroll 16
  for (int t = 0; t < 16; t++) {
    if (t < 4) {
      w[t] = _mm_shuffle_epi8(_mm_loadu_si128((const __m128i*)block + t), big_endian);
    } else {
      __m128i partial = _mm_add_epi32(_mm_sha256msg1_epu32(w[t - 4], w[t - 3]), _mm_alignr_epi8(w[t - 1], w[t - 2], 4));
      w[t] = _mm_sha256msg2_epu32(partial, w[t - 1]);
    }
    __m128i words = _mm_add_epi32(w[t], _mm_loadu_si128((const __m128i*)ROUND_CONSTANTS + t));
    cdgh = _mm_sha256rnds2_epu32(cdgh, abef, words);
    abef = _mm_sha256rnds2_epu32(abef, cdgh, _mm_srli_si128(words, 8));
  }
  __m128i* halves = (__m128i*)s;
  __m128i abcd = _mm_shuffle_epi32(_mm_unpackhi_epi64(cdgh, abef), 0x1B);
  __m128i efgh = _mm_shuffle_epi32(_mm_unpacklo_epi64(cdgh, abef), 0x1B);
  _mm_storeu_si128(halves, _mm_add_epi32(_mm_loadu_si128(halves), abcd));
  _mm_storeu_si128(halves + 1, _mm_add_epi32(_mm_loadu_si128(halves + 1), efgh));
}
#else
#include <arm_neon.h>
static const char FEATURE[] = "sha2";

__attribute__((target("+crypto"))) static void compress_natively(uint32_t s[8], const uint8_t* block) {
  uint32x4_t abcd = vld1q_u32(s), efgh = vld1q_u32(s + 4), w[16];
#pragma GCC unroll 16
  for (int t = 0; t < 16; t++) {
    w[t] = t < 4 ? vreinterpretq_u32_u8(vrev32q_u8(vld1q_u8(block + 16 * t)))
                 : vsha256su1q_u32(vsha256su0q_u32(w[t - 4], w[t - 3]), w[t - 2], w[t - 1]);
    uint32x4_t words = vaddq_u32(w[t], vld1q_u32(ROUND_CONSTANTS + 4 * t)), before = abcd;
    abcd = vsha256hq_u32(abcd, efgh, words);
    efgh = vsha256h2q_u32(efgh, before, words);
  }
  vst1q_u32(s, vaddq_u32(vld1q_u32(s), abcd));
  vst1q_u32(s + 4, vaddq_u32(vld1q_u32(s + 4), efgh));
}
#endif

Sha256 sha256_start(void) {
  return (Sha256){
      .state = {0x6a09e667, 0xbb67ae85, 0x3c6ef372, 0xa54ff53a, 0x510e527f, 0x9b05688c, 0x1f83d9ab, 0x5be0cd19},
      .compress = has_feature(FEATURE) ? compress_natively : compress_plainly,
  };
}

void sha256_add(Sha256* hash, const void* data, size_t bytes) {
  for (size_t at = 0; at < bytes; at += SHA256_BLOCK) hash->compress(hash->state, (const uint8_t*)data + at);
  hash->bytes += bytes;
}

void sha256_finish(Sha256* hash, const void* data, size_t bytes, char digits[SHA256_DIGITS + 1]) {
  size_t left = bytes % SHA256_BLOCK;
  sha256_add(hash, data, bytes - left);
  uint64_t bits = __builtin_bswap64(8 * (hash->bytes + left));
  uint8_t ending[2 * SHA256_BLOCK] = {0};
  size_t length = left + 1 + sizeof bits > SHA256_BLOCK ? sizeof ending : SHA256_BLOCK;
  memcpy(ending, (const uint8_t*)data + bytes - left, left);
  ending[left] = 0x80;
  memcpy(ending + length - sizeof bits, &bits, sizeof bits);
  sha256_add(hash, ending, length);
  for (int at = 0; at < 8; at++) snprintf(digits + 8 * at, 9, "%08x", hash->state[at]);
}
