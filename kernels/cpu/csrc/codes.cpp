#include "codes.h"

namespace {

// Of the depth. For a few tiles of rows, the L1 cache must keep the unpacked slice beside the next.
constexpr int64_t kSlice = 512, kShortSlice = 128;
constexpr int64_t kAheadBytes = 8192, kScalesAhead = 32;
constexpr int kHalfRun = kRun / 2, kQuads = kRun / 4;
constexpr int kMostUnpackingRows = 2;  // that unpack in registers. More do so once, into the cache.

typedef float PanelLine[kPanelColumns];

template <ScaleType Type>
constexpr int kScaleBytes = Type == ScaleType::kFloat32 ? 4 : Type <= ScaleType::kFloat16 ? 2 : 1;

template <ScaleType Type>
INLINE Vec load_scales(const uint8_t* from) {
  if constexpr (Type == ScaleType::kFloat32) return load_as<Vec>(from);
  if constexpr (Type == ScaleType::kBFloat16) return load(reinterpret_cast<const BFloat16*>(from));
  if constexpr (Type == ScaleType::kFloat16) return widen(reinterpret_cast<const Float16*>(from), 0);
  const IntVec bytes = load_bytes(from);
  if constexpr (Type == ScaleType::kInt8) return to_floats((bytes ^ 128) - 128);
  if constexpr (Type == ScaleType::kE8M0) return (Vec)(bytes << 23);
  if constexpr (Type == ScaleType::kE4M3) {  // by way of an integer, since subnormal floats are slow
    const IntVec size = bytes & 127;
    const Vec normal = (Vec)((size << 20) + (120 << 23));
    return (Vec)((Words)(size < 8 ? to_floats(size) * 0x1p-9f : normal) | (Words)(bytes & 128) << 24);
  }
  return to_floats(Type == ScaleType::kLowNibble ? bytes & 15 : bytes >> 4);
}

// Calls `visit(step, first_output, values)` for each step of a slice and each vector of its panel.
template <ScaleType Type, class Visit>
INLINE void each_scale_of(const Scales& s, const Matrix& m, Place at, int step_size, Visit visit) {
  constexpr int64_t kLineSize = kPanelColumns * kScaleBytes<Type>;
  const int64_t first = at.k / s.span, count = ceil_div(at.end - at.k, step_size);
  const uint8_t* line = static_cast<const uint8_t*>(s.values) + (at.panel * ceil_div(m.depth, s.span) + first) * kLineSize;
  for (int64_t step = 0, end = (first + 1) * s.span - at.k; step < count; line += kLineSize, end += s.span) {
    UNROLL for (int i = 0; i < kLineSize; i += 64) __builtin_prefetch(line + kScalesAhead * kLineSize + i);
    Vec values[kTileVectors];
    repeat<kTileVectors>([&](auto v) FLAT { values[v] = load_scales<Type>(line + v * kLanes * kScaleBytes<Type>); });
    do repeat<kTileVectors>([&](auto v) FLAT { visit(step, v * kLanes, values[v]); });
    while (++step < count && step * step_size < end);
  }
}

// Sets a line for each step to the scales, times the same line of `factors` if there are any.
__attribute__((noinline)) void expand(const Scales& s, const Matrix& m, Place at, int step_size,
                                      const PanelLine* factors, PanelLine* to) {
  with_constant<int(ScaleType::kHighNibble) + 1>(int(s.type) + 1, [&](auto number) {
    constexpr ScaleType kType = ScaleType(number - 1);
    if (factors)
      each_scale_of<kType>(s, m, at, step_size, [&](int64_t step, int i, Vec values) FLAT {
        store(to[step] + i, values * load(factors[step] + i));
      });
    else
      each_scale_of<kType>(s, m, at, step_size, [&](int64_t step, int i, Vec values) FLAT { store(to[step] + i, values); });
  });
}

// A weight of the slice is (level - zero) * scale - offset, with a line of those for each step.
struct SliceScales {
  alignas(64) PanelLine scales[kSlice / kHalfRun], offsets[kSlice / kHalfRun];
  bool has_offsets;

