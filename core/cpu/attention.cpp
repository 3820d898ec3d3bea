// Works on one head of one document, and on one block of its query rows at a time, so memory grows linearly with the
// sequence. A causal block is multiplied only with the keys that its last row sees.
#include <algorithm>
#include <limits>
#include <vector>

#include <quern/core/cpu/floats.h>
#include <quern/core/cpu/gemm.h>
#include <quern/core/cpu/rows.h>
#include <quern/core/kernels/attention.h>

namespace quern::cpu {
namespace {

constexpr int64_t block_rows = 32;
static_assert(block_rows % lanes == 0, "padding must stay within a block's keys");

/// The tokens [first, first + length) of one sample.
struct Document {
  int64_t sample = 0;
  int64_t first = 0;
  int64_t length = 0;
};

/// Without `starts`, the sample is one document.
template <class Visit>
void for_each_document(const In& starts, int64_t sample, int64_t seq, Visit visit) {
  for (int64_t end = seq; end > 0;) {
    const int64_t first = starts ? starts.data<int32_t>()[sample * seq + end - 1] : 0;
    visit(Document{.sample = sample, .first = first, .length = end - first});
    end = first;
  }
}

/// One head of a [batch, seq, heads, dim] tensor.
template <class Byte>
auto head_of(const Floats<Byte>& x, const Document& document, int64_t head) {
  const Shape& strides = x.view().strides;
  return Matrix{x.data() + document.sample * strides[0] + document.first * strides[1] + head * strides[2],
                document.length, x.view().shape[3], strides[1]};
}

void set_product(const Matrix<const float>& a, const Matrix<const float>& b, const Matrix<float>& y) {
  set_zero(y);
  add_product(a, b, y);
}

void multiply(float* x, const float* factors, int64_t count) {
  for (int64_t i = 0; i < count; ++i) x[i] *= factors[i];
}

/// The query rows [first, first + rows) of one head, against its first `keys` keys.
struct Block {
  int64_t first = 0;
  int64_t rows = 0;
  int64_t keys = 0;
};

/// One query head, and the scratch memory for its blocks.
class Head {
 public:
  Head(const AttentionSpec& spec, const In& step, const Document& document, int64_t head, const FloatInput& q,
       const FloatInput& k, const FloatInput& v)
      : spec_(spec),
        step_(step),
        seq_(document.length),
        sample_length_(q.view().shape[1]),
        first_key_(document.first),
        first_row_((document.sample * q.view().shape[2] + head) * sample_length_ + document.first),
        q_(head_of(q, document, head)),
        k_(head_of(k, document, head * k.view().shape[2] / q.view().shape[2])),
        v_(head_of(v, document, head * k.view().shape[2] / q.view().shape[2])),
        scores_(std::min(block_rows, seq_) * seq_),
        factors_(drops() ? seq_ : 0) {}

  void forward(const Matrix<float>& y, float* stats) {
    for (int64_t first = 0; first < seq_; first += block_rows) {
      const Block block = block_at(first);
      const Matrix<float> p = scores(block);
      for (int64_t row = 0; row < block.rows; ++row) {
        const int64_t seen = padded(first + row);
        const LogSumExp total = softmax_row(p.row(row), p.row(row), seen);
        stats[first_row_ + first + row] = total.largest + total.log_sum;
        if (drops()) multiply(p.row(row), factors(first + row), seen);
      }
      set_product(p.as_const(), v_.slice_rows(0, block.keys), y.slice_rows(first, block.rows));
    }
  }

  /// Sets dq, and adds to dk and dv.
  void backward(const float* stats, const Matrix<const float>& dy, const Matrix<float>& dq, const Matrix<float>& dk,
                const Matrix<float>& dv) {
    std::vector<float> score_grads(scores_.size());
    for (int64_t first = 0; first < seq_; first += block_rows) {
      const Block block = block_at(first);
      const Matrix<const float> incoming = dy.slice_rows(first, block.rows);
      const Matrix<float> p = scores(block);
      const Matrix<float> ds{score_grads.data(), block.rows, block.keys, block.keys};
      set_product(incoming, v_.slice_rows(0, block.keys).transposed(), ds);
      for (int64_t row = 0; row < block.rows; ++row) {
        backward_row(first + row, stats[first_row_ + first + row], p.row(row), ds.row(row));
        std::fill(ds.row(row) + padded(first + row), ds.row(row) + block.keys, 0.F);
      }
      add_product(p.as_const().transposed(), incoming, dv.slice_rows(0, block.keys));
      add_product(ds.as_const().transposed(), q_.slice_rows(first, block.rows), dk.slice_rows(0, block.keys));
      set_product(ds.as_const(), k_.slice_rows(0, block.keys), dq.slice_rows(first, block.rows));
    }
  }

 private:
  bool drops() const { return spec_.dropout.probability > 0; }
  int64_t visible(int64_t row) const { return spec_.causal ? row + 1 : seq_; }
  /// Rows take in a few masked keys, because a loop's scalar end costs more than a whole vector.
  int64_t padded(int64_t row) const { return std::min(round_up(visible(row), lanes), seq_); }

