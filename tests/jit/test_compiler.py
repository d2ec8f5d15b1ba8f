"""Targets, linking and the cache."""

import dataclasses
import io
import shutil
import sys
from pathlib import Path

import pytest
import torch
from elftools.elf.elffile import ELFFile

import anystride
from anystride.attention.cpu.backward_kernel import attend_backward
from anystride.attention.cpu.forward_kernel import attend, merge_chunks
from anystride.contraction.cpu.kernel import contract
from anystride.core.operands import FLOATING
from anystride.jit import Kernel, cache, compiler, transfer
from anystride.jit.function import VOID, current
from anystride.jit.target import TARGETS, runnable, selected
from anystride.pair.cpu.kernels import project, project_backward
from anystride.ragged.cpu.product_kernel import multiply_pieces
from anystride.ragged.cpu.softmax import softmax_pieces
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
        attend,
        merge_chunks,
        attend_backward,
        contract,
        project,
        project_backward,
        multiply_pieces,
        softmax_pieces,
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
    def needy(cell):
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
    cache.write(cache.Code("taken", b"code", [], {}))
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
