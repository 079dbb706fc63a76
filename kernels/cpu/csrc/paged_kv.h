// Addressing the KV pool. The layout is described in kernels/paged_kv.py.
#pragma once

#include "dtypes.h"

// Which keys a query sees, as in core/config/window.py.
struct Window {
  int64_t size, num_sinks;
  int64_t first_key;  // of a span, which has no sinks
  int64_t is_chunked;

  // The last of `num_keys` tokens does not see the keys from `num_sinks` up to this one.
  int64_t hidden_end(int64_t num_keys) const {
    if (is_chunked) return std::max<int64_t>(num_keys - 1, 0) / size * size;
    return first_key + num_sinks + (size ? std::max<int64_t>(num_keys - size, 0) : 0);
  }
};

// One cache group and one step's batch. native.py declares the same fields in the same order.
struct PagedBatch {
  void* pool;
  Dtype dtype;
  int64_t num_layers, num_kv_heads, head_size, tokens_per_block, kv_factor;
  const int32_t* block_tables;  // [row][table_stride]
  int64_t table_stride;
  const int32_t* positions;     // [token]
  const int32_t* rotations;     // [token]
  const int32_t* last_keys;     // [token], or null if they are the positions
  const int32_t* token_rows;    // [token]
  const int32_t* query_starts;  // [sequence + 1]
  int64_t num_tokens, num_sequences;
  Window window;
};

// The keys and values of one KV head of one layer, for the sequence that a token belongs to.
template <class T>
class HeadCache {
 public:
  HeadCache(const PagedBatch& b, int64_t layer, int64_t head, int64_t token)
      : table_(b.block_tables + b.token_rows[token] * b.table_stride),
        head_size_(b.head_size),
        tokens_per_block_(b.tokens_per_block),
        block_shift_(__builtin_ctzll(b.tokens_per_block)),
        half_size_(b.tokens_per_block * (b.head_size + (kIsQuantized<T> ? sizeof(BFloat16) : 0))),
        block_stride_(b.num_layers * b.num_kv_heads * b.kv_factor * half_size()),
        base_(static_cast<T*>(b.pool) + (head * b.num_layers + layer) * b.kv_factor * half_size()) {}

  // Element d of this key is at key(position)[d / pack * key_stride() + d % pack].
  T* key(int64_t position) const { return block(position) + offset(position) * kPack<T>; }
  int64_t key_stride() const { return tokens_per_block_ * kPack<T>; }

  // Element d of this value is at value(position)[d * pack].
  T* value(int64_t position) const {
    const int64_t part = offset(position) % kPack<T>;
    return block(position) + half_size() + (offset(position) - part) * head_size_ + part;
  }

  // Where the KV factor is 1, this is all that a token has.
  T* latent(int64_t position) const { return block(position) + offset(position) * head_size_; }

  // Only quantized types have these. Those of a block's tokens are neighbours.
  BFloat16* key_scale(int64_t position) const { return scale(block(position), position); }
  BFloat16* value_scale(int64_t position) const { return scale(block(position) + half_size_, position); }

  // A block's values start this far after its keys.
  int64_t half_size() const { return half_size_; }

 private:
  BFloat16* scale(T* half, int64_t position) const {
    return reinterpret_cast<BFloat16*>(half + tokens_per_block_ * head_size_) + offset(position);
  }
  int64_t offset(int64_t position) const { return position & (tokens_per_block_ - 1); }
  T* block(int64_t position) const { return base_ + table_[position >> block_shift_] * block_stride_; }

  const int32_t* table_;
  int64_t head_size_, tokens_per_block_, block_shift_, half_size_, block_stride_;
  T* base_;
};
