// Greedy and random sampling. kernels/reference.py states the same rules in a few lines.
#include "threads.h"
#include "tile.h"

namespace {

// A row of logits, padded to whole vectors with -inf, and each token's unnormalized probability.
struct Distribution {
  const float* logits;
  float* weights;
  int64_t size;

  // The total weight (or the number) of the tokens whose logit is at least `floor`.
  float mass(float floor, bool by_count) const {
    Vec sums[4] = {};
    for (int64_t i = 0; i < size; i += 4 * kLanes)
      UNROLL for (int v = 0; v < 4; ++v) {
        const Vec weight = by_count ? splat(1) : load(weights + i + v * kLanes);
        sums[v] += load(logits + i + v * kLanes) >= floor ? weight : Vec{};
      }
    return sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
  }

  // Keeps the fewest likeliest tokens whose mass reaches `target`; of equals, the lowest ids.
  // Bisects on the bits of the lowest logit kept, so nothing is sorted.
  void truncate(float target, bool by_count) {
    const auto to_float = [](uint32_t rank) {
      const uint32_t bits = rank >> 31 ? rank ^ 0x80000000u : ~rank;
      return load_as<float>(&bits);
    };
    uint32_t rank = 0;
    for (uint32_t bit = 1u << 31; bit; bit >>= 1)
      if (mass(to_float(rank | bit), by_count) >= target) rank |= bit;
    const float floor = to_float(rank);
    float kept = mass(std::nextafter(floor, INFINITY), by_count);
    for (int64_t i = 0; i < size; i += kLanes) {
      const Vec logit = load(logits + i);
      store(weights + i, logit >= floor ? load(weights + i) : Vec{});
      if (max_lanes(logit == floor ? splat(1) : Vec{}) == 0) continue;
      for (int64_t id = i; id < i + kLanes; ++id) {
        if (logits[id] != floor) continue;
        if (kept >= target) weights[id] = 0;
        kept += by_count ? 1 : weights[id];
      }
    }
  }
};

template <class W>
INLINE W scramble(W x) {
  x = (x ^ x >> 16) * 0x85ebca6bu;
  x = (x ^ x >> 13) * 0xc2b2ae35u;
  return x ^ x >> 16;
}

// The token with the largest weight / E, where E is exponential noise drawn from (key, position, id).
int32_t race(const Distribution& d, uint64_t key, uint32_t position, int32_t fallback) {
  const uint32_t inner = scramble(uint32_t(key) + position);
  const uint32_t outer = scramble(uint32_t(key >> 32) ^ inner);
  int32_t winner = fallback;
  double best = 0;
  for (int64_t i = 0; i < d.size; i += kLanes) {
    const Words bits = scramble(scramble(((Words)lane_ids() + uint32_t(i)) ^ inner) + outer);
    // E = -log(1 - u) is at least u, so few tokens need their logarithm taken.
    const Vec below_noise = __builtin_convertvector((IntVec)(bits >> 8), Vec) * 0x1.fffp-25f;
    const Vec margin = load(d.weights + i) - below_noise * float(best);
    if (!(max_lanes(margin) > 0)) continue;
    for (int lane = 0; lane < kLanes; ++lane) {
      if (!(margin[lane] > 0)) continue;
      const double speed = d.weights[i + lane] / -std::log1p(-(bits[lane] + 0.5) * 0x1p-32);
      if (speed > best) best = speed, winner = i + lane;
    }
  }
  return winner;
}

float largest(const float* logits, int64_t n) {
  Vec top = splat(-INFINITY);
  for (int64_t i = 0; i < n; i += kLanes) top = max(load_n(logits + i, n - i, -INFINITY), top);
  return max_lanes(top);
}

int32_t sample_row(const float* logits, int64_t n, float temperature, int32_t top_k, float top_p,
                   uint64_t key, int32_t position) {
  const float top = largest(logits, n);
  const int32_t greedy = (std::find(logits, logits + n, top) - logits) % n;  // 0 if all are NaN
  if (temperature == 0) return greedy;

  thread_local Scratch scratch;
  const int64_t size = round_up(n, 4 * kLanes);
  float* padded = scratch.get<float>(2 * size);
  Distribution d{padded, padded + size, size};
  for (int64_t i = 0; i < size; i += kLanes) {
    const Vec logit = load_n(logits + i, n - i, -INFINITY);
    store(padded + i, logit);
    store(d.weights + i, pow2((logit - top) / temperature * kLog2E));
  }
  if (top_k > 0 && top_k < n) d.truncate(top_k, true);
  if (top_p < 1) d.truncate(top_p * d.mass(-INFINITY, false), false);
  return race(d, key, position, greedy);
}

}  // namespace

// The settings are tables with a line for each of the runner's rows; `rows` picks the lines.
EXPORT void sample(const float* logits, int32_t* token_ids, int64_t num_rows, int64_t n,
                   const int32_t* rows, const int32_t* positions, const float* temperature,
                   const int32_t* top_k, const float* top_p, const uint64_t* noise_key) {
  parallel_for(num_rows, [&](int64_t i) {
    const int32_t row = rows[i];
    token_ids[i] = sample_row(logits + i * n, n, temperature[row], top_k[row], top_p[row],
                              noise_key[row], positions[i]);
  });
}

EXPORT void log_probs(const float* logits, const int32_t* token_ids, float* out, int64_t num_rows,
                      int64_t n) {
  parallel_for(num_rows, [&](int64_t row) {
    const float* x = logits + row * n;
    const float top = largest(x, n);
    Vec sum{};
    for (int64_t i = 0; i < n; i += kLanes)
      sum += pow2((load_n(x + i, n - i, -INFINITY) - top) * kLog2E);
    out[row] = double(x[token_ids[row]]) - top - std::log(double(sum_lanes(sum)));
  });
}
