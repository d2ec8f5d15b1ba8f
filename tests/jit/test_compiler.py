"""Targets, linking and the cache."""

import dataclasses
import io
import os
import shutil
import stat
import sys
from pathlib import Path

import pytest
import torch
from elftools.elf.elffile import ELFFile

import anystride
from anystride.attention.cpu.backward_kernel import attend_backward
from anystride.attention.cpu.forward_kernel import attend_forward, merge_splits
from anystride.contraction.cpu.gemm_kernel import KERNELS, Route
from anystride.contraction.cpu.kernel import contract
from anystride.core import process
from anystride.core.operands import FLOATING
from anystride.dense.cpu.norm import normalise
from anystride.jit import Direct, Kernel, cache, compiler, transfer
from anystride.jit.function import VOID, current
from anystride.jit.target import TARGETS, runnable, selected
from anystride.pair.cpu.kernels import project, project_backward
from anystride.ragged.cpu import product_kernel
from anystride.ragged.cpu.components import measure
from anystride.ragged.cpu.softmax import softmax_lines
from tests.jit.running import run

SCRIPT = """
    import torch, anystride
    from anystride.jit import compiler, target
    built, build = [], compiler._compile
    compiler._compile = lambda *arguments: built.append(1) or build(*arguments)
    for x in (torch.randn(3, 40, 8), torch.randn(2, 5, 33, 77).mT):
        arguments = x, x, x, None, 0.0, x.ndim == 4
        found = anystride.scaled_dot_product_attention(*arguments)
        torch.testing.assert_close(found, torch.nn.functional.scaled_dot_product_attention(*arguments))
        print(len(built))
    print(target.selected().name)
"""


@pytest.mark.parametrize("name", TARGETS)
def test_everything_compiles_for_every_target_and_needs_no_library(name):
    target = TARGETS[name]
    symbols = [transfer.compile_loader(x, False, torch.float32, target) for x in (torch.bool, torch.int8, torch.int64)]
    for stored, dtype in [(x, torch.float32) for x in FLOATING if x != torch.float64] + [
        (torch.float32, torch.float64),
        (torch.float64,) * 2,
    ]:
        symbols += [
            transfer.compile_loader(stored, False, dtype, target),
            transfer.compile_storer(stored, dtype, target, streams=True),
        ]
    for kernel in (
        attend_forward,
        merge_splits,
        attend_backward,
        contract,
        KERNELS[Route.PLAIN],
        KERNELS[Route.GEMV],
        normalise,
        project,
        project_backward,
        measure,
        product_kernel.KERNELS[False],
        softmax_lines,
    ):
        codes = [kernel.compile(dtype, target) for dtype in (torch.float32, torch.float64)]
        symbols += [symbol for code in codes for symbol in (code.symbol, *code.callees)]
    for symbol in symbols:
        code = compiler._compiled[symbol]
        image = ELFFile(io.BytesIO(code.image))
        assert image.get_machine_arch() == ("AArch64" if name == "neon" else "x64")
        table = image.get_section_by_name(".symtab").iter_symbols()
        assert {x.name for x in table if x.name and x["st_shndx"] == "SHN_UNDEF"} == set(code.callees), symbol


def test_an_unresolved_symbol_is_refused():
    @Kernel
    def needy():
        current().call("__a_helper_that_nothing_provides", VOID, [])

    with pytest.raises(RuntimeError, match=r"not found|materialize"):
        run(needy, torch.float32, {}, {})


@pytest.mark.skipif(sys.platform != "linux", reason="relies on where Linux puts a new mapping")
@pytest.mark.parametrize("in_one_block", [True, False])
def test_linking_where_small_and_large_mappings_land_gigabytes_apart(python, tmp_path, in_one_block):
    script = f"""
        import ctypes, mmap, torch, anystride
        from anystride.jit import compiler
        compiler._LINKS_IN_ONE_BLOCK &= {in_one_block}
        library, size = ctypes.CDLL(None), ctypes.c_size_t
        library.mmap.restype, library.mmap.argtypes = size, [size, size, *[ctypes.c_int] * 3, ctypes.c_long]
        library.munmap.argtypes = [size, size]

        def reserve(length):
            return library.mmap(0, length, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)

        page, wide = mmap.PAGESIZE, 8 << 30
        start = reserve(wide)
        for length in (1 << 20, page):  # Fill every gap above it.
            any(reserve(length) < start for _ in range(50_000))
        for hole in range(1, 2000):  # Single pages now go to its top, and all else beneath it.
            library.munmap(start + wide - 2 * hole * page, page)
        x = torch.randn(2, 40, 16)
        found, x = anystride.scaled_dot_product_attention(x, x, x, backend="cpu"), x.double()
        print(float((found - (x @ x.mT / 4).softmax(-1) @ x).abs().max()))
    """
    assert float(python(script, ANYSTRIDE_CACHE_DIR=str(tmp_path))) < 1e-5


