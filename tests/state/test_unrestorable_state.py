"""State that user code constructs or modifies in place is restored bit for bit, or is reported by name."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import assert_resumes_exactly, assert_same_run, load_run_weights, run_training
from hypothesis import example, given
from hypothesis import strategies as st

from trainer_cli import Model
from trainer_cli.state import tree
from trainer_cli.state.saved_state import SavedState
from trainer_cli.state.state_map import StateEntry, StateMap
from trainer_cli.utils.user_code import import_entry

SOURCE_TEMPLATE = """
import array, collections, functools, os, queue, random, time, weakref
import numpy as np, pandas as pd, scipy.sparse, torch
WORDS = ["red", "green", "blue", "cyan", "black", "white"]
def shuffle_words(): return random.Random(os.environ["PROCESS_SEED"]).sample(WORDS, 6)
def create_rng(): return np.random.default_rng(int(os.environ["PROCESS_SEED"]))
@functools.lru_cache
def draw_projection(index): return torch.randn(1)
@functools.cache
def draw_scaled(index, scale): return torch.randn(1) * scale
@functools.lru_cache(typed=True)
def compute_mask(size, scale=1): return torch.ones(size) * scale
class Counter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.total = 0
    def forward(self) -> int:
        self.total += 1
        return self.total
class Net(torch.nn.Linear):
    def __init__(self):
        super().__init__(5, 3)
        self.count = 0
        self.alias = None
        self.value = {constructor}
    def read_value(self):
        self.count += self.training
        value = self.value
        {statement}
    def forward(self, inputs):
        return super().forward(inputs + self.read_value())
