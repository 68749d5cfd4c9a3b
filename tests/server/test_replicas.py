"""What is decided before Ray starts. Nothing here starts it."""

import pytest

from onelook.engine.options import LoadOptions
from onelook.protocol.errors import SetupError
from onelook.server.ray_app.placement import ReplicaOptions, local_placement
from support.batches import run

ray = pytest.importorskip("ray")
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:ray.*")


@pytest.fixture(autouse=True)
def ray_never_starts(monkeypatch):
    monkeypatch.setattr(ray, "init", lambda *_, **__: pytest.fail("Ray was about to start"))
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 8)
    monkeypatch.setattr("onelook.cli.serve.start_log", lambda _: None)
    monkeypatch.delenv("ONELOOK_API_KEY", raising=False)


@pytest.mark.parametrize(
    ("replicas", "cards", "model", "share"),
    [
        (2, 0, {}, (4, 0)),
        (3, 0, {"threads": 5}, (5, 0)),
        (12, 0, {}, (1, 0)),
        (2, 4, {}, (4, 1)),
        (3, 2, {}, (2, 0.5)),
        (3, 1, {}, (2, 0.33)),
        (2, 4, {"device": "cpu"}, (4, 0)),
    ],
)
def test_replicas_share_the_cores_and_cards_evenly(replicas, cards, model, share):
    found = local_placement(ReplicaOptions(replicas, None, None, None), model, {"CPU": 16, "GPU": cards})
    assert (found.threads, found.gpus) == share


@pytest.mark.parametrize(("replicas", "gpus", "model"), [(17, None, {}), (2, None, {"threads": 9}), (3, 0.6, {})])
def test_a_share_that_ray_could_never_place_is_refused(replicas, gpus, model):
    with pytest.raises(SetupError):
        local_placement(ReplicaOptions(replicas, None, gpus, None), model, {"CPU": 16, "GPU": 2})


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--gpus 1", "need --replicas"),
        ("--replicas 1 --host 0.0.0.0", "other machines could use"),
        ("--replicas 1 --port 0 --model demo", "already imported"),
        ("--replicas 1 --ray-address auto --threads 1", "other machines could use"),
        ("--replicas 1 --ray-address auto --no-auth", "say what each replica gets"),
        ("--replicas 1 --ray-address local --no-auth --threads 1", "HOST:PORT or auto"),
        ("--replicas 1 --ray-address auto --no-auth --gpus 1 --device cuda:1", "Ray picks each replica's GPU"),
        ("--replicas 1 --ray-address auto --no-auth --threads 1 --device cuda", "contradicts"),
    ],
)
def test_unsafe_or_impossible_flags_are_refused(flags, cause):
    assert cause in str(run("serve", *flags.split()).exception)


def test_the_import_path_needs_a_key_and_known_arguments():
    from onelook.server.ray_app import build

    with pytest.raises(SetupError, match="ONELOOK_API_KEY"):
        build({"threads": 1})
    with pytest.raises(SetupError, match="api_key"):
        build({"api_key": "in a config"})


def test_the_import_path_takes_every_load_option_as_a_config_or_a_command_line_writes_it():
    from onelook.server.ray_app.deployment import Arguments

    options = Arguments(calibration="c.json", threads="2", warm_up="false", cache_size="4GiB").load_options()
    assert options == LoadOptions(calibration="c.json", threads=2, warm_up=False, cache_size=4 * 2**30)