@pytest.mark.parametrize("name", runnable())
def test_the_environment_narrows_the_target(python, name):
    assert python(SCRIPT, ANYSTRIDE_CPU=name).split()[-1] == name


def test_a_target_that_the_processor_lacks(python):
    with pytest.raises(AssertionError, match="ANYSTRIDE_CPU is 'altivec', but this processor runs only"):
        python(SCRIPT, ANYSTRIDE_CPU="altivec")


def test_the_life_of_a_cache(python, tmp_path):
    def compilations(folder=tmp_path / "cache", **environment):
        first, second, _ = python(SCRIPT, ANYSTRIDE_CACHE_DIR=str(folder), **environment).split()
        assert first == second, "new sizes, layouts and options compile nothing"
        return int(first)

    everything = compilations()
    entries = sorted((tmp_path / "cache").iterdir())
    assert len(entries) == everything > 0 and compilations() == 0

    entries[0].write_bytes(entries[0].read_bytes()[:-9])
    entries[1].write_bytes(entries[1].read_bytes()[:-200] + bytes(range(200)))
    entries[2].write_bytes(entries[3].read_bytes())
    entries[4].unlink()
    assert compilations() == 4 and compilations() == 0

    assert compilations(entries[0] / "beneath a file") == everything

    edited = shutil.copytree(Path(anystride.__file__).parent, tmp_path / "edited" / "anystride")
    with (edited / "jit" / "lanes.py").open("a") as file:
        file.write("# an edit to a helper\n")
    assert compilations(PYTHONPATH=str(edited.parent)) == everything


def test_symbols_tell_targets_and_variants_apart():
    target = selected()
    others = [
        dataclasses.replace(target, **change)
        for change in ({"cpu": "x"}, {"features": "+x"}, {"checked": not target.checked})
    ]
    symbols = [compiler.symbol_for(run, variant, x) for variant in (1, 2) for x in (target, *others)]
    assert len(set(symbols)) == len(symbols)


def test_a_failed_write_leaves_nothing_behind(tmp_path, monkeypatch):
    monkeypatch.setenv("ANYSTRIDE_CACHE_DIR", str(tmp_path))
    (tmp_path / "taken").mkdir()
    cache.write(cache.Code("taken", b"code", []))
    assert [x.name for x in tmp_path.iterdir()] == ["taken"] and cache.read("taken") is None


def test_code_is_not_filed_under_a_version_that_arrived_after_the_import(python, tmp_path):
    shutil.copytree(Path(anystride.__file__).parent, tmp_path / "anystride", ignore=shutil.ignore_patterns("*.pyc"))
    script = """
        import os, pathlib, torch, anystride
        if os.environ["UPGRADE"]:
            with pathlib.Path(anystride.__file__).open("a") as file:
                file.write("# another version\\n")
        anystride.einsum("i->", torch.ones(3))
        print(len(os.listdir(os.environ["ANYSTRIDE_CACHE_DIR"])))
    """
    places = {"PYTHONPATH": str(tmp_path), "ANYSTRIDE_CACHE_DIR": str(tmp_path / "kernels")}
    mixed, upgraded = (int(python(script, UPGRADE=x, **places)) for x in ("1", ""))
    assert upgraded == 2 * mixed


def test_closures_of_one_function_are_different_kernels():
    def filling(number):
        @Kernel
        def fill(x: Direct):
            x.as_view(torch.float32).set((0, 0, 0), number)

        return fill

    x = torch.zeros(1)
    for number in (1.0, 2.0):
        run(filling(number), torch.float32, {}, {"x": x})
        assert x.item() == number


def test_the_version_is_in_the_key(monkeypatch):
    before = process.identity_of_package()
    monkeypatch.setattr(process, "VERSION", "99")
    assert process.identity_of_package() != before


def test_a_frozen_program_is_known_by_its_executable(monkeypatch, tmp_path):
    monkeypatch.setattr(process.importlib.resources, "files", lambda _: tmp_path / "no sources")
    monkeypatch.setattr(sys, "executable", str(program := tmp_path / "program"))
    identities = []
    for content in ("one build", "and another"):
        program.write_text(content)
        identities += [process.identity_of_package(), process.identity_of_package()]
    assert identities[0] == identities[1] != identities[2]