  SliceScales(const Matrix& m, Place at, int step_size) {
    const Coding& c = *m.coding;
    const auto expand_both = [&](const Scales& own, const Scales& factors, PanelLine* to) {
      if (factors.values) expand(factors, m, at, step_size, nullptr, to);
      expand(own, m, at, step_size, factors.values ? to : nullptr, to);
    };
    expand_both(c.scales, c.factors, scales);
    if (c.mins.values) expand_both(c.mins, c.min_factors, offsets);
    if (c.zeros.values) expand(c.zeros, m, at, step_size, scales, offsets);
    has_offsets = c.mins.values || c.zeros.values;
  }
};

// With a product of bytes, the size of the levels makes no difference.
constexpr int most_level(int top) { return kHasByteProduct || top > 127 ? 255 : top > 15 ? 127 : 15; }

// A reader of runs. `levels<Quad>(words)` gives four neighbouring levels in each lane, as bytes.
template <int Bits, int Most = most_level((1 << Bits) - 1)>
struct Planes {
  static constexpr int kBits = Bits, kMost = Most;

  explicit Planes(const Coding&) {}

  template <int Quad, int Done = 0>
  INLINE Words levels(const char* words) const {
    constexpr int kLeft = Bits - Done, kWidth = kLeft >= 8 ? 8 : kLeft >= 4 ? 4 : kLeft >= 2 ? 2 : 1;
    constexpr int kShift = Quad % (8 / kWidth) * kWidth - Done;
    const Words word = load_as<Words>(words + (Done + Quad * kWidth / 8) * kWordLineBytes);
    const Words own = (word >> std::max(kShift, 0) << std::max(-kShift, 0)) & (0x01010101u * ((1u << kWidth) - 1) << Done);
    if constexpr (kWidth == kLeft) return own;
    else return own | levels<Quad, Done + kWidth>(words);
  }
};

template <int Most>
struct Table {
  static constexpr int kBits = 4, kMost = Most;
  Planes<4> codes;
  Words table;  // repeated

  explicit Table(const Coding& c) : codes(c) {
    UNROLL for (int i = 0; i < kLanes / 4; ++i) std::memcpy(reinterpret_cast<char*>(&table) + 16 * i, c.levels, 16);
  }

  template <int Quad>
  INLINE Words levels(const char* words) const {
    const Words indices = codes.levels<Quad>(words);
#if defined(__AVX512BF16__)
    return (Words)_mm512_shuffle_epi8((__m512i)table, (__m512i)indices);
#elif defined(__AVX2__)
    return (Words)_mm256_shuffle_epi8((__m256i)table, (__m256i)indices);
#elif defined(__aarch64__)
    return (Words)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)indices);
#else
    typedef uint8_t Bytes __attribute__((vector_size(16)));
    Bytes found{};
    NO_UNROLL for (int i = 0; i < 16; ++i) found[i] = ((Bytes)table)[((Bytes)indices)[i]];
    return (Words)found;
#endif
  }
};

// Calls `body` with the matrix's reader. `Step` is as `has_half_runs` says.
template <int Step, class Body>
void with_reader(const Coding& c, Body body) {
  if constexpr (Step == kRun) {
    if (c.top_level > 127) return body(Table<255>(c));
    if (c.top_level) return body(Table<most_level(127)>(c));
    if (c.bits == 4) return body(Planes<4>(c));
    return c.bits == 5 ? body(Planes<5>(c)) : body(Planes<8>(c));
  } else {
    if (c.top_level) return body(Table<most_level(127)>(c));
    if (c.bits == 2) return body(Planes<2>(c));
    return c.bits == 3 ? body(Planes<3>(c)) : body(Planes<6>(c));
  }
}

