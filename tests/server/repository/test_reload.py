import asyncio
import random
import shutil
import weakref

import numpy as np
import pytest

from tests.server.repository.support import scaler, write, write_with_external_data
from trunkline_server.errors import InvalidRequest, NotFound, Unavailable
from trunkline_server.repository import RepositoryError
from trunkline_server.settings import memory_limit

WIDE = 256
ONE_WIDE_MODEL = WIDE * WIDE * 4


def test_a_new_version_takes_over_once_its_files_are_still(serve, root):
    served = serve({"m/1/model.onnx": scaler(1), "other.onnx": scaler(9)})
    other = served.repository.get("other")
    write(root, {"m/2/model.onnx": scaler(2)})
    served.poll(looks=1)
    assert served.factor("m") == 1
    served.poll(looks=1)
    assert served.factor("m") == 2
    with pytest.raises(NotFound):
        served.factor("m", "1")
    assert served.repository.get("other") is other


@pytest.mark.parametrize("path", ["m/1/model.onnx", "m/2/model.onnx"])
def test_a_half_copied_file_leaves_the_old_model_serving(serve, root, path):
    served = serve({"m/1/model.onnx": scaler(1)})
    whole = scaler(2).SerializeToString()
    for length in range(0, len(whole) - 20, 13):
        write(root, {path: whole[:length]})
        served.poll()
        assert (served.factor("m"), served.repository.ready) == (1, True)
        assert any(row.reason for row in served.repository.index())
    write(root, {path: whole})
    served.poll()
    assert served.factor("m") == 2
    assert not any(row.reason for row in served.repository.index())


def test_external_data_that_arrives_late_is_waited_for(serve, root, tmp_path):
    served = serve({"m/1/model.onnx": scaler(1)})
    write_with_external_data(tmp_path / "model.onnx", scaler(2), "weights")
    write(root, {"m/2/model.onnx": (tmp_path / "model.onnx").read_bytes()})
    served.poll()
    assert served.factor("m") == 1
    shutil.copy(tmp_path / "weights", root / "m/2")
    served.poll()
    assert served.factor("m") == 2


def test_settings_reload_and_untouched_versions_are_kept(serve, root):
    served = serve({"m/1/model.onnx": scaler(1), "m/2/model.onnx": scaler(2)})
    second = served.repository.get("m")
    write(root, {"m/model.toml": 'versions = "all"'})
    served.poll()
    assert (served.repository.versions("m"), served.repository.get("m")) == (["1", "2"], second)
    write(root, {"m/model.toml": "versions ="})
    served.poll()
    assert served.repository.versions("m") == ["1", "2"]
    write(root, {"m/model.toml": "priority = 1"})
    served.poll()
    assert served.repository.get("m").config.priority == 1


def test_models_come_and_go_and_readiness_heeds_only_those_of_start_up(serve, root):
    served = serve({"bad.onnx": b"\xff", "old.onnx": scaler(1)})
    assert not served.repository.ready
    write(root, {"bad.onnx": scaler(2), "new.onnx": scaler(3), "worse.onnx": b"\xff"})
    (root / "old.onnx").unlink()
    served.poll()
    assert served.loaded() == [("bad", "1"), ("new", "1")]
    assert served.repository.ready


def test_a_repository_that_cannot_be_read_unloads_nothing(serve, root):
    served = serve({"m.onnx": scaler(2)})
    root.rename(root.with_name("unmounted"))
    for _ in range(2):
        with pytest.raises(RepositoryError):
            served.poll(looks=1)
    assert served.factor("m") == 2


def test_reloads_under_traffic_fail_no_request_and_free_the_old_sessions(serve, root):
    served = serve({"m.onnx": scaler(0)})
    sessions, answers = [], []

    async def client():
        while not answers or answers[-1] < 5:
            answers.append((await served.ask("m", x=np.ones((1, 4), np.float32)))["y"][0, 0])

    async def operator():
        for factor in range(1, 6):
            sessions.append(weakref.ref(served.repository.get("m").session))
            write(root, {"m.onnx": scaler(factor)})
            await served.repository.poll()
            await served.repository.poll()

    async def together():
        await asyncio.gather(operator(), *(client() for _ in range(4)))
        async with asyncio.timeout(30):
            while any(session() for session in sessions):
                await asyncio.sleep(0.01)

    served.run(together())
    assert set(answers) == set(range(6))
    assert served.repository.get("m").stats.successes == len(answers)


