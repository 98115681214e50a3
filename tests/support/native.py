"""Compiles C++ for the tests. Their processes share what has been compiled."""

import atexit
import ctypes
import functools
import hashlib
import os
import shutil
import subprocess
import tempfile
import uuid
from pathlib import Path

import jax

if "TEST_LIBRARIES" not in os.environ:  # The first process makes the folder, and others inherit it.
    os.environ["TEST_LIBRARIES"] = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, os.environ["TEST_LIBRARIES"])
FOLDER = Path(os.environ["TEST_LIBRARIES"])


@functools.cache
def library(source, *flags, mode=ctypes.RTLD_LOCAL):
    path = FOLDER / f"{hashlib.sha256(repr((source, flags)).encode()).hexdigest()}.so"
    if not path.exists():
        draft = FOLDER / uuid.uuid4().hex
        command = ["g++", "-std=c++17", "-w", "-shared", "-fPIC", "-pipe", "-xc++", "-", *flags]
        subprocess.run([*command, "-o", draft], input=source, text=True, check=True)
        draft.replace(path)
    return ctypes.CDLL(str(path), mode)


def handler_library(path):
    return library(path.read_text(), f"-I{jax.ffi.include_dir()}")


def set_pointer(owner, name, function):
    ctypes.c_void_p.in_dll(owner, name).value = ctypes.cast(function, ctypes.c_void_p).value
