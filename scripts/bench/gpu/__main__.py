import argparse
import tempfile
from functools import partial
from pathlib import Path

import torch

from scripts.bench.gpu import language, lightning_rows
from scripts.bench.gpu.harness import OURS, Options, run_row

ROWS = {
    "lora-1.5b": partial(language.build_lora_row, "1.5b"),
    "generation": language.build_generation_row,
    "bert": language.build_classifier_row,
    **{name: partial(lightning_rows.build_small_row, name) for name in lightning_rows.SMALL_MODELS},
    "gpt-124m": lightning_rows.build_gpt_row,
    "resnet-50": lightning_rows.build_resnet_row,
    "lora-8b": partial(language.build_lora_row, "8b"),
}
QUICK_ROWS = ["lora-1.5b", "generation", "bert", "mlp", "cnn", "gan"]

parser = argparse.ArgumentParser(prog="python -m scripts.bench.gpu", description="Time trainer beside its peers.")
parser.add_argument("rows", nargs="*", help=f"By default all of: {', '.join(ROWS)}")
parser.add_argument("--quick", action="store_true", help=f"Only the contenders with a goal, in {', '.join(QUICK_ROWS)}")
parser.add_argument("--only", action="append", help="Run only this contender. It may be repeated.")
parser.add_argument("--peak", type=float, help="The GPU's dense bf16 TFLOP/s, from its data sheet.")
parser.add_argument("--smoke", action="store_true", help="Check the commands with tiny models, also on a CPU.")
arguments = parser.parse_args()
if unknown_rows := [name for name in arguments.rows if name not in ROWS]:
    parser.error(f"unknown row {unknown_rows[0]}. The rows are: {', '.join(ROWS)}")
if not (torch.cuda.is_available() or arguments.smoke):
    parser.error("torch finds no CUDA device. Only --smoke runs on a CPU.")
print(torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU", f"with torch {torch.__version__}")
with tempfile.TemporaryDirectory() as directory:
    for name in arguments.rows or (QUICK_ROWS if arguments.quick else ROWS):
        row = ROWS[name](Options(Path(directory), arguments.smoke))
        run_row(name, row, arguments.only or ([OURS, *row.goals] if arguments.quick else None), arguments.peak)
