"""The recipes, options, exporters and report sections that the tabular domain registers with the commands."""

from trainer_cli.manifest import ONNX_PACKAGES, CommandExtensions, CommandOption, Exporter

COMMANDS = CommandExtensions(
    recipes=("domains.tabular.recipes.table:TableRecipe", "domains.tabular.recipes.table:TableShardsRecipe"),
    options={
        "export": (CommandOption("raw", bool, "For a table: an ONNX file that takes raw columns and returns labels."),),
    },
    exporters=(
        Exporter(
            "onnx",
            "domains.tabular.raw_onnx.exporter:write_raw_graph",
            selected_by="raw",
            required_packages=ONNX_PACKAGES,
        ),
    ),
    preprocessing_describers=("domains.tabular.export_description:describe_table_preprocessing",),
    report_sections=("domains.tabular.report_section:build_importance_section",),
)
