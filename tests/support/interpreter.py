"""Triton's interpreter, made quicker."""

import contextlib
import functools
from dataclasses import replace
from unittest import mock


@contextlib.contextmanager
def quick_interpreter():
    """Most of the interpreter's time goes to three things that change no result.

    It swaps the language's functions for its own at every call of a device function, where once
    will do. It looks for overflows, of which it only tells in debug mode. And it builds a table of
    types for each lookup.
    """
    import triton.language as tl
    from triton.runtime import interpreter

    from splitserve.kernels.cuda.common import elementwise

    scopes = [interpreter._patch_lang(function.fn) for function in (elementwise.tanh, tl.cdiv)]
    builder, look_up = interpreter.interpreter_builder, interpreter._get_np_dtype
    by_name = functools.cache(lambda name: look_up(tl.dtype(name)))

    def numpy_type(kind):
        return by_name(kind.name) if type(kind) is tl.dtype else look_up(kind)

    with (
        mock.patch.object(interpreter, "_patch_lang", lambda _: interpreter._LangPatchScope()),
        mock.patch.object(interpreter, "_get_np_dtype", numpy_type),
        mock.patch.object(builder, "options", replace(builder.options, sanitize_overflow=False)),
    ):
        yield
    for scope in reversed(scopes):
        scope.restore()
