// The ops on a recurrent state: a causal convolution, and a scan in token order.
//
// A destination may be the sequence's source, so both work on a copy of what they start from.
#include "activation.h"
#include "heads.h"
#include "paged_kv.h"
#include "scratch.h"
#include "graph.h"
#include "threads.h"

namespace {

constexpr int kMaxConvWidth = 4;  // as in models/config/decoder_config.py
// The columns of a state are independent. A strip of them stays in the first cache for all tokens.
constexpr int kStripVectors = kLanes == 16 ? 4 : 2, kStrip = kStripVectors * kLanes;
constexpr int64_t kTokensAhead = 3;  // a token's rows are too far from the last's for the hardware to foresee

float* state_of(const PagedBatch& b, int64_t block, int64_t head, int64_t layer) {
  return static_cast<float*>(b.pool) + ((block * b.num_kv_heads + head) * b.num_layers + layer) * b.head_size;
}

// log(1 + e^x), through the series of 2 atanh(s) for s up to 1 / 3.
INLINE Vec softplus(Vec x) {
  const Vec small = pow2(-max(x, -x) * kLog2E), s = small / (2 + small);
  Vec series = splat(1.f / 15);
  UNROLL for (float n : {13.f, 11.f, 9.f, 7.f, 5.f, 3.f, 1.f}) series = mul_add(series, s * s, splat(1 / n));
  return max(x, Vec{}) + 2 * s * series;
}

INLINE void prefetch(const float* x, int64_t n) {
  for (int64_t i = 0; i < n; i += 16) __builtin_prefetch(x + i);
}

// What one token does to one value head. Row i of the state decays by decays[i * decay_stride].
struct Token {
  const float *query, *key, *decays;
};

class Strip {
 public:
  Strip(int64_t num_rows, int64_t num_columns, int64_t row_stride, int64_t decay_stride)
      : num_rows_(num_rows), num_columns_(num_columns), row_stride_(row_stride), decay_stride_(decay_stride) {
    thread_local Scratch scratch;
    rows_ = scratch.get<Vec>(num_rows * kStripVectors);
  }

  INLINE Vec load_part(const float* row, int v) const { return load_n(row + v * kLanes, num_columns_ - v * kLanes); }
  INLINE void store_part(float* row, int v, Vec x) const { store_n(row + v * kLanes, x, num_columns_ - v * kLanes); }

  void read(const float* state) {
    for (int64_t i = 0; i < num_rows_; ++i)
      UNROLL for (int v = 0; v < kStripVectors; ++v)
        rows_[i * kStripVectors + v] = state ? load_part(state + i * row_stride_, v) : Vec{};
  }

  void write(float* state) const {
    for (int64_t i = 0; i < num_rows_; ++i)
      UNROLL for (int v = 0; v < kStripVectors; ++v)
        store_part(state + i * row_stride_, v, rows_[i * kStripVectors + v]);
  }

  // One pass over the rows. It can add the outer product of this token's key and `update`, and sum the
  // query's `output`. It can also sum what the next token's key finds in them, once they have decayed.
  template <bool kUpdates, bool kRecalls>
  INLINE void pass(Token now, const Vec* update, Vec* output, Token next, Vec* recalled) {
    Vec added[kStripVectors], outputs[kStripVectors] = {}, found[kStripVectors] = {};
    UNROLL for (int v = 0; v < kStripVectors; ++v) added[v] = kUpdates ? update[v] : Vec{};
    Vec* row = rows_;
    for (int64_t i = 0, at = 0, n = num_rows_, step = decay_stride_; i < n; ++i, at += step, row += kStripVectors) {
      const Vec decay = splat(now.decays[at]), key = splat(now.key[i]), query = splat(now.query[i]);
      const Vec probe = splat(next.key[i]) * splat(next.decays[at]);
      UNROLL for (int v = 0; v < kStripVectors; ++v) {
        Vec x = row[v];
        if constexpr (kUpdates) {
          row[v] = x = mul_add(key, added[v], x * decay);
          outputs[v] = mul_add(query, x, outputs[v]);
        }
        if constexpr (kRecalls) found[v] = mul_add(probe, x, found[v]);
      }
    }
    UNROLL for (int v = 0; v < kStripVectors; ++v) {
      if constexpr (kUpdates) output[v] = outputs[v];
      if constexpr (kRecalls) recalled[v] = found[v];
    }
  }