const char* words_at(const Matrix& m, int64_t panel, int64_t k) {
  const int64_t run = panel * ceil_div(m.depth, kRun) + ceil_div(k, kRun);
  return static_cast<const char*>(m.weights) + run * m.coding->bits * kWordLineBytes;
}

template <class Visit>
INLINE void each_slice(const Matrix& m, int64_t first, int64_t last, int64_t length, Visit visit) {
  for (int64_t panel = first; panel < last; ++panel)
    for (int64_t k = 0; k < m.depth; k += length) visit(Place{0, panel, 0, k, std::min(m.depth, k + length)});
}

template <int Lines>
INLINE void fetch_lines(const char*& next, int64_t step) {
  repeat<Lines * kCacheLines>([&](auto) FLAT { __builtin_prefetch(next), next += step; });
}

// Returns the slice's levels as runs of eight bits, in memory that belongs to this thread.
template <class Reader>
__attribute__((noinline)) const char* unpack(Reader reader, const Matrix& m, Place at, Prefetch& prefetch) {
  thread_local Scratch scratch;
  char* const slice = scratch.get<char>(kSlice * kPanelColumns);
  const char *words = words_at(m, at.panel, at.k), *next = prefetch.next;
  const int64_t step = prefetch.step;
  for (char *to = slice, *end = to + (at.end - at.k) * kPanelColumns; to < end; to += kRun * kPanelColumns) {
    fetch_lines<Reader::kBits>(next, step);
    NO_UNROLL for (int i = 0; i < kWordLineBytes; i += sizeof(Words))
      repeat<kQuads>([&](auto quad) FLAT {
        const Words levels = reader.template levels<quad>(words + i);
        std::memcpy(to + quad * kWordLineBytes + i, &levels, sizeof levels);
      });
    words += Reader::kBits * kWordLineBytes;
  }
  prefetch.next = next;
  return slice;
}

// Adds one step's products to the totals. `quads(tile)` adds up its whole numbers.
template <int Most, int Rows, class Group, class Quads>
INLINE void add_step(Vec (&totals)[Rows][kTileVectors], const Group* x, int64_t stride, const SliceScales& s,
                     int64_t step, Quads quads) {
  Tile<int8_t, Rows, kTileVectors> tile;
  if constexpr (!kSumsInPairs<Most>) tile.each([&](IntVec& sum, int r, int) FLAT { sum += x[r * stride].start; });
  quads(tile);
  const auto finish = [&](auto has_offsets) FLAT {
    tile.each([&](IntVec sum, int r, int v) FLAT {
      const Group& group = x[r * stride];
      const Vec whole = to_floats(kSumsInPairs<Most> ? add_pairs(sum) + group.start : sum);
      Vec total = mul_add(whole, load(s.scales[step] + v * kLanes) * group.scale, totals[r][v]);
      if constexpr (has_offsets) total = mul_add(load(s.offsets[step] + v * kLanes), splat(group.minus_sum), total);
      totals[r][v] = total;
    });
  };
  s.has_offsets ? finish(std::true_type{}) : finish(std::false_type{});
}

