#include "graph.h"

EXPORT void play(const char* graph, int64_t num_calls) {
  for (int64_t i = 0; i < num_calls; ++i) {
    const Call call = load_as<Call>(graph + i * sizeof(Call));
    call.play(call.arguments);
  }
}
