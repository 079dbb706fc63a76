"""The native CPU backend. The arithmetic is C++, in csrc/."""