// Inlined, the loop would run out of registers.
template <int Rows, int Step, class Reader>
__attribute__((noinline)) void multiply_slice(const CodedProduct<Step>& p, Reader reader, const char* words,
                                              const SliceScales& scales, Place at, Prefetch& prefetch) {
  constexpr int kMost = Reader::kMost;
  const int64_t stride = p.num_groups, fetch_step = prefetch.step, num_steps = ceil_div(at.end - at.k, Step);
  const auto* x = p.x + at.row * stride + at.k / Step;
  const char* next = prefetch.next;
  Vec totals[Rows][kTileVectors];
  NO_UNROLL for (int r = 0; r < Rows; ++r)
    for (int v = 0; v < kTileVectors; ++v) totals[r][v] = p.sum_so_far(at, r, v);
  if (Rows > kMostUnpackingRows && at.k == 0) fetch_out<Rows>(p, at);

  const auto add_quad = [&](auto& tile, auto quad, int first, const char* from) FLAT {
    tile.add_products([&](int r) FLAT { return Inputs{IntVec{} + load_as<int32_t>(x[r * stride].values + first)}; },
                      [&](int v) FLAT { return Weights<kMost>{(IntVec)reader.template levels<quad>(from + v * sizeof(Words))}; });
  };
  for (int64_t step = 0; step < num_steps;) {
    if constexpr (Reader::kBits == 8) {  // every quad is alike, so the loop can stay short
      add_step<kMost>(totals, x, stride, scales, step++, [&](auto& tile) FLAT {
        NO_UNROLL for (int i = 0; i < Step; i += 8, words += 2 * kWordLineBytes) {
          fetch_lines<2>(next, fetch_step);
          repeat<2>([&](auto quad) FLAT { add_quad(tile, quad, i + 4 * quad, words); });
        }
      });
      ++x;
    } else {
      repeat<kRun / Step>([&](auto half) FLAT {
        if (half && step == num_steps) return;
        add_step<kMost>(totals, x, stride, scales, step++, [&](auto& tile) FLAT {
          repeat<Step / 4>([&](auto i) FLAT {
            constexpr int kQuad = half * Step / 4 + i;
            if constexpr (kQuad < Reader::kBits) fetch_lines<1>(next, fetch_step);
            add_quad(tile, std::integral_constant<int, kQuad>{}, 4 * i, words);
          });
        });
        ++x;
      });
      words += Reader::kBits * kWordLineBytes;
    }
  }
  prefetch.next = next;
  NO_UNROLL for (int r = 0; r < Rows; ++r)
    for (int v = 0; v < kTileVectors; ++v) p.keep(at, r, v, totals[r][v]);
}

// For several tiles of rows, or one tall one. They share out the fetch of the slice that follows.
template <int Step, int Most>
void multiply_levels(const CodedProduct<Step>& p, Planes<8, Most> reader, const char* levels, Place at,
                     int64_t first_row, int64_t last_row, Prefetch prefetch) {
  const SliceScales scales(p.m, at, Step);
  each_tile(first_row, last_row, [&](int64_t row, auto rows) {
    at.row = row;
    multiply_slice<rows>(p, reader, levels, scales, at, prefetch);
  });
}

// Calls `visit(k, v, weights)` for each input of the slice and each of these vectors of its panel.
template <class Visit>
INLINE void dequantize(const Matrix& m, Place at, int first_vector, int last_vector, Visit visit) {
  Prefetch prefetch{words_at(m, at.panel, at.k) + kAheadBytes, kCacheLineBytes};
  const char* levels = nullptr;
  const auto read = [&](auto reader) { levels = unpack(reader, m, at, prefetch); };
  has_half_runs(m) ? with_reader<kHalfRun>(*m.coding, read) : with_reader<kRun>(*m.coding, read);
  const SliceScales s(m, at, kHalfRun);
  const int32_t zero = m.coding->zero;
  for (int64_t k = 0; k < at.end - at.k; k += 4)
    for (int v = first_vector; v < last_vector; ++v) {
      const Words quad = load_as<Words>(levels + k * kPanelColumns + v * sizeof(Words));
      const Vec scale = load(s.scales[k / kHalfRun] + v * kLanes);
      const Vec offset = s.has_offsets ? load(s.offsets[k / kHalfRun] + v * kLanes) : Vec{};
      UNROLL for (int i = 0; i < 4; ++i) visit(k + i, v, to_floats((IntVec)(quad >> 8 * i & 255) - zero) * scale - offset);
    }
}

