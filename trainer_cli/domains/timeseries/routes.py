"""`POST /predict` for a forecasting model, whose request rows form series and whose response rows are their steps."""

from typing import Any

from trainer_cli.data.item_formats import FieldError
from trainer_cli.domains.timeseries.encoder import SeriesEncoder
from trainer_cli.inference.prediction.request_options import list_available_options
from trainer_cli.serving.batching import DynamicBatcher
from trainer_cli.serving.prediction import Row, build_predict_route
from trainer_cli.serving.routes import Route, ServingContext


def build_routes(context: ServingContext) -> list[Route]:
    """Return the route that forecasts all rows of a request together, or none for another type of model."""
    encoder = context.model.model_context.data.spec.get_target_encoder(SeriesEncoder)
    if encoder is None:
        return []
    predictor = context.model.predictor
    option_names = list_available_options(predictor)
    context.exit_stack.enter_context(predictor.open_session())

    def forecast_rows(rows: list[Any], options: dict[str, Any]) -> list[Row]:
        columns = predictor.predict_for_response(rows, options)
        return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]

    # Each item of the batcher is one request, so that the rows of several requests never form one series.
    batcher = DynamicBatcher(
        context, lambda requests, options: [forecast_rows(rows, options) for rows in requests], "inputs"
    )

    async def compute_rows(rows: list[Any], options: dict[str, Any]) -> list[Row]:
        try:
            return (await batcher.compute_results([rows], options))[0]
        except FieldError as error:  # Its location is the batcher's item, and not a row.
            raise FieldError(str(error), "inputs") from None

    schema = encoder.table_schema
    example_row: Row = dict.fromkeys([*schema.series_columns, *schema.time_format.fields]) | {"prediction": 0.0}
    return [build_predict_route(context, predictor.get_item_format(), option_names, example_row, compute_rows)]