def test_control_is_off_by_default(serve):
    served = serve({"m.onnx": scaler(1)})
    for call in (served.repository.load, served.repository.unload):
        with pytest.raises(Unavailable, match="model-control-mode"):
            served.run(call("m"))


def test_explicit_control(serve, root):
    served = serve({"a.onnx": scaler(1), "b.onnx": scaler(2)}, model_control_mode="explicit", load_model=["a"])
    repository = served.repository
    assert [(row.name, row.state) for row in repository.index()] == [("a", "READY"), ("b", "UNAVAILABLE")]
    write(root, {"a.onnx": scaler(5), "c.onnx": scaler(3), "d.onnx": b"\xff"})
    served.poll()
    assert served.factor("a") == 1
    for name in "ac":
        served.run(repository.load(name))
    assert (served.factor("a"), served.factor("c")) == (5, 3)
    with pytest.raises(InvalidRequest, match="failed to load 'd'"):
        served.run(repository.load("d"))
    served.run(repository.load("c", '{"max_batch_size": 3}'))
    assert repository.get("c").config.max_batch_size == 3
    served.run(repository.unload("a"))
    with pytest.raises(Unavailable, match="not loaded"):
        served.factor("a")
    assert repository.ready


def test_first_use_loads_once_and_survives_a_caller_that_leaves(serve, caplog):
    served = serve({"m.onnx": scaler(2)}, load_on_demand=True)
    assert (served.loaded(), served.repository.ready, served.repository.is_ready("m")) == ([], True, True)

    async def crowd():
        first, *others = [asyncio.create_task(served.repository.resolve("m")) for _ in range(5)]
        await asyncio.sleep(0)
        first.cancel()
        return await asyncio.gather(*others)

    assert set(served.run(crowd())) == {served.repository.get("m")}


def test_eviction_keeps_the_most_recently_used_within_the_budget(serve):
    files = {f"m{factor}.onnx": scaler(factor, WIDE) for factor in range(1, 5)}
    served = serve(files, load_on_demand=True, model_memory_budget=int(2.5 * ONE_WIDE_MODEL))
    used = []
    for factor in random.Random(0).choices(range(1, 5), k=14):
        assert served.factor(f"m{factor}", width=WIDE) == factor
        used = [*(name for name in used if name != f"m{factor}"), f"m{factor}"]
        assert {name for name, _ in served.loaded()} == set(used[-2:])


def test_shared_weights_count_once_and_without_eviction_the_budget_refuses(serve):
    files = {f"{name}.onnx": scaler(1, WIDE) for name in "abc"} | {"d.onnx": scaler(2, WIDE)}
    served = serve(files, model_memory_budget=int(1.5 * ONE_WIDE_MODEL))
    assert [name for name, _ in served.loaded()] == ["a", "b", "c"]
    assert "past the budget" in served.failure("d")


def test_the_containers_limit_is_read(tmp_path):
    write(tmp_path, {"unlimited": "max\n", "limited": "1000000\n"})
    assert memory_limit([tmp_path / "unlimited", tmp_path / "absent", tmp_path / "limited"]) == 1_000_000


def test_a_model_is_prepared_before_it_takes_traffic_and_derives_once(serve, root):
    served, built, serving = serve({"m/1/model.onnx": scaler(1)}), [], []

    def build(session, tag):
        built.append(tag)
        return session

    async def prepare(model):
        await model.derive(build, 7)
        serving.append(served.loaded())

    served.repository.preparations.append(prepare)
    write(root, {"m/2/model.onnx": scaler(2)})
    served.poll()
    assert (serving, served.loaded()) == ([[("m", "1")]], [("m", "2")])
    new = served.repository.get("m")
    assert served.run(new.derive(build, 7)).stats is new.stats
    assert built == [7]
