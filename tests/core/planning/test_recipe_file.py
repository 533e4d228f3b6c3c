import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kiln.cli.main import main
from kiln.core.errors import InputError
from kiln.core.planning.inputs import find_inputs
from kiln.core.planning.recipe_file import load_recipe
from kiln.core.recipe import DEMO, Data
from kiln.tasks.plan import make_plan
from support.tiny_models import LLAMA_405B

CLEAN = "model: org/modèle\nrevision: 0123\ntarget: gaudi3\ndata:\n  samples: 8\n  max_tokens: 64\n"


@pytest.fixture
def load(tmp_path):
    def load(content, overrides=None):
        (tmp_path / "recipe.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
        return load_recipe(tmp_path / "recipe.yaml", overrides)

    return load


def test_the_demo_runs_only_if_nothing_is_named():
    assert load_recipe() == DEMO
    assert load_recipe(None, {"data.samples": 4, "until": "plan"}).gate == DEMO.gate
    assert load_recipe(None, {"model": "org/other"}).data == Data()


@pytest.mark.parametrize("flag", ["--name", "--data", "--eval-data", "--revision", "--measurements"])
def test_the_demo_never_stands_in_for_a_model_that_was_left_out(flag, capsys):
    assert main(["run", flag, "shop"]) == 2 and "Add --model" in capsys.readouterr().err


@pytest.mark.parametrize("command", ["run", "recalibrate", "up"])
def test_a_recipe_without_a_model_is_refused(command, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("KILN_HOME", str(tmp_path / "home"))
    (tmp_path / "recipe.yaml").write_text("name: shop\n")
    assert main([command, str(tmp_path / "recipe.yaml")]) == 2 and "names no model" in capsys.readouterr().err


def test_own_data_is_what_the_gate_scores_unless_other_text_is_named(load):
    own = "model: m\ndata: {source: logs, column: input}\n"
    assert load(own).held_out == ("logs", "input")
    assert load(own + "benchmark: {source: other}\n").held_out == ("other", None)
    assert DEMO.held_out == ("builtin:evaluation", None)


@pytest.mark.parametrize("line", ["name: {}", "target: {}", "? {}\n: 1", "output: [{}]", "gate: {{max_kl: {}}}"])
def test_an_error_does_not_repeat_a_huge_value(load, line):
    with pytest.raises(InputError) as caught:
        load("model: m\n" + line.format("x" * 400_000))
    assert len(str(caught.value)) < 500


def test_a_login_in_an_address_is_refused_and_not_repeated(load):
    with pytest.raises(InputError, match="login") as caught:
        load("model: m\nschedule: {traffic: 's3://key:hunter2@bucket/logs'}\n")
    assert "hunter2" not in str(caught.value)


def test_flags_override_the_file(load):
    recipe = load(CLEAN, {"data.samples": 2})
    assert (recipe.data.samples, recipe.data.max_tokens, recipe.revision) == (2, 64, "0123")
    assert load(CLEAN, {"model": "org/other"}).revision is None


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace(" ", "\xa0"),
        CLEAN.replace("\n", "\r\n"),
        "---\n# our recipe\n\n" + CLEAN.replace("\n", "  \n\n"),
        CLEAN.replace("target: gaudi3", "Target: Gaudi3").replace("max_tokens", "max-tokens"),
        json.dumps(
            {"model": "org/modèle", "revision": "0123", "target": "gaudi3", "data": {"samples": 8, "max_tokens": 64}},
            indent="\t",
        ),
    ],
)
def test_a_recipe_as_people_save_it_is_the_clean_one(load, saved):
    assert load(saved) == load(CLEAN)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + "  sampels: 3\n", r"line 7: unknown key 'data\.sampels'\. Did you mean 'data\.samples'"),
        (CLEAN + "tp: 2\n", r"line 7: .*Did you mean 'serving\.tp'"),
        (CLEAN + "target: gaudi2\n", "line 7: 'target' is given twice"),
        (CLEAN.replace("8", "-8"), r"line 5: data\.samples cannot be '-8'"),
        (CLEAN.replace("gaudi3", "h100"), "line 3: target cannot be 'h100'"),
        (CLEAN.replace("  samples", "\tsamples"), "line 5: not valid YAML"),
        (CLEAN + "format_version: 2\n", "Upgrade Kiln"),
        ("data: texts.jsonl\n", "'data' is a section"),
        ("model:\n", "'model' has no value"),
        ("model: m\ndata:\n  source:\n", r"line 3: 'data\.source' has no value"),
        ("model: m\ndata:\n  source: null\n", r"line 3: 'data\.source' has no value"),
        ("model: m\nbenchmark:\n  source:\n", r"'benchmark\.source' has no value"),
        ("model: m\ngate:\n  require_backend:\n", r"'gate\.require_backend' has no value"),
        ("model: m\nname: modèle\n", "name cannot be 'modèle'. Use up to 100 of the letters A to Z"),
        ("modle:\n", "Did you mean 'model'"),
        ("", "not a recipe"),
    ],
)
def test_a_slip_is_named_with_its_line(load, content, message):
    with pytest.raises(InputError, match=message):
        load(content)