"""
ALIAS_STATEMENT = "self.alias = {} if self.count == 1 else self.alias; self.alias += 1; return value.sum()"
RESTORED_ATTRIBUTES = [
    ("torch.quasirandom.SobolEngine(1, scramble=True, seed=0)", "return value.draw(1).item()"),
    ("collections.UserDict(total=0)", "value['total'] += 1; return value['total']"),
    ("collections.ChainMap({'total': 0})", "value['total'] += 1; return value['total']"),
    ("torch.utils.data.RandomSampler(range(99), generator=torch.Generator())", "return next(iter(value))"),
    ("np.random.default_rng(0)", "return value.spawn(1)[0].normal()"),
    ("torch.ones(1, requires_grad=True)", "value.sum().backward(); return value.grad.item()"),
    ("np.zeros((2, 4))", ALIAS_STATEMENT.format("value[:, 1]")),
    ("torch.zeros(4)", ALIAS_STATEMENT.format("value.numpy()")),
    ("np.zeros(4)", ALIAS_STATEMENT.format("torch.from_numpy(value)")),
    ("None", "return compute_mask(self.count, scale=2).sum() + compute_mask(self.count).sum()"),
    ("pd.DataFrame({'total': [1.0, 2.0], 'name': ['a', 'b']})", "return value.loc[self.count % 2, 'total']"),
    ("torch.jit.script(torch.nn.BatchNorm1d(2))", "return value(torch.eye(2)).sum().item()"),
    ("array.array('f', [1, 2])", "return value[self.count % 2]"),
]
OPAQUE_ATTRIBUTES = [
    ("np.zeros(4, dtype=[('total', 'f4')])", "value['total'] += 1; return value['total'].sum()"),
    ("np.full(4, 0.0, dtype=object)", "value += 1; return value.sum()"),
    ("np.ma.masked_all(9)", "value[self.count] = 1; return value.sum()"),
    ("queue.Queue()", "value.put(1); return value.qsize()"),
    ("None", "self.value = value or queue.Queue(); self.value.put(1); return self.value.qsize()"),
    ("array.array('f')", "value.append(1); return sum(value)"),
    ("torch.jit.script(Counter())", "return value()"),
    ("bytearray(1)", "value[0] += 1; return value[0]"),
    ("weakref.WeakKeyDictionary()", "value[self] = value.get(self, 0) + 1; return value[self]"),
    ("torch.utils.data.DataLoader(range(99), shuffle=True, generator=torch.Generator())", "return next(iter(value))"),
    ("pd.DataFrame({'total': [0.0]})", "value.loc[0, 'total'] += 1; return value['total'].sum()"),
    ("scipy.sparse.lil_matrix((2, 2))", "value[0, 0] += 1; return value.sum()"),
    ("None", "return draw_projection(0)"),
    ("None", "return draw_scaled(0, scale=2)"),
]
RESTORED_CONSTRUCTORS = [
    ("{word: index for index, word in enumerate(shuffle_words())}", "return value['red'] + 6 * value['blue']"),
    ("{f'{word}{n}': index for index, word in enumerate(shuffle_words()) for n in range(50)}", "return value['red0']"),
    ("dict(enumerate(shuffle_words()))", "return WORDS.index(value[0])"),
    ("shuffle_words()", "return value.index('red')"),
    ("tuple((word, 1) for word in shuffle_words())", "return value.index(('red', 1))"),
    ("torch.nn.ModuleDict({word: torch.nn.ReLU() for word in shuffle_words()})", "return list(value).index('red')"),
    ("create_rng().normal()", "return value"),
    ("os.environ['PROCESS_SEED'] == '1'", "return value"),
    ("int(create_rng().integers(99))", "return value"),
    ("[create_rng().normal(size=2).tolist()]", "return value[0][1]"),
    ("create_rng().normal(size=3)", "return value.sum()"),
    ("create_rng().normal(size=3).astype('>f4')", "return value.sum()"),
    ("torch.tensor(create_rng().normal(size=3))", "return value.sum().item()"),
]
UNRESTORABLE_CONSTRUCTORS = [
    ("torch.tensor(create_rng().normal(size=(99, 99)))", "return value[0, 0].item()"),
    ("create_rng().normal(size=9999)", "return value[0]"),
    ("'mode ' + os.environ['PROCESS_SEED']", "return int(value[-1])"),
    ("shuffle_words()[:2]", "return WORDS.index(value[0])"),
    ("array.array('f', create_rng().normal(size=2))", "return value[0]"),
]


@pytest.fixture(autouse=True)
def process_seed(monkeypatch):
    """PROCESS_SEED simulates process-specific state, such as the hash seed."""
    monkeypatch.setenv("PROCESS_SEED", "1")


def write_model(constructor, statement):
    Path("generated_net.py").write_text(SOURCE_TEMPLATE.format(constructor=constructor, statement=statement))
    return ["imports=[generated_net.py]", "model=generated_net.Net"]


def build_state_map(case, seed=1):
    """Construct the model from a fresh module, as a new process does."""
    write_model(*case)
    os.environ["PROCESS_SEED"] = str(seed)
    sys.modules.pop("generated_net", None)
    model = import_entry(str(Path("generated_net.py").absolute())).Net()
    entries = {"model": StateEntry(model, for_inference=True)}
    return model, StateMap(entries, lambda: dict(model.named_parameters()), torch.device("cpu"))


def serialize_state(state_map):
    inference_state, training_state = state_map.capture_state()
    tensors = {}
    encoded_state = tree.encode_tree(vars(inference_state.merge(training_state)), tensors)
    tensor_copies = {key: tensor.clone() for key, tensor in tensors.items()}
    return SavedState.from_dict(tree.decode_tree(encoded_state, tensor_copies), "state")


def add_examples(cases):
    def add_examples(test):
        for case in cases:
            test = example(case, 2)(test)
        return given(st.sampled_from(cases), st.integers(2, 5))(test)

    return add_examples


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
@add_examples(RESTORED_ATTRIBUTES + OPAQUE_ATTRIBUTES)
def test_modified_attribute_resumes_exactly_or_is_reported(case, step_count):
    model, state_map = build_state_map(case)
    for _ in range(step_count):
        model.read_value()
    saved_state = serialize_state(state_map)
    if case in OPAQUE_ATTRIBUTES and saved_state.unserializable:
        assert all("model.value" in name or "draw_" in name for name in saved_state.unserializable)
        return
    assert not saved_state.unserializable
    expected = [float(model.read_value()) for _ in range(3)]
    resumed_model, resumed_map = build_state_map(case)
    resumed_map.restore_state(saved_state, config_has_changed=False)
    assert [float(resumed_model.read_value()) for _ in range(3)] == expected


@add_examples(RESTORED_CONSTRUCTORS + UNRESTORABLE_CONSTRUCTORS)
def test_loaded_model_reproduces_its_outputs_or_names_the_attribute(case, seed):
    model, state_map = build_state_map(case)
    saved_state = serialize_state(state_map)
    loaded_model, loaded_map = build_state_map(case, seed)
    differing_names = loaded_map.restore_initial_values(saved_state, ())
    loaded_map.restore_state(saved_state, config_has_changed=False)
    if case in UNRESTORABLE_CONSTRUCTORS:
        assert differing_names == ["model.value"]
    else:
        assert not differing_names
        assert loaded_model.read_value() == model.read_value()


def test_trained_weight_of_a_tensor_subclass_is_not_reported():
    class CustomParameter(torch.nn.Parameter):
        pass

    model = torch.nn.Linear(1, 1)
    model.weight = CustomParameter(torch.zeros(1, 1))
    state_map = StateMap({"model": StateEntry(model)}, lambda: dict(model.named_parameters()), torch.device("cpu"))
    torch.nn.init.ones_(model.weight)
    assert not state_map.capture_state()[1].unserializable


def test_strings_and_timestamps_are_not_recorded():
    case = ("{'token': 'secret-1', 'tokens': ['secret-2'], 'start': time.time()}", "return 0")
    _, state_map = build_state_map(case)
    saved_state = serialize_state(state_map)
    assert "secret" not in repr(saved_state)
    assert "start" not in saved_state.initial_values["model.value"]["slots"]


@pytest.mark.parametrize("prefix", ["/tmp/", "cuda:", "run-2027-01-0", "5.1."])
def test_process_specific_string_may_differ(prefix):
    case = (f"'{prefix}' + os.environ['PROCESS_SEED']", "return 0")
    saved_state = serialize_state(build_state_map(case)[1])
    assert not build_state_map(case, seed=2)[1].restore_initial_values(saved_state, ())


def test_boolean_is_not_restored_on_another_device_type(monkeypatch):
    case = ("torch.cuda.is_available()", "return 0")
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", lambda: True)
        saved_state = serialize_state(build_state_map(case)[1])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    model, state_map = build_state_map(case)
    state_map.restore_initial_values(saved_state, ())
    assert model.value is False


def test_string_hashes_are_equal_in_every_trainer_process(monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    Path("sitecustomize.py").write_text("import atexit; atexit.register(lambda: print('hash', hash('red')))")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([".", *sys.path]))
    command = [sys.executable, "-m", "trainer_cli", "--version"]
    first_output, second_output = (subprocess.check_output(command, text=True) for _ in range(2))
    assert "hash" in first_output
    assert first_output == second_output


def test_vocabulary_order_is_restored_by_resume_eval_and_bundle(cli, mlp_config, monkeypatch):
    settings = write_model(*RESTORED_CONSTRUCTORS[0])
    expected_loss = run_training(*settings, save_dir="uninterrupted").metrics["test/loss"]
    run_training(*settings, "train.max_steps=4")
    monkeypatch.setenv("PROCESS_SEED", "2")
    run_training(*settings)
    assert_same_run("run", "uninterrupted")
    monkeypatch.setenv("PROCESS_SEED", "3")
    result = cli("eval", "--init-model-path=run", "--trust-code", "--json", "data.batch_size=7")
    assert result.json["loss"] == pytest.approx(expected_loss)
    cli("export", "--init-model-path=run", "--trust-code", "--output=model.bundle")
    monkeypatch.setenv("PROCESS_SEED", "4")
    assert Model.load("model.bundle", trust_code=True).evaluate()["loss"] == pytest.approx(expected_loss)


def test_fine_tuning_starts_from_the_saved_vocabulary(mlp_config, monkeypatch):
    settings = write_model(*RESTORED_CONSTRUCTORS[0])
    expected = run_training(*settings).model.value
    monkeypatch.setenv("PROCESS_SEED", "2")
    assert run_training(*settings, "train.init_model_path=run", save_dir="tuned").model.value == expected
    assert Model.load("tuned", trust_code=True).module.value == expected


def test_large_unseeded_constant_is_an_error_on_load(cli, mlp_config, monkeypatch):
    run_training(*write_model(*UNRESTORABLE_CONSTRUCTORS[0]))
    monkeypatch.setenv("PROCESS_SEED", "2")
    assert "different values of model.value" in cli("eval", "--init-model-path=run", "--trust-code", code=2).err


def test_edited_constant_keeps_its_new_value(mlp_config):
    run_training(*write_model("0.5", "return value"))
    write_model("0.7", "return value")
    assert Model.load("run", trust_code=True).module.value == 0.7


def test_modified_queue_stops_the_run_with_its_name(cli, mlp_config):
    settings = write_model("queue.Queue()", "value.put(1); return value.qsize()")
    assert "model.value: a Queue that has changed" in cli("train", *settings, code=2).err


def test_loading_names_an_attribute_that_could_not_be_saved(cli, mlp_config):
    run_training(*write_model("bytearray(1)", "value[0] += self.count > 4; return value[0]"))
    assert "is missing the values of model.value" in cli("eval", "--init-model-path=run/last", "--trust-code").err


def test_global_set_by_a_schedule_affects_every_step(mlp_config):
    settings = write_model("None", "return OFFSET")
    with Path("generated_net.py").open("a") as file:
        file.write("OFFSET = 0\ndef set_offset(step):\n    global OFFSET\n    OFFSET = step / 4\n    return 1\n")
        file.write("def schedule(): return set_offset\n")
    settings.append("optimizer.schedule=generated_net.schedule")
    for save_directory, speedups in (("eager", "false"), ("run", "true")):
        sys.modules.pop("generated_net", None)
        run_training(*settings, f"train.speedups={speedups}", save_dir=save_directory)
    assert sys.modules["generated_net"].OFFSET >= 2
    torch.testing.assert_close(load_run_weights("run"), load_run_weights("eager"))


def test_deterministic_cached_function_resumes_exactly(mlp_config):
    assert_resumes_exactly(*write_model("None", "return compute_mask(self.count % 3 + 1).sum()"), stops=(4,))
