"""A stand-in for the parts of CuPy that hybridpca uses, for machines without a GPU.

It computes with NumPy, but keeps CuPy's rules: device and host arrays do not mix or convert by themselves, and a
copy on a stream has not arrived until the stream is synchronised. It says nothing about real kernels or speed.
"""

import operator
import sys
import threading
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import numpy as np


def _unwrapped(value):
    if isinstance(value, tuple):
        return tuple(map(_unwrapped, value))
    if isinstance(value, np.ndarray):
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    return value._values if isinstance(value, DeviceArray) else value


def _on_device(function):
    def call(*args, **options):
        result = function(*_unwrapped(args), **{name: _unwrapped(value) for name, value in options.items()})
        return DeviceArray(result) if isinstance(result, np.ndarray | np.generic) else result

    return call


class DeviceArray:
    __array_ufunc__ = None

    def __init__(self, values):
        self._values = np.asarray(values)

    def __array__(self, *args, **options):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Please use `.get()`")

    def get(self):
        return self._values.copy()

    def set(self, source, stream):
        assert (source.shape, source.dtype) == (self.shape, self.dtype)
        assert source.flags.c_contiguous
        self._values.fill(np.nan)
        stream.queued.append(lambda: np.copyto(self._values, source))


for _name in ("T", "dtype", "flags", "nbytes", "shape", "size"):
    setattr(DeviceArray, _name, property(_on_device(operator.attrgetter(_name))))
for _name in ("any", "astype", "diagonal", "dot", "reshape", "sum"):
    setattr(DeviceArray, _name, _on_device(getattr(np.ndarray, _name)))
for _name in ("add", "bool", "float", "getitem", "iadd", "imul", "len", "matmul", "mul", "rmul", "setitem"):
    setattr(DeviceArray, f"__{_name}__", _on_device(getattr(np.ndarray, f"__{_name}__")))


class Stream:
    def __init__(self, non_blocking=False):
        self.queued, self._running = [], threading.Lock()

    def record(self):
        return self

    def wait_event(self, event):
        event.synchronize()

    def synchronize(self):
        with self._running:
            while self.queued:
                self.queued.pop(0)()


def _syrk(trans, a, out, lower):
    assert (trans, lower, a.dtype) == ("T", True, out.dtype)
    out[:] = np.where(np.tri(len(out), dtype=bool), a.T @ a, np.nan)


def install(monkeypatch, available=True):
    gpu = SimpleNamespace(use=int, attributes={"SingleToDoublePrecisionPerfRatio": 2})
    cupy = SimpleNamespace(
        __spec__=ModuleSpec("cupy", None),
        is_available=lambda: available,
        asarray=lambda values, blocking: DeviceArray(values.copy()),
        cuda=SimpleNamespace(Stream=Stream, get_current_stream=Stream, Device=lambda: gpu),
        **{
            name: _on_device(getattr(np, name))
            for name in ("einsum", "empty", "matmul", "subtract", "tri", "where", "zeros")
        },
    )
    monkeypatch.setitem(sys.modules, "cupy.cublas", SimpleNamespace(syrk=_on_device(_syrk)))
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.setitem(sys.modules, "cupyx", SimpleNamespace(empty_pinned=np.empty))
