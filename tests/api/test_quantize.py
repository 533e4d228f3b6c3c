import json
import os
import subprocess
import sys

import pytest

import kiln.api
from kiln.api import InputError, Recipe, UnsoundBundle, calibrate, load_recipe, promote, quantize, release, verify
from kiln.cli.main import main
from kiln.core.bundle.manifest import Verification

TEXTS = [f"Pot {number} was fired for {number * 7} hours." for number in range(6)]
CHATS = [[{"role": "user", "content": text}, {"role": "assistant", "content": "Well done."}] for text in TEXTS]
QUICK = {"preset": "intel", "samples": 4, "max_tokens": 32}
HEAVY = ("torch", "transformers", "prefect", "mlflow", "numpy", "scipy", "pyarrow", "huggingface_hub")
SCRIPT = f"""
import sys
import kiln.api, kiln.cli.main
print([name for name in {HEAVY} if name in sys.modules])
kiln.api.quantize(sys.argv[1], data={TEXTS}, output=sys.argv[2], samples=4, max_tokens=32, sensitivity=True)
print([name for name in ("prefect", "mlflow") if name in sys.modules])
import kiln.tasks.bundle  # which `promote` does before it has told Prefect where its home is
assert "prefect" not in sys.modules
"""


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("KILN_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


def test_a_script_imports_nothing_heavy_and_quantizes_without_prefect_or_mlflow(tiny_source, tmp_path):
    done = subprocess.run([sys.executable, "-P", "-c", SCRIPT, tiny_source(), tmp_path / "out"], capture_output=True)
    assert (done.returncode, done.stdout.split()) == (0, [b"[]", b"[]"]), done.stderr.decode()
    assert verify(tmp_path / "out").is_tuned


def test_the_package_says_that_it_is_typed():
    assert "py.typed" in os.listdir(kiln.api.__path__[0])  # noqa: PTH208


@pytest.mark.parametrize(("column", "rows"), [("text", TEXTS), ("messages", CHATS)])
def test_rows_in_memory_give_the_bundle_that_their_file_gives(tiny_source, tmp_path, column, rows):
    datasets = pytest.importorskip("datasets")
    file = tmp_path / "rows.jsonl"
    file.write_text("".join(json.dumps({column: row}) + "\n" for row in rows))
    forms = (file, rows, iter(rows), datasets.Dataset.from_dict({"id": range(6), column: rows}))
    outcomes = [quantize(tiny_source(), data=data, output=tmp_path / f"{at}", **QUICK) for at, data in enumerate(forms)]
    manifests = [verify(outcome.bundle) for outcome in outcomes]
    assert len({(manifest.model_fingerprint, manifest.data.fingerprint) for manifest in manifests}) == 1
    assert [outcome.stages["measure"].cached for outcome in outcomes] == [False, True, True, True]
    assert {manifest.texts.kind for manifest in manifests} == {"own"} and not outcomes[0].passed
    assert b"Pot 3" not in b"".join(path.read_bytes() for path in outcomes[1].bundle.rglob("*") if path.is_file())


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ([], "no rows"),
        ({"train": TEXTS}, "type dict"),
        (["text", 7], "Row 2 .* int"),
        (5, "type int"),
    ],
)
def test_data_of_another_shape_is_refused_and_leaves_no_file(home, data, cause):
    with pytest.raises(InputError, match=cause):
        load_recipe(model="some/model", data=data)
    assert not [path for path in home.rglob("*") if path.is_file()]


def test_settings_are_flags_or_dotted_keys_over_a_file_or_a_recipe(tmp_path):
    (file := tmp_path / "recipe.yaml").write_text("model: org/first\nrevision: abc\ndata:\n  samples: 9\n")
    loaded = load_recipe(str(file), {"gate.max_kl": 0.5}, max_tokens=77, eval_data=tmp_path)
    assert (loaded.data.samples, loaded.data.max_tokens, loaded.gate.max_kl) == (9, 77, 0.5)
    assert load_recipe(loaded) == loaded and loaded.benchmark.source == str(tmp_path)
    assert load_recipe(loaded, model="org/second") == loaded.model_copy(
        update={"model": "org/second", "revision": None}
    )


