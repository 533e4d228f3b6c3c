import pytest
import torch
from transformers import AttentionInterface, AutoModelForCausalLM
from transformers.masking_utils import AttentionMaskInterface, eager_mask

from kiln.core.calibration.convergence import StopRule, convergence_curve
from kiln.core.calibration.layerwise import LayerwiseModel
from kiln.core.calibration.measure import measure
from kiln.core.calibration.rounds import MeasureSettings
from kiln.core.calibration.statistics import load_statistics
from kiln.core.errors import InputError
from kiln.core.models.checkpoint import Checkpoint
from support.bundles import measure_samples, random_samples
from support.edits import editing_tensors
from support.resident_layers import resident_layers
from support.tiny_models import family_cases, save_tiny_model

SAMPLES = random_samples((150, 17, 64, 2, 33))  # past the sliding window, and past one block of queries


def whole_model_maxima(checkpoint):
    """The same ranges from transformers' whole model, one unpacked sample at a time."""
    found, architecture = {}, checkpoint.architecture

    def note(key, values):
        found[key] = torch.maximum(found.get(key, values), values)

    def attention(module, q, k, v, mask, scaling, softcap=None, **_):
        prefix = architecture.layers[module.layer_idx].attention
        for name, tensor in (("q", q), ("k", k), ("v", v)):
            note(f"{prefix}/{name}", tensor[0].abs().amax((1, 2)))
        k, v = (tensor.repeat_interleave(q.shape[1] // k.shape[1], 1) for tensor in (k, v))
        scores = q @ k.mT * scaling
        scores = ((scores / softcap).tanh() * softcap if softcap else scores) + mask
        note(f"{prefix}/denominator", (scores - scores.amax(-1, keepdim=True)).exp().sum(-1)[0].amax(-1))
        return (scores.softmax(-1) @ v).transpose(1, 2), None

    def watch(module, key):
        module.register_forward_pre_hook(lambda _, inputs: note(key, inputs[0].flatten(0, -2).abs().amax(0)))

    AttentionInterface.register("watched", attention)
    AttentionMaskInterface.register("watched", eager_mask)
    model = AutoModelForCausalLM.from_pretrained(checkpoint.folder, dtype=torch.float32, attn_implementation="watched")
    watch(model.lm_head, "lm_head/input")
    for layer in architecture.layers:
        for linear in layer.linears:
            watch(model.get_submodule(f"{layer.name}.{linear.module}"), f"{linear.name}/input")
    with torch.no_grad():
        for sample in SAMPLES:
            model(torch.tensor([sample]))
    return found


def assert_same(ours, theirs):
    for table in ("maxima", "counts"):
        torch.testing.assert_close(getattr(ours, table), getattr(theirs, table), rtol=1e-4, atol=1e-5)
    assert (ours.samples, ours.tokens) == (theirs.samples, theirs.tokens)


@pytest.mark.parametrize("family", family_cases())
def test_ranges_equal_those_of_the_whole_model(tiny_source, family):
    checkpoint = Checkpoint(tiny_source(family))
    expected = whole_model_maxima(checkpoint)
    maxima = measure_samples(checkpoint, SAMPLES).maxima
    assert len(expected) >= 15
    torch.testing.assert_close({key: maxima[key] for key in expected}, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("settings", [{"batch_size": 1}, {"round_samples": 2}])
def test_batches_and_rounds_change_no_range(tiny_source, settings):
    checkpoint = Checkpoint(tiny_source("mixtral"))
    assert_same(measure_samples(checkpoint, SAMPLES, **settings), measure_samples(checkpoint, SAMPLES))


def test_many_batches_side_by_side_give_the_ranges_of_one(tiny_source):
    checkpoint, samples = Checkpoint(tiny_source("qwen2_moe")), random_samples(range(20, 29))
    assert_same(measure_samples(checkpoint, samples, batch_size=1), measure_samples(checkpoint, samples))


def test_every_routed_token_is_counted_once_for_each_of_its_experts(tiny_source):
    statistics = measure_samples(Checkpoint(tiny_source("granitemoe")), SAMPLES)
    assert statistics.tokens == sum(map(len, SAMPLES))
    assert [int(counts.sum()) for counts in statistics.counts.values()] == [2 * statistics.tokens] * 2


def test_statistics_survive_their_file(tiny_source, tmp_path):
    statistics = measure_samples(Checkpoint(tiny_source("qwen2_moe")))
    statistics.save(tmp_path / "statistics")
    assert_same(load_statistics(tmp_path / "statistics"), statistics)


class TestResuming:
    SETTINGS = MeasureSettings(batch_size=2, round_samples=3)  # two rounds of two layers

    def interrupted(self, checkpoint, journal, at):
        def progress(step, *_):
            if step == at:
                raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            measure(checkpoint, SAMPLES, self.SETTINGS, journal, progress)

    def resumed(self, checkpoint, journal):
        steps = []
        statistics = measure(checkpoint, SAMPLES, self.SETTINGS, journal, lambda step, *_: steps.append(step))
        assert_same(statistics, measure_samples(checkpoint, SAMPLES))
        return [step for step in steps if step == int(step)]

    @pytest.mark.parametrize("at", [1, 2, 3])
    def test_goes_on_after_the_last_finished_layer(self, tiny_source, tmp_path, at):
        checkpoint = Checkpoint(tiny_source("mixtral"))
        self.interrupted(checkpoint, tmp_path / "journal", at)
        assert self.resumed(checkpoint, tmp_path / "journal") == list(range(at, 4))

    @pytest.mark.parametrize("file", ["step0-batch1.safetensors", "statistics"])
    def test_starts_again_if_the_journal_is_damaged(self, tiny_source, tmp_path, file):
        checkpoint, path = Checkpoint(tiny_source()), tmp_path / "journal" / file
        self.interrupted(checkpoint, path.parent, 1)
        path.write_bytes(path.read_bytes()[:-1] + b"\x7e")
        assert self.resumed(checkpoint, path.parent) == [0, 1, 2, 3]

    def test_the_journal_grows_by_one_layers_statistics_at_each_step(self, tmp_path):
        checkpoint, sizes = Checkpoint(save_tiny_model(tmp_path / "model", num_hidden_layers=6)), []
        for at in (2, 3, 4, 5):
            self.interrupted(checkpoint, tmp_path / "journal", at)
            sizes.append((tmp_path / "journal" / "statistics").stat().st_size)
        assert sizes[3] - sizes[2] == sizes[1] - sizes[0] < sizes[0] / 2


def test_stops_after_a_round_that_moved_no_scale(tiny_source):
    checkpoint, repeated = Checkpoint(tiny_source()), SAMPLES[:2] * 5
    assert measure_samples(checkpoint, repeated, round_samples=2, stop=StopRule("gaudi3", 0)).samples == 4
    assert measure_samples(checkpoint, repeated, round_samples=2).samples == 10


def test_goes_on_while_scales_still_move(tiny_source):
    growing = [[0, 2], [0, 2, 3], *random_samples((200, 200))]
    statistics = measure_samples(Checkpoint(tiny_source()), growing, round_samples=1, stop=StopRule("gaudi3", 0))
    curve = convergence_curve(statistics, "gaudi3")
    assert statistics.samples > 2
    assert curve[0].final_share < curve[-1].final_share == 1
    assert curve[0].growth > curve[-1].growth == 1


@pytest.mark.parametrize("family", ["llama", "qwen2_moe", "deepseek_v3"])
def test_a_layer_is_freed_before_the_next_is_loaded(tiny_source, family):
    with resident_layers() as held:
        measure_samples(Checkpoint(tiny_source(family)), SAMPLES, batch_size=1, round_samples=3)
    assert held == [0] * 4


def test_only_one_layer_is_read_at_a_time(tiny_source, monkeypatch):
    checkpoint, read = Checkpoint(tiny_source()), []
    original = checkpoint.tensors.read
    monkeypatch.setattr(checkpoint.tensors, "read", lambda name: read.append(name) or original(name))
    model = LayerwiseModel(checkpoint, torch.device("cpu"))
    assert read == ["model.embed_tokens.weight", "model.norm.weight"]  # the first is only mapped
    model.load_layer(1)
    assert {name.split(".")[2] for name in read[2:]} == {"1"}


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("llama", "model.layers.1.mlp.up_proj.weight"),
        ("llama", "model.layers.0.input_layernorm.weight"),
        ("llama", "lm_head.weight"),
        ("qwen2", "model.layers.0.self_attn.k_proj.bias"),
        ("mixtral", "model.layers.1.block_sparse_moe.experts.3.w2.weight"),
        ("granitemoe", "model.layers.0.block_sparse_moe.input_linear.weight"),
    ],
)
@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_a_weight_that_is_not_finite_is_named(own_source, family, name, value):
    folder = own_source(family)
    with editing_tensors(folder) as tensors:
        tensors[name].view(-1)[5] = value
    with pytest.raises(InputError, match=f"{name}.* holds NaN or infinity"):
        measure_samples(Checkpoint(folder))


def test_a_tokenizer_of_another_model_is_refused(tiny_source):
    with pytest.raises(InputError, match=r"token 999.*320 embeddings"):
        measure_samples(Checkpoint(tiny_source()), [[0, 999]])