def test_a_zipped_install_keeps_its_kernels_apart_from_another_build(python, tmp_path):
    script = """
        import os, torch, anystride
        assert ".zip" in anystride.__file__ and anystride.einsum("i->", torch.ones(3)) == 3
        print(len(os.listdir(os.environ["ANYSTRIDE_CACHE_DIR"])))
    """
    package = shutil.copytree(
        Path(anystride.__file__).parent, tmp_path / "build" / "anystride", ignore=shutil.ignore_patterns("__pycache__")
    )

    def entries():
        archive = shutil.make_archive(tmp_path / "library", "zip", package.parent)
        return int(python(script, PYTHONPATH=archive, ANYSTRIDE_CACHE_DIR=str(tmp_path / "kernels")))

    first, again = entries(), entries()
    with (package / "jit" / "lanes.py").open("a") as file:
        file.write("# an edit to a helper\n")
    assert 0 < first == again == entries() // 2


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ANYSTRIDE_CACHE_DIR", str(tmp_path / "kernels"))
    monkeypatch.setattr(process, "_warned", set())
    umask = os.umask(0o022)
    yield tmp_path / "kernels"
    os.umask(umask)


def entry(number):
    return cache.Code(f"kernel_{number:032x}", bytes(1000), [])


posix = pytest.mark.skipif(os.name != "posix", reason="needs owners and modes")


@posix
@pytest.mark.parametrize("umask", [0o022, 0o002, 0, 0o077])
def test_others_may_read_a_new_cache_but_not_write_to_it(folder, umask):
    os.umask(umask)
    cache.write(entry(0))
    assert [stat.S_IMODE(x.stat().st_mode) for x in (folder, *folder.iterdir())] == [0o755, 0o644]


@posix
@pytest.mark.parametrize(("of_folder", "of_file"), [(0o777, 0o644), (0o1777, 0o644), (0o775, 0o644), (0o755, 0o664)])
def test_what_another_user_can_write_is_not_run(folder, of_folder, of_file, recwarn):
    cache.write(entry(0))
    assert cache.read(entry(0).symbol) == entry(0)
    (folder / entry(0).symbol).chmod(of_file)
    folder.chmod(of_folder)
    assert [cache.read(entry(0).symbol) for _ in range(2)] == [None, None]
    cache.write(entry(0))
    assert (cache.read(entry(0).symbol) is not None) == (of_folder == 0o755)
    (warning,) = recwarn
    assert "another user can write" in str(warning.message)


@posix
@pytest.mark.parametrize(
    ("owner", "user", "trusted"), [(0, 1000, True), (1000, 1000, True), (1001, 1000, False), (1000, 0, False)]
)
def test_only_the_users_own_entries_and_roots_are_run(folder, monkeypatch, recwarn, owner, user, trusted):
    cache.write(entry(0))
    status = os.stat_result((stat.S_IFREG | 0o644, 0, 0, 1, owner, owner, 0, 0, 0, 0))
    monkeypatch.setattr(os, "fstat", lambda _: status)
    monkeypatch.setattr(Path, "stat", lambda *_, **__: status)
    monkeypatch.setattr(os, "geteuid", lambda: user)
    found = cache.read(entry(0).symbol)
    monkeypatch.undo()
    assert (found, len(recwarn)) == ((entry(0), 0) if trusted else (None, 1))


def test_the_entries_used_longest_ago_are_dropped_and_nothing_else(folder, monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 10_000)
    monkeypatch.setattr(cache, "_room", 0)
    folder.mkdir()
    (notes := folder / "notes.txt").write_bytes(bytes(50_000))
    os.utime(notes, (0, 0))
    for number in range(30):
        cache.write(entry(number))
        os.utime(folder / entry(number).symbol, (number, number))
        assert cache.read(entry(0).symbol) == entry(0)
    assert {x.name for x in folder.iterdir()} == {"notes.txt", *(entry(n).symbol for n in (0, *range(22, 30)))}


def test_a_linker_that_fails_means_one_warning_and_the_reference(python):
    script = """
        import warnings, llvmlite.binding, pytest, torch

        def refuse(*_):
            raise RuntimeError("no executable memory")

        llvmlite.binding.JITLibraryBuilder.link = refuse
        import anystride
        from anystride.cli import doctor

        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            anystride.matmul(torch.ones(2, 2), torch.ones(2, 2))
            print(*[x.message for x in warned])
        print({doctor._checked(family, torch.device("cpu"))[1][:12] for family in doctor.FAMILIES.values()})
        with pytest.raises(RuntimeError, match="cannot load compiled code"):
            anystride.einsum("i,i", torch.ones(2), torch.ones(2), backend="cpu")
    """
    warning, outcomes = python(script).splitlines()
    assert "'reference' back end" in warning and "(no executable memory)" in warning
    assert outcomes == "{'on reference'}"


def test_a_later_failure_to_link_says_what_failed(python):
    script = """
        import anystride, llvmlite.binding, pytest, torch

        def refuse(*_):
            raise RuntimeError("relocation out of range")

        llvmlite.binding.JITLibraryBuilder.link = refuse
        print(pytest.raises(RuntimeError, anystride.einsum, "i,i", torch.ones(2), torch.ones(2)).value)
    """
    assert "cannot load compiled code into this process (relocation out of range)" in python(script)
