// The ops that treat each token alone: residual + norm, rotary + cache write, activation.
#include "activation.h"
#include "heads.h"
#include "paged_kv.h"
#include "scratch.h"
#include "graph.h"
#include "threads.h"

namespace {

void add_row(float* total, const float* x, int64_t n) {
  for (int64_t i = 0; i < n; i += kLanes)
    store_n(total + i, load_n(total + i, n - i) + load_n(x + i, n - i), n - i);
}

void scale_row(float* x, int64_t n, float factor) {
  for (int64_t i = 0; i < n; i += kLanes) store_n(x + i, load_n(x + i, n - i) * factor, n - i);
}

float norm_scale(float mean_square, float eps) { return 1 / std::sqrt(mean_square + eps); }

void weigh_row(const float* x, const float* weight, float* out, int64_t n, float scale, float offset) {
  for (int64_t i = 0; i < n; i += kLanes)
    store_n(out + i, load_n(x + i, n - i) * scale * (load_n(weight + i, n - i) + offset), n - i);
}

void rms_norm(const float* x, const float* weight, float* out, int64_t n, float eps, float offset) {
  weigh_row(x, weight, out, n, norm_scale(sum_of_squares(x, n) / n, eps), offset);
}

void subtract_mean(const float* x, float* out, int64_t n) {
  Vec sum{};
  for (int64_t i = 0; i < n; i += kLanes) sum += load_n(x + i, n - i);
  const float mean = sum_lanes(sum) / n;
  for (int64_t i = 0; i < n; i += kLanes) store_n(out + i, load_n(x + i, n - i) - mean, n - i);
}

// Turns each pair (head[i], head[i + half]). `angles` holds the cosines, then the sines.
void rotate(float* head, const float* angles, int64_t half) {
  for (int64_t i = 0; i < half; i += kLanes) {
    const int64_t n = half - i;
    const Vec a = load_n(head + i, n), b = load_n(head + half + i, n);
    const Vec cos = load_n(angles + i, n), sin = load_n(angles + half + i, n);
    store_n(head + i, a * cos - b * sin, n);
    store_n(head + half + i, b * cos + a * sin, n);
  }
}

// Turns each pair (head[2i], head[2i + 1]).
void rotate_neighbours(float* head, const float* angles, int64_t half) {
  for (int64_t i = 0; i < half; ++i) {
    const float a = head[2 * i], b = head[2 * i + 1], cos = angles[i], sin = angles[half + i];
    head[2 * i] = a * cos - b * sin;
    head[2 * i + 1] = b * cos + a * sin;
  }
}

// Stores one key or value: element d goes to to[d / pack * stride + d % pack].
template <class T>
INLINE void store_head(T* to, int64_t stride, int pack, BFloat16* scale, const float* x, int64_t size) {
  float divisor = 1;
  if constexpr (kIsQuantized<T>) {
    narrow(scale, std::max(largest_size(x, size) / 127, kSmallestScale));
    divisor = widen_one(*scale);  // off by at most 1 in 256, so nothing rounds to over 127
  }
  for (int64_t d = 0; d < size; d += pack, to += stride)
    for (int part = 0; part < pack; ++part)
      narrow(to + part, kIsQuantized<T> ? x[d + part] / divisor : x[d + part]);
}

template <class T>
void write_cache(const PagedBatch& b, int64_t layer, int64_t head, int64_t token,
                 const float* key, const float* value) {
  const HeadCache<T> cache(b, layer, head, token);
  const int64_t position = b.positions[token], size = b.head_size;
  T* value_slot = cache.value(position);
  store_head(cache.key(position), cache.key_stride(), kPack<T>, cache.key_scale(position), key, size);
  store_head(value_slot, kPack<T>, 1, cache.value_scale(position), value, size);

  // Attention reads values in pairs and weighs the unwritten half by zero. A NaN left there by
  // the block's last user would survive that, so clear it.
  const bool ends_chunk = token + 1 == b.num_tokens || b.positions[token + 1] != position + 1 ||
                          b.token_rows[token + 1] != b.token_rows[token];
  if (kPack<T> == 2 && ends_chunk && position % 2 == 0)
    for (int64_t d = 0; d < size; ++d) value_slot[d * 2 + 1] = T{};
}

}  // namespace

// residual += x, unless x is null; then out = norm(residual). With a bias, it is a layer norm.
EXPORT void add_norm(const float* x, float* residual, const float* weight, const float* bias, float* out,
                     int64_t num_rows, int64_t n, double eps, double offset) {
  parallel_rows(num_rows, n, [&](int64_t row) {
    float *sum = residual + row * n, *to = out + row * n;
    if (x) add_row(sum, x + row * n, n);
    if (bias) subtract_mean(sum, to, n);
    rms_norm(bias ? to : sum, weight, to, n, eps, offset);
    if (bias) add_row(to, bias, n);
  });
}
CAPTURABLE(add_norm)

EXPORT void add_rows(float* total, const float* x, int64_t num_rows, int64_t n) {
  parallel_rows(num_rows, n, [&](int64_t row) { add_row(total + row * n, x + row * n, n); });
}
CAPTURABLE(add_rows)

EXPORT void rescale(float* x, int64_t num_rows, int64_t n, double factor, double soft_cap) {
  const float cap = soft_cap, scale = cap ? factor / soft_cap : factor;
  parallel_rows(num_rows, n, [&](int64_t row) {
    for (int64_t i = 0; i < n; i += kLanes) {
      const Vec y = load_n(x + row * n + i, n - i) * scale;
      store_n(x + row * n + i, cap ? tanh(y) * cap : y, n - i);
    }
  });
}
CAPTURABLE(rescale)

