// Replaying the calls that kernels/cpu/graph.py has captured.
#pragma once

#include <utility>

#include "simd.h"

// Every argument of a kernel is one word: a pointer, an int64_t or a double.
struct Call {
  void (*play)(const uint64_t* arguments);
  uint64_t arguments[19];
};

template <class... Arguments, size_t... Index>
void call_with(void (*kernel)(Arguments...), const uint64_t* words, std::index_sequence<Index...>) {
  static_assert(((sizeof(Arguments) == sizeof *words) && ...));
  static_assert(sizeof...(Arguments) * sizeof *words <= sizeof Call::arguments);
  kernel(load_as<Arguments>(words + Index)...);
}

template <class... Arguments>
void call_with(void (*kernel)(Arguments...), const uint64_t* words) {
  call_with(kernel, words, std::index_sequence_for<Arguments...>{});
}

#define CAPTURABLE(kernel) \
  EXPORT void play_##kernel(const uint64_t* words) { call_with(kernel, words); }
