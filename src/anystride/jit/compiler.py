"""From a Python function in the kernel language to an address that can be called.

Each function is compiled, cached and linked on its own, so kernels share the routines that they have in common.
"""

import ctypes
import functools
import hashlib
import itertools
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm
import torch
from llvmlite import ir

from anystride.core import process
from anystride.jit import bounds, cache
from anystride.jit.cache import Code
from anystride.jit.function import STRAYS, VOID, Function, writing
from anystride.jit.target import Target

FOREIGN = "anystride_c_"
"""Before the name of a C function, so that LLVM knows nothing of it."""
_PACKAGE = process.identity_of_package()

# LLVM's older linker maps a function's code and its constants apart. In a large process they may land further from each
# other than a 32-bit offset reaches, and it aborts. JITLink keeps them together, but llvmlite lacks it on Windows.
_LINKS_IN_ONE_BLOCK = os.name != "nt"

_lock = threading.RLock()
_compiled: dict[str, Code] = {}
_addresses: dict[str, int] = {STRAYS: bounds.ADDRESS}
_libraries: list[object] = []  # code is unloaded when these are freed
_numbers = itertools.count()  # A library's name cannot be used again, even if linking it was interrupted.
_kernels: "dict[str, tuple[weakref.ref[Loaded], Any]]" = {}
"""What `load` has given out, and its library."""

if hasattr(os, "register_at_fork"):  # a child must not inherit LLVM in the middle of a compilation
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def symbol_for(source: Callable[..., object], variant: object, target: Target) -> str:
    """A name that changes with anything that could change the code."""
    versions = llvmlite.__version__, llvm.llvm_version_info, str(torch.__version__)
    identity = _PACKAGE, process.salt, _origin(source), variant, target, versions
    return f"{source.__name__.strip('_')}_{hashlib.sha256(repr(identity).encode()).hexdigest()[:32]}"


@functools.cache
def _origin(source: Callable[..., object]) -> str:
    """Only for one of the package's own top-level functions does the name say what it does.

    A closure also has its variables, and anyone else's function its helpers. Each of those gets an origin of its own.
    """
    if source.__module__.startswith("anystride.") and "<" not in source.__qualname__:
        return f"{source.__module__}.{source.__qualname__}"
    return os.urandom(16).hex()


def obtain(
    symbol: str,
    parameters: Sequence[ir.Type],
    write: Callable[[Function], None],
    target: Target,
    result: ir.Type = VOID,
) -> Code:
    """The code for `symbol`: from memory, from disk, or by running `write` and compiling what it wrote."""
    with _lock:
        if not _load_cached(symbol):
            function = Function(symbol, parameters, target, result)
            with writing(function), process.without_collections():
                write(function)
            code = Code(symbol, _compile(function.finish(), target), function.callees)
            cache.write(code)
            _compiled[symbol] = code
        return _compiled[symbol]


def link(symbol: str) -> int:
    """Load code that has been obtained, for good, and return its address. A symbol that we don't provide raises."""
    with _lock:
        if symbol.startswith(FOREIGN):
            return c_function(symbol.removeprefix(FOREIGN))
        if symbol not in _addresses:
            _libraries.append(library := _linked(_compiled[symbol]))
            _addresses[symbol] = library[symbol]
        return _addresses[symbol]


@dataclass(frozen=True)
class Loaded:
    """The address of a kernel, which is good for as long as this object lives."""

    address: int


def load(code: Code) -> Loaded:
    """As `link`, for a function that no other calls, and which can therefore be unloaded.

    Those that are no longer held are unloaded here, and not by a finaliser, which could enter LLVM during a fork.
    """
    with _lock:
        if code.symbol in _kernels and (loaded := _kernels[code.symbol][0]()):
            return loaded
        for symbol in [symbol for symbol, (holder, _) in _kernels.items() if holder() is None]:
            _compiled.pop(symbol, None)
            _kernels.pop(symbol)[1].close()
        library = _linked(code)
        loaded = Loaded(library[code.symbol])
        _compiled[code.symbol], _kernels[code.symbol] = code, (weakref.ref(loaded), library)
        return loaded