 private:
  int64_t num_rows_, num_columns_, row_stride_, decay_stride_;
  Vec* rows_;
};

}  // namespace

// A head has n channels. Its window is [width - 1][n], the oldest token first, at `offset` in its state.
EXPORT void causal_conv(const float* x, int64_t token_stride, int64_t head_stride, int64_t n, float* out,
                        const float* weight, const float* bias, int64_t width, Activation activation,
                        int64_t offset, const PagedBatch* batch, int64_t layer, const int32_t* sources,
                        const int32_t* destinations) {
  const PagedBatch& b = *batch;
  const Heads inputs{x, token_stride, head_stride};
  const int64_t num_heads = b.num_kv_heads, num_channels = num_heads * n, window_size = (width - 1) * n;
  thread_local Scratch scratch[2];
  float* taps = scratch[0].get<float>(width * num_channels);
  float* windows = scratch[1].get<float>(b.num_sequences * num_heads * window_size);
  for (int64_t tap = 0; tap < width; ++tap)
    for (int64_t c = 0; c < num_channels; ++c) taps[tap * num_channels + c] = weight[c * width + tap];
  parallel_rows(b.num_sequences * num_heads, window_size, [&](int64_t i) {
    float* window = windows + i * window_size;
    if (const int64_t source = sources[i / num_heads]; source < 0) std::fill_n(window, window_size, 0.f);
    else std::copy_n(state_of(b, source, i % num_heads, layer) + offset, window_size, window);
  });

  parallel_rows(b.query_starts[b.num_sequences], num_channels, [&](int64_t token) {
    const int32_t* start = std::upper_bound(b.query_starts, b.query_starts + b.num_sequences, token) - 1;
    for (int64_t head = 0; head < num_heads; ++head) {
      const float* window = windows + ((start - b.query_starts) * num_heads + head) * window_size;
      const float* rows[kMaxConvWidth];
      for (int64_t tap = 0; tap < width; ++tap) {
        const int64_t seen = token - (width - 1) + tap;
        rows[tap] = seen < *start ? window + (token - *start + tap) * n : inputs.at(seen, head);
      }
      for (int64_t i = 0, c = head * n; i < n; i += kLanes, c += kLanes) {
        Vec sum = bias ? load_n(bias + c, n - i) : Vec{};
        for (int64_t tap = 0; tap < width; ++tap)
          sum = mul_add(load_n(rows[tap] + i, n - i), load_n(taps + tap * num_channels + c, n - i), sum);
        store_n(out + token * num_channels + c, activated(sum, activation), n - i);
      }
      if (destinations[token] < 0) continue;
      float* kept = state_of(b, destinations[token], head, layer) + offset;
      for (int64_t tap = 1; tap < width; ++tap) std::copy_n(rows[tap], n, kept + (tap - 1) * n);
    }
  });
}
CAPTURABLE(causal_conv)

// Gives each row this length.
EXPORT void normalize_rows(const float* x, float* out, int64_t num_rows, int64_t n, double length, double eps) {
  parallel_rows(num_rows, n, [&](int64_t row) {
    const float scale = float(length) / std::sqrt(sum_of_squares(x + row * n, n) + float(eps));
    for (int64_t i = 0; i < n; i += kLanes) store_n(out + row * n + i, load_n(x + row * n + i, n - i) * scale, n - i);
  });
}
CAPTURABLE(normalize_rows)

