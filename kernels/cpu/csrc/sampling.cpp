// Greedy and random sampling. kernels/reference.py states the same rules in a few lines.
#include "graph.h"
#include "threads.h"
#include "tile.h"

namespace {

// A row of logits, padded to whole vectors with -inf, and each token's unnormalized probability.
struct Distribution {
  const float* logits;
  float* weights;
  int64_t size;

  float total() const {
    Vec sums[4] = {};
    for (int64_t i = 0; i < size; i += 4 * kLanes)
      UNROLL for (int v = 0; v < 4; ++v) sums[v] += load(weights + i + v * kLanes);
    return sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
  }

  int64_t count_from(float floor) const {
    IntVec counts{};
    for (int64_t i = 0; i < size; i += kLanes) counts -= load(logits + i) >= floor;
    return sum_lanes(to_floats(counts));
  }

  // Keeps the tokens whose logit is above `floor`, and its equals below `floor_id`.
  void keep_ahead_of(float floor, int32_t floor_id) {
    for (int32_t i = 0; i < size; i += kLanes) {
      const Vec logit = load(logits + i);
      const IntVec is_ahead = (logit > floor) | ((logit == floor) & (lane_ids() + i < floor_id));
      store(weights + i, is_ahead ? load(weights + i) : Vec{});
    }
  }

  // Bisects on the bits of the lowest logit kept, so nothing is sorted.
  void keep_likeliest(int64_t count) {
    const auto to_float = [](uint32_t rank) {
      const uint32_t bits = rank >> 31 ? rank ^ 0x80000000u : ~rank;
      return load_as<float>(&bits);
    };
    uint32_t rank = 0;
    int64_t num_kept = size + 1;
    for (uint32_t bit = 1u << 31; bit && num_kept > count; bit >>= 1)
      if (const int64_t found = count_from(to_float(rank | bit)); found >= count) rank |= bit, num_kept = found;
    const float floor = to_float(rank);
    int32_t floor_id = size;
    while (num_kept > count && floor_id > 0) num_kept -= logits[--floor_id] == floor;  // ties for last
    keep_ahead_of(floor, floor_id);
  }

  void keep_weights_from(float least) {
    for (int64_t i = 0; i < size; i += kLanes)
      store(weights + i, load(weights + i) >= least ? load(weights + i) : Vec{});
  }
};

template <class W>
INLINE W scramble(W x) {
  x = (x ^ x >> 16) * 0x85ebca6bu;
  x = (x ^ x >> 13) * 0xc2b2ae35u;
  return x ^ x >> 16;
}

// The token with the largest weight / E, where E is exponential noise drawn from (key, position, id).
// `lead` gets the logarithm of its ratio to the runner-up's.
int32_t race(const Distribution& d, uint64_t key, uint32_t position, int32_t fallback, float* lead) {
  const uint32_t inner = scramble(uint32_t(key) + position);
  const uint32_t outer = scramble(uint32_t(key >> 32) ^ inner);
  int32_t winner = fallback;
  double best = 0, second = 0;
  const double& bar = lead ? second : best;
  for (int64_t first = 0; first < d.size; first += 4 * kLanes) {
    Words bits[4];
    Vec margins[4];  // E = -log(1 - u) is at least u, so few tokens need their logarithm taken
    UNROLL for (int v = 0; v < 4; ++v) {
      const uint32_t i = first + v * kLanes;
      bits[v] = scramble(scramble(((Words)lane_ids() + i) ^ inner) + outer);
      const Vec below_noise = to_floats((IntVec)(bits[v] >> 8)) * 0x1.fffp-25f;
      margins[v] = load(d.weights + i) - below_noise * float(bar);
    }
    if (!(max_lanes(max(max(margins[0], margins[1]), max(margins[2], margins[3]))) > 0)) continue;
    for (int i = 0; i < 4 * kLanes; ++i) {
      if (!(margins[i / kLanes][i % kLanes] > 0)) continue;
      const double u = (bits[i / kLanes][i % kLanes] + 0.5) * 0x1p-32;
      const double speed = d.weights[first + i] / -std::log1p(-u);
      second = std::max(second, std::min(best, speed));
      if (speed > best) best = speed, winner = first + i;
    }
  }
  if (lead) *lead = std::log(best / second);
  return winner;
}

int32_t sample_row(const float* logits, int64_t n, float temperature, int32_t top_k, float top_p,
                   float min_p, uint64_t key, int32_t position, float* margin) {
  const float top = largest(logits, n);
  const int32_t greedy = (std::find(logits, logits + n, top) - logits) % n;  // 0 if all are NaN
  if (temperature == 0) {
    if (margin) *margin = top - std::max(largest(logits, greedy), largest(logits + greedy + 1, n - greedy - 1));
    return greedy;
  }

  thread_local Scratch scratch;
  const int64_t size = round_up(n, 4 * kLanes);
  float* padded = scratch.get<float>(2 * size);
  Distribution d{padded, padded + size, size};
  for (int64_t i = 0; i < size; i += kLanes) {
    const Vec logit = load_n(logits + i, n - i, -INFINITY);
    store(padded + i, logit);
    store(d.weights + i, pow2((logit - top) / temperature * kLog2E));
  }
  if (top_k > 0 && top_k < n) d.keep_likeliest(top_k);
  const float nucleus = top_p < 1 ? top_p * d.total() : INFINITY;
  if (min_p > 0) d.keep_weights_from(min_p);
  // Finding the nucleus costs far more than checking that the winner is in it. If it is not, nor is
  // any token behind it, so those drop out, and the rest race again with the same noise.
  for (;;) {
    const int32_t winner = race(d, key, position, greedy, margin);
    if (margin) *margin *= temperature;
    if (winner == greedy || top_p >= 1) return winner;
    d.keep_ahead_of(logits[winner], winner);
    if (d.total() < nucleus) return winner;
  }
}

}  // namespace

// The settings are tables with a line for each of the runner's rows; `rows` picks the lines.
// `margins`, unless null, get how far each token's logit could have fallen before another won.
EXPORT void sample(const float* logits, int32_t* token_ids, int64_t num_rows, int64_t n,
                   const int32_t* rows, const int32_t* positions, const float* temperature,
                   const int32_t* top_k, const float* top_p, const float* min_p,
                   const uint64_t* noise_key, float* margins) {
  parallel_for(num_rows, [&](int64_t i) {
    const int32_t row = rows[i];
    token_ids[i] = sample_row(logits + i * n, n, temperature[row], top_k[row], top_p[row],
                              min_p[row], noise_key[row], positions[i], margins ? margins + i : nullptr);
  });
}
CAPTURABLE(sample)
