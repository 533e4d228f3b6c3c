"""From a champion to what a serving team gets. The cards are stand-ins; test_shipping has Intel's plugin."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import kubernetes_validate
import pytest
import yaml
from huggingface_hub import ModelCard

from kiln.api import InputError, export, verify
from kiln.api.serving import plan_server
from kiln.core.disk.files import folder_sha256
from kiln.serving.flags import flag_value, without_flags
from kiln.serving.options import ServeOptions
from kiln.serving.process.ports import claim_port
from support.compose_tool import read_compose
from support.edits import editing_json
from support.gaudi import gaudi_host
from support.stores import s3
from support.tiny_models import save_tiny_model

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("plain_stages", "blank_plots")]

CHAMPION = "models:/Ship_it@champion"
TELLING_VLLM = f"#!{sys.executable}\nimport json, os, sys\nprint(json.dumps([sys.argv[1:], dict(os.environ)]))\n"


@pytest.fixture(scope="module")
def released(release_on_gaudi, tmp_path_factory):
    model = save_tiny_model(tmp_path_factory.mktemp("private-folder") / "model")
    (model / "README.md").write_text("---\nlicense: apache-2.0\nbase_model: org/base\n---\nA fine-tune.")
    with editing_json(model / "config.json") as config:
        config["_name_or_path"] = str(model)
    keys = {
        "serving__tp": 2,
        "serving__buckets": "derive",
        "serving__max_num_seqs": 2,
        "serving__tool_parser": "hermes",
    }
    outcome = release_on_gaudi(model=model, name="Ship_it", serving__extra_flags=["--seed", "3"], **keys)
    assert outcome.release, outcome.reasons
    return outcome


@pytest.fixture(scope="module")
def exported(released, tmp_path_factory):
    """On a host with settings and secrets of its own."""
    folder = tmp_path_factory.mktemp("for shipping $HOME")
    with pytest.MonkeyPatch.context() as patch:
        for name in ("HF_TOKEN", "VLLM_API_KEY", "VLLM_PLUGINS", "VLLM_ENGINE_READY_TIMEOUT_S", "KILN_VLLM_PYTHON"):
            patch.setenv(name, "of-this-host")
        export(CHAMPION, folder, weights=folder / "weights", image="example.com/vllm:1")
    return folder


def start(folder, scratch, **variables):
    (vllm := scratch / "vllm").write_text(TELLING_VLLM)
    vllm.chmod(0o755)
    env = {"PATH": os.environ["PATH"], "HOME": str(scratch), "VLLM": str(vllm), "QUANT_CONFIG": "stale"}
    env |= {"SERVE_PORT": str(claim_port())} | variables
    return subprocess.run([folder / "serve.sh"], env=env, capture_output=True, text=True, cwd=scratch)


def objects(folder):
    return {one["kind"]: one for one in yaml.safe_load_all((folder / "kubernetes.yaml").read_text())}


def test_the_script_starts_what_kiln_serve_would(exported, tmp_path):
    arguments, env = json.loads(start(exported, tmp_path).stdout)
    given = {"model": CHAMPION, "backend": "hpu", "buckets": exported / "buckets.txt", "extra_flags": ["--seed", "3"]}
    given |= {"route": "prepared", "boot_timeout": 1, "allow_failed": False, "allow_untuned": False}
    options = ServeOptions(**dict.fromkeys(ServeOptions.model_fields) | given)
    with gaudi_host(tmp_path), plan_server(options, dry_run=True) as planned:
        launch = planned.launch
    assert arguments[:6] == ["serve", str(exported / "weights"), "--host", "127.0.0.1", "--port", env["SERVE_PORT"]]
    assert arguments[6:] == without_flags(launch.command[launch.command.index("--host") :], "--host", "--port")
    assert arguments[6:9] == ["--served-model-name", "Ship_it", "Ship_it/1"]
    assert [flag_value(arguments, flag) for flag in ("--seed", "--tool-call-parser")] == ["3", "hermes"]
    assert Path(env.pop("VLLM_BUCKETING_FROM_FILE")) == exported / "buckets.txt"
    assert {name: env.get(name) for name in launch.env} == launch.env | {"VLLM_BUCKETING_FROM_FILE": None}
    assert env["PT_HPU_RECIPE_CACHE_CONFIG"].startswith(str(tmp_path))


def test_no_file_holds_anything_of_this_host(exported, home):
    private = [str(home.root), "private-folder", "of-this-host", sys.prefix, str(exported)]
    assert "HABANA_VISIBLE" not in (exported / "serve.env").read_text()
    for path in (path for path in exported.rglob("*") if path.is_file()):
        assert [word for word in private if word.encode() in path.read_bytes()] == [], path


def test_the_copy_is_a_bundle_that_may_be_published(exported, released):
    assert verify(exported / "weights")
    card = ModelCard.load(exported / "weights" / "README.md")
    assert (card.data.license, card.data.base_model) == ("apache-2.0", "org/base")
    assert all(part in card.text for part in ("`preset` | intel", "perplexity ratio", "vllm serve MODEL", "**pass**"))
    subprocess.run(["sha256sum", "--check", "--quiet", "SHA256SUMS"], cwd=exported / "weights", check=True)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "stale.safetensors"])
def test_other_weights_are_not_served(exported, tmp_path, name):
    other = shutil.copytree(exported / "weights", tmp_path / "other")
    name = next(other.glob("model*.safetensors")).name if name == "model.safetensors" else name
    with (other / name).open("ab") as file:
        file.write(b" ")
    refused = start(exported, tmp_path, MODEL_DIR=str(other))
    assert (refused.returncode, refused.stdout) == (1, "") and name in refused.stderr


@pytest.mark.parametrize("version", ["1.30", "1.37"])
def test_the_kubernetes_files_follow_the_published_schemas(exported, version):
    found = objects(exported)
    for one in found.values():
        kubernetes_validate.validate(one, version, strict=True)
    found["Deployment"]["spec"]["template"]["spec"]["containers"][0]["startUpProbe"] = {}
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(found["Deployment"], version, strict=True)


def test_the_pod_has_its_cards_its_time_and_the_same_script(exported, tmp_path):
    found = objects(exported)
    pod = found["Deployment"]["spec"]["template"]
    (server,) = pod["spec"]["containers"]
    assert re.fullmatch("ship-it-[0-9a-f]{6}", found["Service"]["metadata"]["name"])
    assert found["Service"]["spec"]["selector"].items() <= pod["metadata"]["labels"].items()
    assert server["resources"]["limits"]["habana.ai/gaudi"] == 2 and server["image"] == "example.com/vllm:1"
    assert server["startupProbe"]["failureThreshold"] * server["startupProbe"]["periodSeconds"] >= 5400
    for item in pod["spec"]["volumes"][0]["configMap"]["items"]:
        assert found["ConfigMap"]["data"][item["key"]] == (exported / item["path"]).read_text()


def test_compose_takes_the_file_and_publishes_on_loopback(exported):
    config = read_compose(exported / "compose.yaml", VLLM_API_KEY="key")
    assert config.returncode == 0, config.stderr
    server = json.loads(config.stdout)["services"]["vllm"]
    assert server["environment"]["HABANA_VISIBLE_DEVICES"] == "0,1" and server["ports"][0]["host_ip"] == "127.0.0.1"
    assert server["environment"]["VLLM_API_KEY"] == "key" and server["labels"]["release"].startswith("Ship_it/1/")
    assert Path(server["volumes"][1]["source"].replace("$$", "$")) == exported / "weights"


def test_an_export_replaces_an_export_and_nothing_else(released, tmp_path, kiln):
    (tmp_path / "README.md").write_text("mine")
    assert "is not an export" in kiln("export", CHAMPION, "-o", tmp_path, status=2)["error"]
    assert "of their own" in kiln("export", CHAMPION, "-o", tmp_path / "a", "--weights", tmp_path, status=2)["error"]
    (tmp_path / "export.json").write_text('{"files": {"README.md": "another tool\'s"}}')
    assert "is not an export" in kiln("export", CHAMPION, "-o", tmp_path, status=2)["error"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["README.md", "export.json"]

    first = kiln("export", CHAMPION, "-o", tmp_path / "out", "--weights", tmp_path / "copy")
    (tmp_path / "out" / "notes.txt").write_text("mine")
    (tmp_path / "copy" / "notes.txt").write_text("mine")
    before = folder_sha256(tmp_path)
    refusal = kiln("export", CHAMPION, "-o", tmp_path / "out", "--weights", tmp_path / "copy", status=2)
    assert "notes.txt" in refusal["error"] and folder_sha256(tmp_path) == before
    (tmp_path / "out" / "serve.env").write_text("mine")
    assert "has been edited" in kiln("export", CHAMPION, "-o", tmp_path / "out", status=2)["error"]
    (tmp_path / "out" / "serve.env").unlink()
    kiln("export", CHAMPION, "-o", tmp_path / "out", "--image", "example.com/kept")
    kiln("export", CHAMPION, "-o", tmp_path / "out")
    assert "example.com/kept" in (tmp_path / "out" / "kubernetes.yaml").read_text()
    second = kiln("export", "models:/Ship_it/1", "-o", tmp_path / "out", "--backend", "emulated")
    assert "compose.yaml" in first["files"] and not (tmp_path / "out" / "compose.yaml").exists()
    assert second["version"] == 1 and (tmp_path / "out" / "notes.txt").exists()


@pytest.mark.parametrize(
    ("model", "options", "cure"),
    [
        ("some/folder", {}, "models:/NAME@champion"),
        ("models:/Ship_it/9", {}, "Ship_it@champion"),
        (CHAMPION, {"weights": "gs://bucket"}, "s3://"),
        (CHAMPION, {"image": "a\nprivileged: true"}, "--image"),
        (CHAMPION, {"extra_flags": ["--api-key", "secret"]}, "--api-key"),
    ],
)
def test_bad_input_writes_nothing(released, tmp_path, model, options, cure):
    with pytest.raises(InputError, match=cure):
        export(model, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_judged_flags_that_could_run_code_need_a_person(release_on_gaudi, tmp_path):
    release_on_gaudi(name="risky", serving__extra_flags=["--middleware", "a.b", "--x", '{"model": "/private/draft"}'])
    with pytest.raises(InputError, match=r"-- --middleware a\.b"):
        export("models:/risky@champion", tmp_path)
    export(
        "models:/risky@champion",
        tmp_path,
        weights=tmp_path / "w",
        extra_flags=["--middleware", "$(touch x)", "--x=/private/y"],
    )
    assert not [path for path in (tmp_path / "w").iterdir() if b"/private" in path.read_bytes()]
    assert "--middleware '$(touch x)'" in (tmp_path / "serve.sh").read_text()


@pytest.mark.extended
def test_the_weights_go_to_a_prefix_that_holds_no_others(released, exported, tmp_path, monkeypatch):
    with s3(tmp_path, monkeypatch) as store:
        store.create_bucket(Bucket="models")
        for _ in range(2):
            export(CHAMPION, tmp_path / "out", weights="s3://models/ship/1")
        for path in (path for path in (exported / "weights").iterdir() if path.is_file()):
            assert store.get_object(Bucket="models", Key=f"ship/1/{path.name}")["Body"].read() == path.read_bytes()
        for address, cause in (("s3://models/ship", "holds other files"), ("s3://absent/1", "Cannot write to")):
            with pytest.raises(InputError, match=cause):
                export(CHAMPION, tmp_path / "refused", weights=address)
    deployment = objects(tmp_path / "out")["Deployment"]
    kubernetes_validate.validate(deployment, "1.37", strict=True)
    assert "s3://models/ship/1" in deployment["spec"]["template"]["spec"]["initContainers"][0]["args"]
    assert not (tmp_path / "refused").exists()