// The factors that `scan` takes. A head has n steps, and one beta (if any) for each of its value heads.
EXPORT void scan_factors(const float* steps, int64_t step_token_stride, int64_t step_head_stride, const float* betas,
                         int64_t beta_token_stride, int64_t beta_head_stride, const float* log_rates,
                         const float* step_bias, float* decays, float* strengths, int64_t num_tokens,
                         int64_t num_heads, int64_t n, int64_t values_per_head) {
  const Heads all_steps{steps, step_token_stride, step_head_stride}, all_betas{betas, beta_token_stride, beta_head_stride};
  const int64_t width = num_heads * n, num_values = num_heads * values_per_head, run = n / values_per_head;
  thread_local Scratch scratch;
  float* rates = scratch.get<float>(width);
  for (int64_t v = 0; v < num_values; ++v) std::fill_n(rates + v * run, run, -std::exp(log_rates[v]) * kLog2E);
  parallel_rows(num_tokens, 8 * width, [&](int64_t token) {
    float *decay = decays + token * width, *strength = strengths + token * num_values;
    for (int64_t head = 0; head < num_heads; ++head) {
      std::copy_n(all_steps.at(token, head), n, decay + head * n);
      if (betas) std::copy_n(all_betas.at(token, head), values_per_head, strength + head * values_per_head);
    }
    for (int64_t i = 0; i < width; i += kLanes) {
      const Vec step = softplus(load_n(decay + i, width - i) + load_n(step_bias + i, width - i));
      store_n(decay + i, pow2(step * load_n(rates + i, width - i)), width - i);
      if (!betas) store_n(strength + i, step, width - i);
    }
    if (betas) activate_row(strength, strength, num_values, Activation::kSigmoid, false);
  });
}
CAPTURABLE(scan_factors)

// With no `skips` it follows the delta rule. A value head has 1 or `key_size` decays for each token.
EXPORT void scan(const float* queries, const float* keys, const float* values, const float* decays,
                 const float* strengths, const float* skips, float* out, int64_t key_size, int64_t value_size,
                 int64_t values_per_head, int64_t num_decays, const PagedBatch* batch, int64_t layer,
                 const int32_t* sources, const int32_t* destinations) {
  const PagedBatch& b = *batch;
  const int64_t num_values = b.num_kv_heads * values_per_head, num_strips = ceil_div(value_size, kStrip);
  parallel_for(b.num_sequences * num_values, [&](int64_t task) {
    const int64_t sequence = task / num_values, value_head = task % num_values, head = value_head / values_per_head;
    const int64_t start = b.query_starts[sequence], end = b.query_starts[sequence + 1];
    const auto token_at = [&](int64_t t) {
      const int64_t at = (t * b.num_kv_heads + head) * key_size;
      return Token{queries + at, keys + at, decays + (t * num_values + value_head) * num_decays};
    };
    for (int64_t first = 0; start < end && first < num_strips * kStrip; first += kStrip) {
      const int64_t offset = value_head % values_per_head * key_size * value_size + first;
      const auto columns_at = [&](int64_t t) { return (t * num_values + value_head) * value_size + first; };
      Strip strip(key_size, value_size - first, value_size, num_decays > 1);
      strip.read(sources[sequence] < 0 ? nullptr : state_of(b, sources[sequence], head, layer) + offset);
      Vec recalled[kStripVectors] = {}, update[kStripVectors], output[kStripVectors];
      if (!skips) strip.pass<false, true>(token_at(start), update, output, token_at(start), recalled);
      for (int64_t t = start; t < end; ++t) {
        if (const int64_t later = t + kTokensAhead; later < end) {
          const Token ahead = token_at(later);
          prefetch(ahead.query, key_size), prefetch(ahead.key, key_size), prefetch(ahead.decays, num_decays);
          prefetch(values + columns_at(later), kStrip), prefetch(out + columns_at(later), kStrip);
        }
        const float *value = values + columns_at(t), strength = strengths[t * num_values + value_head];
        UNROLL for (int v = 0; v < kStripVectors; ++v) update[v] = (strip.load_part(value, v) - recalled[v]) * strength;
        if (skips || t + 1 == end) strip.pass<true, false>(token_at(t), update, output, token_at(t), recalled);
        else strip.pass<true, true>(token_at(t), update, output, token_at(t + 1), recalled);
        UNROLL for (int v = 0; v < kStripVectors; ++v) {
          if (skips) output[v] += strip.load_part(value, v) * skips[value_head];
          strip.store_part(out + columns_at(t), v, output[v]);
        }
        if (destinations[t] >= 0) strip.write(state_of(b, destinations[t], head, layer) + offset);
      }
    }
  });
}
CAPTURABLE(scan)