  Block block_at(int64_t first) const {
    const int64_t rows = std::min(block_rows, seq_ - first);
    return {.first = first, .rows = rows, .keys = visible(first + rows - 1)};
  }

  /// Scaled. Masked ones are -inf in the padding, which softmax turns to 0, and 0 beyond it.
  Matrix<float> scores(const Block& block) {
    const Matrix<float> s{scores_.data(), block.rows, block.keys, block.keys};
    set_product(q_.slice_rows(block.first, block.rows), k_.slice_rows(0, block.keys).transposed(), s);
    const float scale = spec_.scale;
    for (int64_t row = 0; row < block.rows; ++row) {
      float* values = s.row(row);
      const int64_t seen = visible(block.first + row);
      const int64_t end = padded(block.first + row);
      for (int64_t i = 0; i < end; ++i) values[i] *= scale;
      std::fill(values + seen, values + end, -std::numeric_limits<float>::infinity());
      std::fill(values + end, values + block.keys, 0.F);
    }
    return s;
  }

  const float* factors(int64_t row) {
    dropout_factors(spec_.dropout, step_, (first_row_ + row) * sample_length_ + first_key_, padded(row),
                    factors_.data());
    return factors_.data();
  }

  /// Turns scores into the probabilities that forward applied, and their gradient into that of the unscaled scores.
  void backward_row(int64_t row, float log_sum_exp, float* p, float* grad) {
    const int64_t seen = padded(row);
#pragma omp simd
    for (int64_t i = 0; i < seen; ++i) p[i] = math::exp(p[i] - log_sum_exp);
    const float* kept = drops() ? factors(row) : nullptr;
    if (kept != nullptr) multiply(grad, kept, seen);
    softmax_backward_row(p, grad, grad, seen, spec_.scale);
    if (kept != nullptr) multiply(p, kept, seen);
  }

  AttentionSpec spec_;
  In step_;
  int64_t seq_;
  int64_t sample_length_;
  int64_t first_key_;  ///< in the sample
  int64_t first_row_;  ///< among the rows of all heads
  Matrix<const float> q_;
  Matrix<const float> k_;
  Matrix<const float> v_;
  std::vector<float> scores_;
  std::vector<float> factors_;
};

}  // namespace

void find_documents(In positions, Out starts) {
  const int64_t seq = starts.shape[1];
  for (int64_t row = 0; row < starts.numel(); row += seq) {
    int32_t latest = 0;
    for (int32_t i = 0; i < seq; ++i) {
      if (starts_document(positions.data<int32_t>() + row, i)) latest = i;
      starts.data<int32_t>()[row + i] = latest;
    }
  }
}

void attention(AttentionSpec spec, In step, In starts, In q, In k, In v, Out y, Out stats) {
  const FloatInput queries(q);
  const FloatInput keys(k);
  const FloatInput values(v);
  const FloatOutput output(y);
  const int64_t heads = q.shape[2];
  parallel_for(q.shape[0] * heads, q.shape[1] * q.shape[1] * 4, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const int64_t head = i % heads;
      for_each_document(starts, i / heads, q.shape[1], [&](const Document& document) {
        Head(spec, step, document, head, queries, keys, values)
            .forward(head_of(output, document, head), stats.data<float>());
      });
    }
  });
  output.store();
}

// A whole row of probabilities is at hand, which gives softmax's backward more exactly than the rounded y would.
void attention_backward(AttentionSpec spec, In step, In starts, In q, In k, In v, In /*y*/, In stats, In dy, Out dq,
                        Out dk, Out dv) {
  const FloatInput queries(q);
  const FloatInput keys(k);
  const FloatInput values(v);
  const FloatInput incoming(dy);
  const FloatOutput query_grads(dq);
  const FloatOutput key_grads(dk);
  const FloatOutput value_grads(dv);
  const int64_t heads = q.shape[2];
  const int64_t key_heads = k.shape[2];
  const int64_t group = heads / key_heads;
  // One thread takes all the query heads that add to one key head.
  parallel_for(q.shape[0] * key_heads, group * q.shape[1] * q.shape[1] * 4, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const int64_t key_head = i % key_heads;
      for_each_document(starts, i / key_heads, q.shape[1], [&](const Document& document) {
        const Matrix<float> key_grad = head_of(key_grads, document, key_head);
        const Matrix<float> value_grad = head_of(value_grads, document, key_head);
        set_zero(key_grad);
        set_zero(value_grad);
        for (int64_t head = key_head * group; head < (key_head + 1) * group; ++head) {
          Head(spec, step, document, head, queries, keys, values)
              .backward(stats.data<float>(), head_of(incoming, document, head), head_of(query_grads, document, head),
                        key_grad, value_grad);
        }
      });
    }
  });
  query_grads.store();
  key_grads.store();
  value_grads.store();
}

}  // namespace quern::cpu
