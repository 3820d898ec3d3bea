#include <cmath>

#include <quern/core/raw.h>
#include <quern/nn/models/kv_cache.h>
#include <quern/nn/models/rotary.h>

namespace quern::nn {

Tensor RotaryTable::angles(const Tensor& x, const Context& context) {
  const int64_t past = context.cache != nullptr ? context.cache->length() : 0;
  const Tensor table = first(past + x.size(1), x.device());
  return context.positions ? take_rows(table, context.table_rows()) : raw::slice(table, 0, past, table.size(0));
}

Tensor RotaryTable::first(int64_t positions, Device device) {
  if (!table_ || table_.size(0) < positions) {
    // Doubling keeps generation, whose sequence grows by one, from making a table for every token.
    const int64_t rows = std::max(positions, table_ ? 2 * table_.size(0) : 0);
    std::vector<float> values;
    for (int64_t position = 0; position < rows; ++position) {
      // The angle is rounded to f32 first, as it is in transformers.
      const auto at = static_cast<float>(position);
      for (const float rate : config_.frequencies) values.push_back(config_.amplitude * std::cos(at * rate));
      for (const float rate : config_.frequencies) values.push_back(config_.amplitude * std::sin(at * rate));
    }
    table_ = Tensor::from(values, {rows, 2 * std::ssize(config_.frequencies)}, device);
  }
  return raw::slice(table_, 0, 0, positions);
}

}  // namespace quern::nn