def test_data_beside_the_recipe_is_found_from_any_folder(load, tmp_path):
    (tmp_path / "texts.csv").touch()
    assert load("model: m\ndata:\n  source: texts.csv#column=a\n").data.source == f"{tmp_path}/texts.csv#column=a"


def test_a_quant_config_is_a_recipe(load):
    config = {"method": "HOOKS", "mode": "QUANTIZE", "scale_method": "MAXABS_POW2", "blocklist": {"names": ["lm_head"]}}
    config = load(json.dumps(config), {"model": "m"}).quantization
    assert (config.preset, config.scale_method, config.block_names) == ("intel", "maxabs_pow2", ("lm_head",))


def test_the_printed_recipe_reads_back_the_same(load, capsys):
    assert main(["recipe", "--model", "org/a: b", "--tp", "2"]) == 0
    assert load(capsys.readouterr().out) == load_recipe(None, {"model": "org/a: b", "serving.tp": 2})


@given(
    st.lists(
        st.sampled_from(
            [*CLEAN.split(" "), "\n", "  ", "[", "]", "{", "&a ", "*a", "- ", "!!set ", "? ", "format_version: "]
        )
    )
)
def test_any_text_gives_a_recipe_or_a_message(tmp_path_factory, words):
    path = tmp_path_factory.getbasetemp() / "any.yaml"
    path.write_text("".join(words))
    try:
        assert load_recipe(path).model
    except InputError as error:
        assert str(path) in str(error)


def test_yaml_as_people_write_it(load):
    recipe = load(
        "---\nx-short: &short {samples: 5, max_tokens: 9}\nmodel: org/a\ndata:\n  <<: *short\n  samples: 7\n"
        "quantization:\n  block_names: lm_head\n---\n"
    )
    assert (recipe.data.samples, recipe.data.max_tokens, recipe.quantization.block_names) == (7, 9, ("lm_head",))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("data: {samples: 1.000}", "line 2: data.samples is 1.000, which may mean thousands"),
        ("---\nmodel: org/b", "line 3: a second recipe begins"),
        ("data: &self {<<: *self}", "<< takes up to"),
    ],
)
def test_what_could_be_read_in_two_ways_is_refused(content, message, load):
    with pytest.raises(InputError, match=message):
        load(f"model: org/a\n{content}\n")


def test_a_recipe_is_printed_whatever_the_locale(monkeypatch):
    monkeypatch.setattr("sys.stdout", output := io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    assert main(["recipe", "--model", "Zoë"]) == 0 and '"Zoë"' in output.buffer.getvalue().decode()


def test_the_plan_refuses_too_many_tokens_and_counts_memory_for_long_samples(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_405B))

    def plan(**keys):
        return make_plan(find_inputs(load_recipe(None, {"model": str(tmp_path), "until": "plan", **keys})))[0]

    (data := tmp_path / "long.jsonl").write_text(f"{json.dumps({'text': 'word ' * 20_000})}\n" * 100)
    keys = {"data.source": str(data), "measure.precision": "float32"}
    short, long = (plan(**keys, **{"data.max_tokens": one}).forecast["measure"].memory_bytes for one in (1024, 10_240))
    assert long - short > 9216 * 2 * LLAMA_405B["intermediate_size"] * 4  # one sample's gate and up, in float32
    with pytest.raises(InputError, match="pass the limit of 100,000,000 tokens"):
        plan(**{"data.samples": 100_000})


@pytest.mark.parametrize("tags", ["{Week: 07, run.id: a=b}", "[Week=07, ' run.id = a=b']"])
def test_tags_are_a_mapping_or_pairs_and_flags_add_to_them(tmp_path, tags):
    (path := tmp_path / "recipe.yaml").write_text(f"model: org/m\ntags: {tags}")
    assert load_recipe(path).tag_values == {"Week": "07", "run.id": "a=b"}
    assert load_recipe(path, {"tags": ["Week=8", "by=me"]}).tag_values == {"Week": "8", "run.id": "a=b", "by": "me"}


@pytest.mark.parametrize(
    "tag", ["week", "week=", "=1", "kiln.verdict=pass", "MLflow.user=x", "a'b=1", "a..b=1", "../a=1"]
)
def test_a_tag_that_is_no_pair_or_would_pass_for_kilns_is_refused(tag):
    with pytest.raises(InputError, match="tags"):
        load_recipe(None, {"model": "org/m", "tags": [tag]})
