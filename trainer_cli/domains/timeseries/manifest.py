"""The components and command extensions that the time series domain registers."""

from pathlib import Path

from trainer_cli.manifest import CommandExtensions, CommandOption, Manifest

MANIFEST = Manifest(
    components={
        "model": {"forecaster": "domains.timeseries.model:Forecaster"},
        "task": {"forecasting": "domains.timeseries.task:Forecasting"},
        "source": {"time_series": "domains.timeseries.source:TimeSeriesSource"},
        "encoder": {"series": "domains.timeseries.encoder:SeriesEncoder"},
    },
    routes=("domains.timeseries.routes:build_routes",),
    commands=CommandExtensions(
        recipes=("domains.timeseries.recipe:ForecastingRecipe",),
        init_tasks=("forecasting",),
        options={
            "init": (
                CommandOption("horizon", int, "Forecast this many time steps of each series.", minimum=1),
                CommandOption("time", list[str], "For forecasting: the time column; repeat it for more.", "COLUMN"),
                CommandOption("series", list[str], "A column that identifies a series; repeat it for more.", "COLUMN"),
                CommandOption(
                    "known", list[str], "A covariate that is known in advance; repeat it for more.", "COLUMN"
                ),
            ),
            "predict": (
                CommandOption("future", Path, "For forecasting: a table of the known covariates' next values."),
            ),
        },
        preprocessing_describers=("domains.timeseries.encoder:describe_series_preprocessing",),
        report_sections=("domains.timeseries.report_section:build_forecast_section",),
    ),
)
