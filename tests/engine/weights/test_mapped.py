"""Between processes, tensors are shared through files in the cache folder."""

import os
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import psutil
import pytest

from tests.engine.session.support import model, normal
from tests.engine.support import assert_same
from trunkline import cache
from trunkline.weights import derive, intern, mapped

ARRAY = normal(41, 200, 100)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (root := tmp_path / "cache").mkdir()
    if kernels := cache.folder("kernels"):
        (root / "kernels").symlink_to(kernels)  # so that the processes need not compile
    monkeypatch.setenv("TRUNKLINE_CACHE_DIR", str(root))
    monkeypatch.setenv(mapped.SWITCH, "1")
    return cache.folder("weights")


def mapped_files(folder, pid="self"):
    lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
    return {tuple(line.split()[4:]) for line in lines if str(folder) in line}


_SERVE = """
import sys, numpy, trunkline
session = trunkline.InferenceSession(sys.argv[1])
print(*session.run(None, {"i": numpy.int64([3])})[0][0, :4], flush=True)
sys.stdin.read()
"""


def test_two_processes_map_the_same_files(tmp_path, folder):
    table, weight = normal(0, 500, 160), normal(1, 160, 160)
    proto = model("g (int64[n] i) => (y) { e = Gather(table, i)\n y = MatMul(e, w) }", {"table": table, "w": weight})
    (path := tmp_path / "m.onnx").write_bytes(proto.SerializeToString())

    def start():
        command = [sys.executable, "-c", _SERVE, path]
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def assert_answers(process):
        assert_same(np.float32(process.stdout.readline().split()), (table[3] @ weight)[:4], atol=1e-4)

    with start() as first:
        assert_answers(first)
        with start() as second:
            assert_answers(second)
            files = [mapped_files(folder, process.pid) for process in (first, second)]
    assert files[0] == files[1] and len(files[0]) == 2, "the table and the packed weight"


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16, np.int64, bool])
def test_a_derived_tensor_is_made_once_and_unmapped_with_its_last_user(folder, dtype):
    source, expected, descriptors = intern(np.float32([1])), np.tile(ARRAY, 4).astype(dtype), psutil.Process().num_fds()
    derive("example", [source], expected.copy)
    assert not mapped_files(folder)
    again = derive("example", [source], lambda: pytest.fail("it was made again"))
    assert_same(again.array, expected, rtol=0, atol=0)
    assert len(mapped_files(folder)) == 1 and not again.array.flags.writeable
    assert psutil.Process().num_fds() == descriptors


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-5000], lambda data: data + b"\0", lambda data: data[:9] + b"!" + data[10:]],
    ids=["empty", "truncated", "longer", "one byte"],
)
def test_a_damaged_entry_is_rebuilt(folder, damage):
    intern(ARRAY)
    (entry,) = folder.iterdir()
    whole = entry.read_bytes()
    entry.write_bytes(damage(whole))
    assert_same(intern(ARRAY).array, ARRAY, rtol=0, atol=0)
    assert [path.read_bytes() for path in folder.iterdir()] == [whole]


def test_an_entry_of_another_engine_or_under_another_name_is_not_used(folder, monkeypatch):
    source = intern(np.float32([1]))
    derive("packed", [source], ARRAY.copy)
    (stale,) = folder.iterdir()
    name = stale.name.replace(mapped._engine_digest(), "newer")
    monkeypatch.setattr(mapped, "_engine_digest", lambda: "newer")
    assert_same(derive("packed", [source], lambda: 2 * ARRAY).array, 2 * ARRAY)
    stale.replace(folder / name)
    assert_same(derive("packed", [source], lambda: 2 * ARRAY).array, 2 * ARRAY)


def test_the_longest_unused_entries_are_evicted_and_their_users_unharmed(folder, monkeypatch):
    limit = int(3.5 * ARRAY.nbytes)
    monkeypatch.setenv("TRUNKLINE_CACHE_BYTES", str(limit))
    held = [intern(ARRAY + number) for number in range(3)]
    for age, weight in enumerate(held):
        os.utime(folder / mapped._name(weight.key), (age, age))
    mapped.fetch(held[0].key)
    held.append(intern(ARRAY + 3))
    assert [mapped.fetch(weight.key) is not None for weight in held] == [True, False, True, True]
    too_large = intern(np.tile(ARRAY, 4))
    assert sum(path.stat().st_size for path in folder.iterdir()) <= limit
    assert_same([held[1].array, too_large.array], [ARRAY + 1, np.tile(ARRAY, 4)], rtol=0, atol=0)


def test_a_folder_that_others_can_write_to_is_not_used(tmp_path, monkeypatch, caplog):
    (unsafe := tmp_path / "open/weights").mkdir(parents=True)
    unsafe.chmod(0o777)
    monkeypatch.setenv("TRUNKLINE_CACHE_DIR", str(unsafe.parent))
    assert_same(intern(ARRAY).array, ARRAY)
    assert not list(unsafe.iterdir()) and "other users can write" in caplog.text


def test_nothing_is_written_without_the_switch(folder, monkeypatch):
    monkeypatch.delenv(mapped.SWITCH)
    intern(ARRAY).page_out()
    assert not list(folder.iterdir())
