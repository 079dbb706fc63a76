#include "graph.h"

#include "threads.h"

EXPORT void play(const char* tape, int64_t num_calls) {
  lend_a_core();
  for (int64_t i = 0; i < num_calls; ++i) {
    const Call call = load_as<Call>(tape + i * sizeof(Call));
    call.play(call.arguments);
  }
}
