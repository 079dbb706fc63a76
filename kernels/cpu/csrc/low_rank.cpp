// Adding each token's LoRA to a product. kernels/low_rank.py describes the slots and their table.
//
// Tokens with one LoRA share its reads. A token's arithmetic is the same regardless.
#include <numeric>

#include "graph.h"
#include "threads.h"
#include "tile.h"

namespace {

constexpr int kParts = 3, kRowUnit = 16, kMostTokens = 4;

struct Place {
  int64_t rank, down, up, first_output, num_outputs;
};

// One part of a merged matrix, for a few tokens.
struct Piece {
  const int64_t* tokens;
  int64_t num_tokens;
  const Place* place;
  float scale;
};

template <class T>
INLINE Vec load_neighbours(const T* from) {
  if constexpr (std::is_same_v<T, Float16>) return widen(from, 0);
  else return load(from);
}

// inner[token][r] = scale * (x[token] . down[r]), for `Ranks` values of r.
template <int Tokens, int Ranks, class T>
void shrink(const float* const* x, int64_t n, const T* down, float scale, float* inner, int64_t rank) {
  const int64_t stride = round_up(n, kRowUnit);
  const char* ahead = reinterpret_cast<const char*>(down + Ranks * stride);
  Vec sums[Tokens][Ranks] = {};
  const auto add = [&](int64_t i, auto load_x) FLAT {
    Vec rows[Ranks];
    repeat<Ranks>([&](auto r) FLAT { rows[r] = load_neighbours(down + r * stride + i); });
    repeat<Tokens>([&](auto t) FLAT {
      const Vec v = load_x(x[t] + i);
      repeat<Ranks>([&](auto r) FLAT { sums[t][r] = mul_add(v, rows[r], sums[t][r]); });
    });
  };
  int64_t i = 0;
  for (; i + kLanes <= n; i += kLanes, ahead += Ranks * kLanes * sizeof(T)) {
    UNROLL for (size_t line = 0; line < Ranks * kLanes * sizeof(T); line += 64) __builtin_prefetch(ahead + line, 0, 2);
    add(i, [](const float* from) FLAT { return load(from); });
  }
  if (i < n) add(i, [&](const float* from) FLAT { return load_n(from, n - i); });
  repeat<Tokens * Ranks>([&](auto k) FLAT {
    inner[k / Ranks * rank + k % Ranks] = scale * sum_lanes(sums[k / Ranks][k % Ranks]);
  });
}

// out[token] += inner[token][r] * up[r], for `Ranks` values of r in turn.
template <int Tokens, int Ranks, class T>
void expand(const float* inner, int64_t rank, const T* up, int64_t n, float* const* outs) {
  const int64_t stride = round_up(n, kRowUnit);
  const char* ahead = reinterpret_cast<const char*>(up + Ranks * stride);
  float factors[Tokens][Ranks];  // apart from `out`, so that no store makes the compiler read them again
  repeat<Tokens * Ranks>([&](auto k) FLAT { factors[k / Ranks][k % Ranks] = inner[k / Ranks * rank + k % Ranks]; });
  float* out[Tokens];
  std::copy_n(outs, Tokens, out);
  const auto add = [&](int64_t i, int64_t count) FLAT {
    Vec rows[Ranks];
    repeat<Ranks>([&](auto r) FLAT { rows[r] = load_neighbours(up + r * stride + i); });
    repeat<Tokens>([&](auto t) FLAT {
      Vec sum = load_n(out[t] + i, count);
      repeat<Ranks>([&](auto r) FLAT { sum = mul_add(splat(factors[t][r]), rows[r], sum); });
      store_n(out[t] + i, sum, count);
    });
  };
  int64_t i = 0;
  for (; i + kLanes <= n; i += kLanes, ahead += Ranks * kLanes * sizeof(T)) {
    UNROLL for (size_t line = 0; line < Ranks * kLanes * sizeof(T); line += 64) __builtin_prefetch(ahead + line, 0, 2);
    add(i, kLanes);
  }
  if (i < n) add(i, n - i);
}

// Calls `visit(r, count)` for runs of `Most` ranks, and then for single ones.
template <int Most, class Visit>
INLINE void each_run(int64_t rank, Visit visit) {
  int64_t r = 0;
  for (; r + Most <= rank; r += Most) visit(r, std::integral_constant<int, Most>{});
  for (; r < rank; ++r) visit(r, std::integral_constant<int, 1>{});
}

template <int Tokens, class T>
void add_piece(const float* x, int64_t num_inputs, float* out, int64_t out_stride, const T* memory, const Piece& piece) {
  thread_local Scratch scratch;
  const Place& p = *piece.place;
  float* inner = scratch.get<float>(Tokens * p.rank);
  const float* inputs[Tokens];
  float* outputs[Tokens];
  for (int t = 0; t < Tokens; ++t) {
    inputs[t] = x + piece.tokens[t] * num_inputs;
    outputs[t] = out + piece.tokens[t] * out_stride + p.first_output;
  }
  each_run<Tokens == 1 ? 8 : Tokens == 2 ? 4 : 2>(p.rank, [&](int64_t r, auto count) {
    const T* down = memory + p.down + r * round_up(num_inputs, kRowUnit);
    shrink<Tokens, count>(inputs, num_inputs, down, piece.scale, inner + r, p.rank);
  });
  each_run<4>(p.rank, [&](int64_t r, auto count) {
    const T* up = memory + p.up + r * round_up(p.num_outputs, kRowUnit);
    expand<Tokens, count>(inner + r, p.rank, up, p.num_outputs, outputs);
  });
}

}  // namespace

// `places` and `scales` are one site's: [slot][part].
EXPORT void add_low_rank(const float* x, float* out, const int32_t* token_slots, const Place* places,
                         const float* scales, const void* memory, int64_t num_tokens, int64_t num_inputs,
                         int64_t num_outputs, Dtype dtype) {
  std::vector<int64_t> order(num_tokens);
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](int64_t a, int64_t b) { return token_slots[a] < token_slots[b]; });
  std::vector<Piece> pieces;
  for (int64_t first = 0, end = 0; first < num_tokens; first = end) {
    const int64_t slot = token_slots[order[first]];
    while (end < std::min(num_tokens, first + kMostTokens) && token_slots[order[end]] == slot) ++end;
    for (int64_t at = slot * kParts; slot >= 0 && at < (slot + 1) * kParts; ++at)
      if (places[at].rank) pieces.push_back({&order[first], end - first, places + at, scales[at]});
  }
  with_dtype(dtype, [&](auto type) {
    using T = decltype(type);
    if constexpr (!kIsQuantized<T>)
      parallel_for(pieces.size(), [&](int64_t i) {
        const Piece& piece = pieces[i];
        with_constant<kMostTokens>(piece.num_tokens, [&](auto tokens) {
          add_piece<tokens>(x, num_inputs, out, num_outputs, static_cast<const T*>(memory), piece);
        });
      });
  });
}
CAPTURABLE(add_low_rank)