def _linked(code: Code) -> Any:
    library = llvm.JITLibraryBuilder().add_object_img(code.image).export_symbol(code.symbol)
    for name in (STRAYS, *code.callees):
        library.import_symbol(name, link(name))
    try:
        return library.link(_linker(), f"library{next(_numbers)}")
    except RuntimeError as error:
        raise RuntimeError(f"{_cannot_link(error)}. `backend='reference'` needs no linking") from error


def link_failure() -> str | None:
    """Why no code can be loaded into this process, if an empty function cannot.

    llvmlite no longer tests the linker that we use, and some systems forbid executable memory.
    """
    try:
        triple, text = llvm.get_process_triple(), "define void @probe() { ret void }"
        image = _machine(triple, "", "").emit_object(llvm.parse_assembly(text, llvm.create_context()))
        _libraries.append(
            llvm.JITLibraryBuilder().add_object_img(image).export_symbol("probe").link(_linker(), "probe")
        )
    except (AttributeError, RuntimeError, TypeError) as error:
        return _cannot_link(error)
    return None


def _cannot_link(error: Exception) -> str:
    return f"llvmlite {llvmlite.__version__} cannot load compiled code into this process ({error})"


@functools.cache
def _c_libraries() -> list[ctypes.CDLL]:
    """A search of PyTorch's library covers those that it links against, such as its OpenMP, except on Windows."""
    folder = Path(torch.__file__).with_name("lib")
    found = *folder.glob("*torch_cpu.*"), *folder.glob("libiomp5md.dll")
    of_torch = [ctypes.CDLL(str(path)) for path in found if path.suffix in (".so", ".dylib", ".dll")]
    return [*of_torch, ctypes.pythonapi, ctypes.CDLL("ucrtbase" if os.name == "nt" else None)]


@functools.cache
def c_function(name: str) -> int:
    """The address of a function of Python, the C library or PyTorch."""
    for library in _c_libraries():
        if hasattr(library, name):
            return int(ctypes.cast(getattr(library, name), ctypes.c_void_p).value or 0)
    raise LookupError(f"anystride needs the C function {name}, which this Python and PyTorch do not have")


def _load_cached(symbol: str) -> bool:
    """Bring a function and all that it calls into memory, if the cache has every one of them."""
    if symbol not in _compiled and not symbol.startswith(FOREIGN):
        code = cache.read(symbol)
        if code is None or not all(map(_load_cached, code.callees)):
            return False
        _compiled[symbol] = code
    return True


def _compile(text: str, target: Target) -> bytes:
    machine = _machine(target.triple, target.cpu, target.features)
    module = llvm.parse_assembly(text, llvm.create_context())
    module.data_layout = str(machine.target_data)
    if target.checked:
        _verify(module)
    _tidy(module, machine)
    return bytes(machine.emit_object(module))


def _verify(module: Any) -> None:
    try:
        module.verify()
    except RuntimeError as error:
        if "does not dominate" not in str(error):
            raise
        raise TypeError("a value is used after the loop or the branch that computed it: keep it in a `Var`") from error


def _tidy(module: Any, machine: Any) -> None:
    """Put variables in registers and loops in shape, and no more.

    Kernels arrive vectorised and unrolled as their authors want them, so LLVM's standard pipeline would double the
    time to compile and gain nothing.
    """
    passes = llvm.create_new_module_pass_manager()
    if hasattr(passes, "add_sroa_pass"):
        simplify = passes.add_simplify_cfg_pass
        arguments = [llvm.create_pass_builder(machine, llvm.PipelineTuningOptions())]
    else:  # llvmlite 0.44 has these passes only in its older manager
        passes = llvm.create_module_pass_manager()
        simplify, arguments = passes.add_cfg_simplification_pass, []
    passes.add_sroa_pass()
    simplify()
    passes.add_loop_rotate_pass()
    simplify()
    passes.run(module, *arguments)


@functools.cache
def _machine(triple: str, cpu: str, features: str) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    if "windows" in triple:  # LLVM's run-time linker is reliable only for ELF there
        triple += "-elf"
    model = "small" if _LINKS_IN_ONE_BLOCK else "large"
    return llvm.Target.from_triple(triple).create_target_machine(cpu, features, opt=2, reloc="pic", codemodel=model)


@functools.cache
def _linker() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler(use_jit_link=_LINKS_IN_ONE_BLOCK, suppress_errors=True)
