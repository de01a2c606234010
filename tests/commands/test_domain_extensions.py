"""A domain that consists of one module and one manifest extends every command."""

import sys
from pathlib import Path

import pytest
import yaml
from helpers import generate_customer_rows, write_rows

from trainer_cli import registry
from trainer_cli.inference.prediction.predictor import Predictor
from trainer_cli.manifest import CommandExtensions, CommandOption, Exporter, Manifest
from trainer_cli.recipes.base import Match, Recipe
from trainer_cli.reports.sections import ReportContent
from trainer_cli.tasks.classification import Classification


class WindowRecipe(Recipe):
    description = "a time series"
    option_names = ("window",)

    def match_data(self, request):
        window = request.options.get("window")
        return {28: Match.EXPLICIT, 1: Match.FORMAT}.get(window, Match.NONE)

    def build_config(self, request):
        return f"window: {request.options['window']}\n"


class PlanPredictor(Predictor):
    option_names = ("plan",)

    def iterate_file_predictions(self, request):
        yield {"id": [0], "prediction": [request.options["plan"].stem]}


def write_model_name(model, path, suffix=""):
    path.write_text(Path(model.name).name + suffix)


def build_forecast_section(run, context):
    return ReportContent({"Forecasts": [f"<svg>{run.name} at {Path(context.load_model().name).name}</svg>"]})


COMMANDS = CommandExtensions(
    recipes=("stub_domain:WindowRecipe",),
    options={
        "init": (CommandOption("window", int, "The number of steps to forecast.", minimum=1),),
        "predict": (CommandOption("plan", Path, "The known future covariates."),),
        "export": (CommandOption("suffix", str, "The text to append."),),
    },
    exporters=(Exporter("name", "stub_domain:write_model_name", option_names=("suffix",)),),
    report_sections=("stub_domain:build_forecast_section",),
)


@pytest.fixture(autouse=True)
def stub_domain(monkeypatch):
    monkeypatch.setitem(sys.modules, "trainer_cli.stub_domain", sys.modules[__name__])
    monkeypatch.setattr(registry, "MANIFESTS", [*registry.MANIFESTS, Manifest(commands=COMMANDS)])


@pytest.fixture
def table_path():
    return write_rows("t.csv", generate_customer_rows())


def test_init_option_appears_in_help(cli):
    assert "The number of steps to forecast." in " ".join(cli("init", "--help").out.split())


def test_init_option_is_range_checked(cli, table_path):
    assert "--window" in cli("init", table_path, "--window=0", code=2).err


def test_more_specific_recipe_is_selected(cli, table_path):
    cli("init", table_path, "--window=28")
    assert yaml.safe_load(Path("trainer.yaml").read_text()) == {"window": 28}


def test_tie_between_recipes_lists_only_the_candidates(cli, table_path):
    error = cli("init", table_path, "--window=1", code=2).err
    assert [line.strip() for line in error.splitlines()[1:-1]] == ["a table", "a time series"]


def test_init_option_is_rejected_by_other_recipes(cli, table_path):
    assert "--window does not apply" in cli("init", table_path, "--window=2", code=2).err


def test_predict_option_reaches_task_predictor(cli, trained_run_args, monkeypatch):
    monkeypatch.setattr(Classification, "build_predictor", lambda task, model: PlanPredictor(model))
    assert cli("predict", *trained_run_args, "--plan=promotions.csv").out == "id,prediction\n0,promotions\n"


def test_exporter_receives_model_and_option(cli, trained_run_args):
    cli("export", *trained_run_args, "--output=model.name", "--suffix=!")
    assert Path("model.name").read_text() == "pass-00002!"


def test_report_includes_domain_section(cli, trained_run_args):
    cli("report", "run")
    page = Path("report.html").read_text()
    assert "<h2>Forecasts</h2>" in page
    assert "<svg>run at pass-00002</svg>" in page
