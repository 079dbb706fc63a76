"""The native CPU backend. The arithmetic is C++, in csrc/.

It is built for AVX-512 BF16, AVX2 and portable vectors, and one is chosen at run time. A batch of
up to 6 tokens is limited by memory, so a core reads up to four distant runs of the weights at once,
which is faster than a single run. FP8 and four-bit weights are then expanded in registers.

A tile's sums must stay in registers. A small change can make the compiler spill them, which halves
the speed and fails no test, so run `make bench` after touching tile.h, panels.h, fp8.cpp,
integers.cpp, segment.cpp or simd.h. If any rounding changes, raise `ARITHMETIC_VERSION`.
"""