template <int Rows>
__attribute__((noinline)) void multiply_plain(const Product<float>& p, const float* weights, Place at) {
  Tile<float, Rows, kTileVectors> tile;
  tile.each([&](Vec& sum, int r, int v) FLAT { sum = p.sum_so_far(at, r, v); });
  const float* x = p.x + p.piece(at.row, at.k) * kLeftStride<float> + at.k % kDepthBlock<float>;
  for (const float* end = x + at.end - at.k; x < end; ++x, weights += kPanelColumns)
    tile.template add<kLeftStride<float>>(x, [&](int v) { return weights + v * kLanes; });
  tile.each([&](Vec sum, int r, int v) FLAT { p.keep(at, r, v, sum); });
}

}  // namespace

template <int Step>
void CodedProduct<Step>::prepare(int64_t row, const float* inputs) const {
  Group* group = x + row * num_groups;
  for (int64_t k = 0; k < m.depth; k += Step, ++group) {
    const auto [scale, sum] = round_to_bytes(inputs + k, m.depth - k, group->values);
    group->scale = scale, group->minus_sum = -sum * scale, group->start = -m.coding->zero * int32_t(sum);
  }
}

template <int Step>
void CodedProduct<Step>::multiply(int64_t first, int64_t last, int64_t first_row, int64_t last_row) const {
  with_reader<Step>(*m.coding, [&](auto reader) {
    using Reader = decltype(reader);
    const int64_t num_rows = last_row - first_row, num_tiles = count_tiles(first_row, last_row);
    if (num_rows <= kMostUnpackingRows)
      return with_constant<kMostUnpackingRows>(num_rows, [&](auto rows) {
        each_slice(m, first, last, kSlice, [&](Place at) {
          const char* words = words_at(m, at.panel, at.k);
          Prefetch prefetch{words + kAheadBytes, kCacheLineBytes};
          at.row = first_row;
          multiply_slice<rows>(*this, reader, words, SliceScales(m, at, Step), at, prefetch);
        });
      });
    constexpr int kBits = Reader::kBits, kUnpacked = kBits == 8 ? 0 : kBits;
    each_slice(m, first, last, kUnpacked && num_tiles <= kFewTiles ? kShortSlice : kSlice, [&](Place at) {
      // Unpacking fetches a line for each that it reads, and a tile one for each of eight bits.
      Prefetch prefetch{words_at(m, at.panel, at.k) + kSlice / kRun * kBits * kWordLineBytes,
                        ceil_div(kCacheLineBytes * kBits, kUnpacked + 8 * num_tiles)};
      const char* levels = kUnpacked ? unpack(reader, m, at, prefetch) : words_at(m, at.panel, at.k);
      multiply_levels(*this, Planes<8, Reader::kMost>(*m.coding), levels, at, first_row, last_row, prefetch);
    });
  });
}

template struct CodedProduct<kRun>;
template struct CodedProduct<kHalfRun>;

void multiply_dequantized(const Product<float>& p, int64_t first, int64_t last, int64_t first_row, int64_t last_row) {
  thread_local Scratch scratch;
  float* weights = scratch.get<float>(kShortSlice * kPanelColumns);
  each_slice(p.m, first, last, kShortSlice, [&](Place at) {
    dequantize(p.m, at, 0, kTileVectors, [&](int64_t k, int v, Vec values) FLAT {
      store(weights + k * kPanelColumns + v * kLanes, values);
    });
    each_tile(first_row, last_row, [&](int64_t row, auto rows) {
      at.row = row;
      multiply_plain<rows>(p, weights, at);
    });
  });
}

void dequantize_row(const Matrix& m, int64_t output, float* to) {
  const int64_t panel = output / kPanelColumns, vector = output % kPanelColumns / kLanes;
  each_slice(m, panel, panel + 1, kSlice, [&](Place at) {
    dequantize(m, at, vector, vector + 1, [&](int64_t k, int, Vec values) FLAT {
      if (at.k + k < at.end) to[at.k + k] = values[output % kLanes];
    });
  });
}
