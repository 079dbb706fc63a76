#include "graph.h"

#include "threads.h"

EXPORT void play(const char* graph, int64_t num_calls) {
  yield_core();
  for (int64_t i = 0; i < num_calls; ++i) {
    const Call call = load_as<Call>(graph + i * sizeof(Call));
    call.play(call.arguments);
  }
}
