// A pack is a run of neighbouring elements that one thread moves. It takes one wide access when it is whole and
// aligned, and otherwise goes element by element, so odd sizes and offsets need no kernel of their own.
#pragma once

#include <array>
#include <cstdint>
#include <type_traits>

#include <cuda_bf16.h>

#include <quern/core/cuda/context.h>
#include <quern/core/portable.h>
#include <quern/core/view.h>

#define QUERN_DEVICE __device__ __forceinline__

namespace quern::cuda {

constexpr int warp_size = 32;
constexpr int block_size = 256;
constexpr int max_block_size = 1024;
constexpr unsigned whole_warp = 0xffffffffU;

/// The elements in 16 bytes.
template <class T>
constexpr int pack_size = 16 / sizeof(T);

template <int n>
using Floats = std::array<float, n>;

/// Holds the bits as they were loaded. Only converting them waits for memory, so many loads can be in flight.
template <class T, int n = pack_size<T>>
struct Pack {
  static constexpr bool narrow = sizeof(T) == 2;
  static constexpr int word_count = narrow ? n / 2 : n;
  static constexpr int access_bytes = word_count == 2 ? 8 : 16;

  std::array<uint32_t, word_count> words;

  QUERN_DEVICE float operator[](int i) const {
    if constexpr (narrow) {
      return __uint_as_float(i % 2 == 0 ? words[i / 2] << 16U : words[i / 2] & 0xffff0000U);
    } else if constexpr (std::is_same_v<T, float>) {
      return __uint_as_float(words[i]);
    } else {
      return static_cast<float>(static_cast<int32_t>(words[i]));
    }
  }

  QUERN_DEVICE static bool fits(const T* address, int64_t count, int64_t stride = 1) {
    return count >= n && stride == 1 && reinterpret_cast<uintptr_t>(address) % access_bytes == 0;
  }
};

/// The pack of value(0), value(1), ..., rounded to T.
template <class T, int n = pack_size<T>, class F>
QUERN_DEVICE Pack<T, n> make_pack(F value) {
  Pack<T, n> pack;
#pragma unroll
  for (int w = 0; w < Pack<T, n>::word_count; ++w) {
    if constexpr (Pack<T, n>::narrow) {
      const __nv_bfloat162_raw pair = __floats2bfloat162_rn(value(2 * w), value(2 * w + 1));
      memcpy(&pack.words[w], &pair, sizeof(pair));
    } else if constexpr (std::is_same_v<T, float>) {
      pack.words[w] = __float_as_uint(value(w));
    } else {
      pack.words[w] = __float2int_rz(value(w));
    }
  }
  return pack;
}

/// Reads no more than `count` elements, which may be negative. The rest are `padding`.
template <class T, int n = pack_size<T>>
QUERN_DEVICE Pack<T, n> load(const T* from, int64_t count, float padding = 0, int64_t stride = 1) {
  using P = Pack<T, n>;
  P pack = make_pack<T, n>([=](int /*i*/) { return padding; });
  auto& words = pack.words;
  if (P::fits(from, count, stride)) {
    if constexpr (P::access_bytes == 8) {
      const uint2 bits = *reinterpret_cast<const uint2*>(from);
      words[0] = bits.x;
      words[1] = bits.y;
    } else {
#pragma unroll
      for (int w = 0; w < P::word_count; w += 4) {
        const uint4 bits = reinterpret_cast<const uint4*>(from)[w / 4];
        words[w] = bits.x;
        words[w + 1] = bits.y;
        words[w + 2] = bits.z;
        words[w + 3] = bits.w;
      }
    }
  } else if (count > 0) {
    const int present = count < n ? static_cast<int>(count) : n;
#pragma unroll
    for (int i = 0; i < n; ++i) {
      if (i >= present) continue;
      if constexpr (P::narrow) {
        words[i / 2] = __byte_perm(words[i / 2], from[i * stride].bits, i % 2 == 0 ? 0x3254 : 0x5410);
      } else {
        words[i] = reinterpret_cast<const uint32_t*>(from)[i * stride];
      }
    }
  }
  return pack;
}

/// Writes no more than `count` elements, which may be negative.
template <class T, int n>
QUERN_DEVICE void store(T* to, int64_t count, const Pack<T, n>& pack, int64_t stride = 1) {
  using P = Pack<T, n>;
  const auto& words = pack.words;
  if (P::fits(to, count, stride)) {
    // The intrinsic keeps the compiler from splitting the access to share code with the branch below.
    if constexpr (P::access_bytes == 8) {
      __stwb(reinterpret_cast<uint2*>(to), make_uint2(words[0], words[1]));
    } else {
#pragma unroll
      for (int w = 0; w < P::word_count; w += 4) {
        __stwb(reinterpret_cast<uint4*>(to) + w / 4, make_uint4(words[w], words[w + 1], words[w + 2], words[w + 3]));
      }
    }
  } else if (count > 0) {
    const int present = count < n ? static_cast<int>(count) : n;
#pragma unroll
    for (int i = 0; i < n; ++i) {
      if (i >= present) continue;
      if constexpr (P::narrow) {
        to[i * stride].bits = static_cast<uint16_t>(words[i / 2] >> (i % 2 == 0 ? 0U : 16U));
      } else {
        reinterpret_cast<uint32_t*>(to)[i * stride] = words[i];
      }
    }
  }
}

QUERN_DEVICE float load_one(const float* from) { return *from; }
QUERN_DEVICE float load_one(const BFloat16* from) { return __uint_as_float(uint32_t{from->bits} << 16U); }
QUERN_DEVICE void store_one(float* to, float value) { *to = value; }
QUERN_DEVICE void store_one(BFloat16* to, float value) { to->bits = __bfloat16_as_ushort(__float2bfloat16_rn(value)); }

/// Starts a read into L2. It holds no register, which suits kernels that have none to spare.
QUERN_DEVICE void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" : : "l"(__cvta_generic_to_global(address)));
}

/// The thread's place in a grid of `block_size` blocks.
QUERN_DEVICE int64_t thread_index() { return int64_t{blockIdx.x} * block_size + threadIdx.x; }

inline unsigned blocks_for(int64_t items, int64_t per_block = block_size) {
  return static_cast<unsigned>(ceil_div(items, per_block));
}

/// Calls `function` with a float or a BFloat16.
template <class F>
void with_float_type(DType dtype, F function) {
  require(is_floating(dtype), "expected f32 or bf16, but got {}", dtype);
  if (dtype == DType::bf16) return function(BFloat16{});
  function(float{});
}

/// For kernels that only move bits, to which an i32 is as good as a float.
constexpr DType float_of_same_size(DType dtype) { return is_floating(dtype) ? dtype : DType::f32; }

}  // namespace quern::cuda
