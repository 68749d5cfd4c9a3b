"""What `load` makes of its options, and what the engine then tells of itself."""

import annotationlib
import inspect
import json
import shutil
from dataclasses import fields
from pathlib import Path

import pytest

import onelook
from onelook.engine import loading
from onelook.engine.options import LoadOptions
from support.requests import ask, largest_error, probabilities, text_body


@pytest.fixture
def calibration(tmp_path):
    def write(**content):
        (tmp_path / "calibration.json").write_text(json.dumps(content))
        return tmp_path / "calibration.json"

    return write


def test_load_takes_exactly_the_declared_options_and_the_manual_lists_them():
    names = [option.name for option in fields(LoadOptions)]
    assert list(inspect.signature(onelook.load).parameters) == names
    manual = (Path(__file__).parents[2] / "docs/python.md").read_text(encoding="utf-8")
    assert [name for name in names if f"| `{name}` |" not in manual] == []


@pytest.mark.parametrize("name", onelook.__all__)
def test_public_annotations_name_nothing_that_only_a_type_checker_imports(name):
    public = getattr(onelook, name)
    methods = [method for method in vars(public).values() if inspect.isfunction(method)]
    for function in [public, *methods]:
        annotations = annotationlib.get_annotations(function, format=annotationlib.Format.FORWARDREF)
        assert "ForwardRef" not in repr(annotations), function


def test_a_calibration_changes_the_answers_and_the_fingerprint_but_not_the_models(engine, load, calibration):
    model = {"name": engine.info.model, "fingerprint": engine.info.model_fingerprint}
    calibrated = load(calibration=calibration(model=model, temperatures={"choice": 0.5}))
    squared = {
        name: {option: p**2 / sum(q**2 for q in own.values()) for option, p in own.items()}
        for name, own in probabilities(ask(engine, text_body())).items()
    }
    assert largest_error(ask(calibrated, text_body()), squared) < 1e-5
    assert (engine.info.calibration, calibrated.info.calibration.temperatures) == (None, {"choice": 0.5})
    assert calibrated.info.fingerprint not in engine.info.known_fingerprints
    assert calibrated.info.model_fingerprint == engine.info.model_fingerprint
    assert load(calibration=calibration(model=model)).info.fingerprint == engine.info.fingerprint


def test_another_models_calibration_is_refused(load, calibration):
    with pytest.raises(onelook.SetupError, match="fitted to other"):
        load(calibration=calibration(model={"name": "other", "fingerprint": "0"}, temperatures={"choice": 2}))


@pytest.mark.parametrize("options", [{"recipe": "stock"}, {"max_pixels": 64 * 64}, {"dtype": "int16"}], ids=str)
def test_each_option_that_decides_answers_changes_the_fingerprint(engine, load, options):
    assert load(warm_up=False, **options).info.fingerprint != engine.info.fingerprint


def test_options_that_decide_no_answer_leave_the_fingerprint(engine, load):
    other = load(threads=1, cache_size=0, slice_tokens=16, max_waiting=1, warm_up=False)
    assert other.info.fingerprint == engine.info.fingerprint


def test_adapter_none_leaves_out_an_adapter_beside_the_weights(load, checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint / "base", tmp_path / "merged")
    shutil.copytree(checkpoint / "adapter/text", folder, dirs_exist_ok=True)
    expected = probabilities(ask(load(adapter=None, recipe="cua"), text_body()))
    with onelook.load(folder, adapter="none", recipe="cua", device="cpu", dtype="float32") as bare:
        assert largest_error(ask(bare, text_body()), expected) < 1e-6


def test_no_small_file_is_needed_after_loading(engine, checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint / "base", tmp_path / "base")
    with onelook.load(folder, device="cpu", dtype="float32", warm_up=False) as copy:
        for file in folder.iterdir():
            if file.suffix != ".safetensors":
                file.unlink()
        ours, usual = (each.generate("Hi", max_tokens=3).result().token_ids for each in (copy, engine))
        assert ours == usual


def test_info_names_the_kernels_in_use(engine, load):
    plain = load(reference=True, warm_up=False)
    assert "" != engine.info.kernels != plain.info.kernels
    assert (engine.info.graphs, engine.info.fallbacks) == ((), ())


def test_a_small_models_cache_is_small_unless_one_is_asked_for(load):
    sizes = [load(warm_up=False, **given)._worker.runner.cache.capacity for given in ({}, {"cache_size": 10**9})]
    assert sizes == [loading.SMALLEST_CACHE_SIZE, 10**9]