def test_verify_lists_what_is_wrong(tiny_source, tmp_path):
    bundle = quantize(tiny_source(), output=tmp_path / "out", **QUICK).bundle
    (bundle / "config.json").write_text("{}")
    with pytest.raises(UnsoundBundle) as raised:
        verify(str(bundle))
    assert raised.value.problems == ("config.json does not match its hash",)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda model, out: release(model=model, sample=4), "unknown key 'sample'"),
        (lambda model, out: release(Recipe(model=str(model)).model_copy(update={"workers": 0})), "workers cannot be 0"),
        (lambda model, out: release({"model": model}), "not a dict"),
        (lambda model, out: release(model=model, data=out / "missing.jsonl"), "missing.jsonl"),
        (lambda model, out: release(model=model, tp=3), "3 ranks"),
        (lambda model, out: calibrate(model, output=out, tp=2, unified_size=3), "Cannot unify"),
        (lambda model, out: promote(model), "not a bundle"),
        (lambda model, out: quantize(model, output=out, workers=2), "Several workers"),
    ],
)
def test_a_bad_config_is_refused_before_any_server_starts(tiny_source, tmp_path, home, call, cause):
    with pytest.raises(InputError, match=cause):
        call(tiny_source(), tmp_path / "out")
    assert not any((home / "logs").iterdir() if home.exists() else ())  # every server has a log


@pytest.mark.parametrize(
    "line", ["run --modle x --json", "run --json --tp two", "--json", "verify --json", "rnu --json", "scales --json"]
)
def test_a_mistyped_command_gives_one_json_object(capsys, line):
    with pytest.raises(SystemExit, match="2"):
        main(line.split())
    shown = capsys.readouterr()
    answer = json.loads(shown.out)
    assert answer["exit_status"] == 2 and answer["error"] in shown.err


@pytest.mark.parametrize("change", [{"model": "org/mine"}, {"data": "requests.jsonl"}, {"name": "production"}])
def test_the_demos_limits_pass_to_nothing_else(change):
    demo = load_recipe(preset="dynamic")
    assert load_recipe(demo, model=demo.model, target="gaudi3").gate == demo.gate
    with pytest.raises(InputError, match="the demo's, whose limits"):
        load_recipe(demo, **change)


def test_a_bundle_that_has_passed_is_not_quantized_over(tiny_source, tmp_path):
    bundle = quantize(tiny_source(), output=tmp_path / "out", **QUICK).bundle
    passed = Verification(backend="cpu", engine="vllm", verdict="pass")
    verify(bundle).model_copy(update={"verification": passed}).write(bundle)
    with pytest.raises(InputError, match="has passed the gate"):
        quantize(tiny_source(), output=bundle, **QUICK | {"samples": 2})
    assert [path.name for path in tmp_path.glob("out*")] == ["out"] and verify(bundle).verification == passed


def test_a_mistake_is_found_before_the_rows_are_read():
    with pytest.raises(InputError, match="preset cannot be 'typo'"):
        load_recipe(model="some/model", data=(1 / 0 for _ in range(1)), preset="typo")


def test_a_login_in_mlflows_address_does_not_stay_in_the_environment(monkeypatch):
    from kiln.api.session import callers_mlflow
    from kiln.tasks.runtime.tracking import _move_login_out_of_addresses

    monkeypatch.setenv("MLFLOW_TRACKING_URI", "https://user:word@mlflow.invalid")
    before = dict(os.environ)
    with callers_mlflow():
        _move_login_out_of_addresses()
        assert os.environ["MLFLOW_TRACKING_PASSWORD"] == "word"
    assert dict(os.environ) == before