// A row of `qkv` starts with `num_queries` elements of queries, and then `num_keys` of keys.
EXPORT void mean_squares(const float* qkv, float* means, int64_t num_rows, int64_t width, int64_t num_queries,
                         int64_t num_keys, int64_t num_parts) {
  parallel_rows(num_rows, width, [&](int64_t row) {
    means[2 * row] = sum_of_squares(qkv + row * width, num_queries) / (num_queries * num_parts);
    means[2 * row + 1] = sum_of_squares(qkv + row * width + num_queries, num_keys) / (num_keys * num_parts);
  });
}
CAPTURABLE(mean_squares)

EXPORT void norm_across_heads(float* qkv, const float* means, int64_t num_rows, int64_t width, int64_t num_queries,
                              int64_t num_keys, const float* query_norm, const float* key_norm, double eps,
                              double offset) {
  parallel_rows(num_rows, width, [&](int64_t row) {
    float *queries = qkv + row * width, *keys = queries + num_queries;
    weigh_row(queries, query_norm, queries, num_queries, norm_scale(means[2 * row], eps), offset);
    weigh_row(keys, key_norm, keys, num_keys, norm_scale(means[2 * row + 1], eps), offset);
  });
}
CAPTURABLE(norm_across_heads)

// Norms (if there are weights) and rotates the queries and keys in place; stores keys and values.
// The last three arguments are those of `RotaryOptions` in interface.py.
EXPORT void rotary_cache_write(float* qkv, const float* angles, int64_t num_turned,
                               const float* query_norm, const float* key_norm, double eps, double offset,
                               int64_t norms_values, const PagedBatch* batch, int64_t layer, int64_t num_heads,
                               int64_t is_interleaved, const float* query_scales, int64_t stores) {
  const PagedBatch& b = *batch;
  const int64_t size = b.head_size, width = (num_heads + 2 * b.num_kv_heads) * size;
  const int64_t num_kv_heads = stores ? b.num_kv_heads : 0;
  const auto turn = is_interleaved ? rotate_neighbours : rotate;
  parallel_rows(b.num_tokens, width, [&](int64_t token) {
    if (b.positions[token] < 0) return;  // padding
    float* heads = qkv + token * width;
    for (int64_t h = 0; h < num_heads + num_kv_heads; ++h) {
      const float* norm = h < num_heads ? query_norm : key_norm;
      if (norm) rms_norm(heads + h * size, norm, heads + h * size, size, eps, offset);
      turn(heads + h * size, angles + b.rotations[token] * num_turned, num_turned / 2);
    }
    if (query_scales) scale_row(heads, num_heads * size, query_scales[b.rotations[token]]);
    float *keys = heads + num_heads * size, *values = keys + num_kv_heads * size;
    for (float* value = values; norms_values && value < values + num_kv_heads * size; value += size)
      scale_row(value, size, norm_scale(sum_of_squares(value, size) / size, eps));
    with_dtype(b.dtype, [&](auto type) {
      for (int64_t h = 0; h < num_kv_heads; ++h)
        write_cache<decltype(type)>(b, layer, h, token, keys + h * size, values + h * size);
    });
  });
}
CAPTURABLE(rotary_cache_write)

// Rotates the last `tail` elements of each query head in place; stores each latent, normed and rotated.
EXPORT void latent_cache_write(float* queries, const float* latents, const float* angles, int64_t tail,
                               int64_t is_interleaved, const float* norm, double eps, const PagedBatch* batch,
                               int64_t layer, int64_t num_heads, int64_t query_size) {
  const PagedBatch& b = *batch;
  const int64_t size = b.head_size, rank = size - tail;
  const auto turn = is_interleaved ? rotate_neighbours : rotate;
  parallel_rows(b.num_tokens, num_heads * tail + size, [&](int64_t token) {
    if (b.positions[token] < 0) return;  // padding
    const float* own_angles = angles + b.rotations[token] * tail;
    for (int64_t head = token * num_heads; head < (token + 1) * num_heads; ++head)
      turn(queries + (head + 1) * query_size - tail, own_angles, tail / 2);
    thread_local Scratch scratch;
    float* latent = scratch.get<float>(size);
    rms_norm(latents + token * size, norm, latent, rank, eps, 0);
    std::copy_n(latents + token * size + rank, tail, latent + rank);
    turn(latent + rank, own_angles, tail / 2);
    with_dtype(b.dtype, [&](auto type) {
      auto* to = HeadCache<decltype(type)>(b, layer, 0, token).latent(b.positions[token]);
      for (int64_t d = 0; d < size; ++d) narrow(to + d, latent[d]);
    });
  });
}
CAPTURABLE(latent_cache_write)

// A gated row of the input is n gates, and then n values that their activations multiply.
EXPORT void activate(const float* x, float* out, int64_t num_rows, int64_t n, Activation activation,
                     int64_t is_gated) {
  parallel_rows(num_rows, n, [&](int64_t row) {
    activate_row(x + row * (is_gated ? 2 * n : n), out + row * n, n, activation, is_gated);
  });
}
CAPTURABLE(activate)

EXPORT void take_rows(const float* x, const int32_t* rows, float* out, int64_t num_rows, int64_t n) {
  for (int64_t i = 0; i < num_rows; ++i) std::copy_n(x + rows[i] * n, n, out + i * n);
}
CAPTURABLE(take_rows)

EXPORT void put_rows(float* x, const int32_t* rows, const float* values, int64_t num_rows, int64_t n) {
  for (int64_t i = 0; i < num_rows; ++i) std::copy_n(values + i * n, n, x + rows[i] * n);
}
CAPTURABLE(put_rows)
