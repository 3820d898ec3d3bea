// Counter-based random numbers (Philox 4x32-10; Salmon et al., 2011). A value depends on its key and its position
// alone, so any rank, microbatch or replay can make just the values that it needs.
#pragma once

#include <array>
#include <cmath>
#include <cstdint>

#include <quern/core/portable.h>

namespace quern {

using RandomBits = std::array<uint32_t, 4>;

QUERN_PORTABLE RandomBits philox(uint64_t key, uint64_t position, uint32_t step = 0) {
  RandomBits c{static_cast<uint32_t>(position), static_cast<uint32_t>(position >> 32U), step, 0};
  auto k0 = static_cast<uint32_t>(key);
  auto k1 = static_cast<uint32_t>(key >> 32U);
  for (int round = 0; round < 10; ++round) {
    const uint64_t p0 = uint64_t{0xD2511F53} * c[0];
    const uint64_t p1 = uint64_t{0xCD9E8D57} * c[2];
    c = {static_cast<uint32_t>(p1 >> 32U) ^ c[1] ^ k0, static_cast<uint32_t>(p1),
         static_cast<uint32_t>(p0 >> 32U) ^ c[3] ^ k1, static_cast<uint32_t>(p0)};
    k0 += 0x9E3779B9;
    k1 += 0xBB67AE85;
  }
  return c;
}

/// A key independent of `key` and of those derived from it with other salts.
QUERN_PORTABLE uint64_t derive_key(uint64_t key, uint64_t salt) {
  const RandomBits bits = philox(key, salt, ~0U);
  return uint64_t{bits[0]} << 32U | bits[1];
}

/// center + spread * (a standard normal value, or one uniform in (-1, 1)).
struct Distribution {
  float center = 0;
  float spread = 0;
  bool normal = true;

  QUERN_PORTABLE float sample(uint64_t key, int64_t position, uint32_t step = 0) const {
    const RandomBits bits = philox(key, position, step);
    const float u = (static_cast<float>(bits[0] >> 9U) + 0.5F) * 0x1p-23F;
    const float v = static_cast<float>(bits[1] >> 8U) * 0x1p-24F;
    return center + spread * (normal ? sqrtf(-2 * logf(u)) * cosf(6.2831853F * v) : 2 * u - 1);
  }
};

/// Which elements dropout keeps. One Philox block decides eight neighbours, with 16 bits each.
struct DropoutMask {
  float probability = 0;  ///< of dropping
  uint64_t key = 0;
  int64_t offset = 0;  ///< the position of the tensor's first element in the whole step's batch

  /// The block that holds `position`, which includes the offset.
  QUERN_PORTABLE RandomBits block(int64_t position, uint32_t step) const { return philox(key, position / 8, step); }
  /// 0 or 1 / (1 - probability), for the element at `position % 8` in its block.
  QUERN_PORTABLE float factor(const RandomBits& bits, int lane) const {
    const uint32_t draw = (bits[lane / 2] >> (lane % 2 == 0 ? 0U : 16U)) & 0xffffU;
    return static_cast<float>(draw) < probability * 65536 ? 0 : 1 / (1 - probability);
  }
};

}  // namespace quern
