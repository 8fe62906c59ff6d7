"""What makes a run faster must leave its results and its guards as they are."""

import json
import signal
from pathlib import Path

import pytest
import torch
from torch.utils.data import TensorDataset

from benchmarks import ceiling, plain_gpt
from src.callbacks import Compile, default_callbacks
from src.checks import TrainingFault
from src.data.loading import make_loader
from src.runs import load
from src.tasks import Classification
from tests import toys
from tests.conftest import config_path, summary_of

QUICK_COMPILE = {"min_updates": 0, "options": {"backend": "aot_eager"}}
COMPILING = [
    "--trainer.callbacks+",
    json.dumps({"class_path": "src.callbacks.Compile", "init_args": QUICK_COMPILE}),
]


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def test_a_short_run_is_not_compiled(fit, caplog):
    assert fit("--config", config_path("overlays/compile")).status == 0
    assert "19 updates are too few" in caplog.text


def test_only_the_updates_that_are_not_routinely_inspected_are_compiled():
    module, compiled_steps = toys.Plain(), []

    def backend(graph, inputs):
        return lambda *args: (compiled_steps.append(module.global_step + 1), graph(*args))[1]

    callbacks = [*default_callbacks(), Compile(0, {"backend": backend})]
    toys.trainer(callbacks=callbacks, max_epochs=2).fit(module, toys.loader(), toys.loader())
    assert compiled_steps == [6, 7, 8, 11, 12, 13, 14, 15, 16]
    assert "forward" not in vars(module.net)


def test_without_a_compiler_the_run_goes_on_with_a_note(caplog):
    modules = [toys.Plain(), toys.Plain()]
    modules[1].load_state_dict(modules[0].state_dict())
    with torch._inductor.config.patch({"cpp.cxx": ("no-such-compiler",), "force_disable_caches": True}):
        toys.trainer(callbacks=[Compile(0)]).fit(modules[0], toys.loader())
    toys.trainer().fit(modules[1], toys.loader())
    assert caplog.text.count("Going on uncompiled") == 1 and "compiler" in caplog.text
    assert toys.same_weights(*modules)


def test_a_compiled_run_still_sees_into_its_graph():
    module = toys.Plain()
    module.net.append(torch.nn.Softmax(dim=1))
    with pytest.raises(TrainingFault, match="softmax-before-loss"):
        toys.trainer(callbacks=[*default_callbacks(), Compile(**QUICK_COMPILE)]).fit(module, toys.loader())


def test_a_compiled_run_resumes_exactly(fit, monkeypatch):
    flags = ["--model", "tests.toys.SignalsItself", *COMPILING]
    fit(*flags, run_dir="twin")
    with monkeypatch.context() as patch:
        patch.setenv("AT_BATCH", "11")
        patch.setenv("SIGNAL", str(int(signal.SIGTERM)))
        assert fit(*flags).status == 128 + signal.SIGTERM
    assert fit(*flags).status == 0
    assert toys.same_weights(load("run", trust=True), load("twin", trust=True))


def test_the_profile_overlay_writes_a_trace_and_changes_nothing(fit):
    fit(run_dir="plain")
    outcome = fit("--config", config_path("overlays/profile"))
    events = json.loads(Path("run/profile/trace.json").read_text())["traceEvents"]
    assert (
        sum(event["name"] == "Optimizer.step#AdamW.step" for event in events) == 10
    )  # the second half of 19
    assert "aten::convolution_backward" in Path("run/profile/operators.txt").read_text()
    assert "run/profile" in outcome.out
    assert summary_of()["metrics"] == summary_of("plain")["metrics"]


def test_lightning_still_sets_the_attribute_that_the_lean_module_passes_by():
    class Noting(Classification):
        def training_step(self, batch):  # without the index, which Lightning learns from the signature
            self.hook = vars(self)["_current_fx_name"]
            return super().training_step(batch, 0)

    task = Noting(toys.small_net(), 3)
    toys.trainer().fit(task, toys.loader())
    assert task.hook == "training_step"


def test_reading_ahead_gives_the_batches_of_a_worker():
    data = TensorDataset(torch.arange(100.0))
    loaders = [make_loader(data, torch.neg, 2, workers, augment=torch.rand_like) for workers in (0, 1)]
    ahead, by_worker = (torch.cat([batch[0] for batch in loader]) for loader in loaders)
    assert len(ahead) == 100 and torch.equal(ahead, by_worker)


def test_the_baselines_of_the_benchmark_learn(monkeypatch):
    monkeypatch.chdir(config_path("language_model").parents[1])
    flags = ["--trainer.max_steps", 30, "--model.net.width", 32]
    assert ceiling.train("language_model", "docs/recipe.md", flags)["scores"][0] < 3.8  # guessing gives 4.3
    for name, value in {"STEPS": 30, "WARMUP": 3, "LAYERS": 1}.items():
        monkeypatch.setattr(plain_gpt, name, value)
    assert plain_gpt.train("docs/recipe.md", 0)["metrics"]["val/loss"] < 3.8
