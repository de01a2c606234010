import argparse
import tempfile
from functools import partial
from pathlib import Path

from scripts.bench import (
    datasets,
    dpo,
    embeddings,
    entities,
    extremes,
    grpo,
    language,
    latency,
    ours,
    recipes,
    serving,
    shards,
    text,
)
from scripts.bench.measuring import count_step_flops
from scripts.bench.running import (
    TRAINER,
    Result,
    exclude_slow_peers,
    measure_command,
    measure_interleaved,
    print_speedup,
)
from scripts.bench.workloads import WORKLOADS
from trainer_cli.config import yaml_io

# The rows that do not compare training steps. Each is a function of the number of repeats.
OTHER_ROWS = {
    "text": text.measure_fine_tuning,
    "embedding": embeddings.measure_training,
    "entities": entities.measure_training,
    **language.ROWS,
    **dpo.ROWS,
    **grpo.ROWS,
    "shards": shards.measure_first_epoch,
    **recipes.ROWS,
    **latency.ROWS,
    **serving.ROWS,
    **extremes.ROWS,
}


def measure_contender(workload_name: str, contender: str, compile_cache: str) -> Result:
    def build_arguments(directory: Path) -> list[str]:
        run_directory = str(directory / "run")
        if contender != "trainer":
            return ["-m", "scripts.bench.peers", contender, workload_name, run_directory]
        config_path = directory / "config.yaml"
        config_path.write_text(yaml_io.dump_yaml(ours.build_config(workload_name, run_directory)))
        return [*TRAINER, "train", "--config", str(config_path)]

    return measure_command(build_arguments, TORCHINDUCTOR_CACHE_DIR=f"{compile_cache}/{contender}")


def compare_training_steps(workload_name: str, repeat_count: int, selected_contenders: list[str] | None) -> None:
    workload = WORKLOADS[workload_name]
    datasets.write_data(workload)
    contenders = [*workload.peers, *workload.extra_contenders]
    if selected_contenders:
        contenders = [contender for contender in contenders if contender in selected_contenders]
    with tempfile.TemporaryDirectory() as compile_cache:
        measurements = {
            contender: partial(measure_contender, workload_name, contender, compile_cache)
            for contender in ("trainer", *contenders)
        }
        results = measure_interleaved(measurements, repeat_count, partial(exclude_slow_peers, workload.peers, "ms"))
    trainer_milliseconds = results["trainer"]["ms"]
    print(f"\n{workload_name:26} ms/step  ratio  wall s  first  peak MB    loss")
    for contender, result in results.items():
        ratio = result["ms"] / trainer_milliseconds
        times = f"{result['ms']:8.3f}{ratio:7.2f}{result['wall']:8.1f}{result['first_wall']:7.1f}"
        print(f"  {contender:24}{times}{result['mb']:9.0f}{result['loss']:8.3f}")
    if not workload.includes_setup and workload.model != "Gan":
        print(f"  {count_step_flops(workload) / trainer_milliseconds / 1e9:.3g} TFLOP/s")
    peer_times = [results[peer]["ms"] for peer in workload.peers if peer in results]
    if peer_times:
        print_speedup(min(peer_times) / trainer_milliseconds, workload.goal, "the fastest peer")


def main() -> None:
    all_rows = [*WORKLOADS, *OTHER_ROWS]
    parser = argparse.ArgumentParser(prog="python -m scripts.bench", description="Time trainer and its peers.")
    parser.add_argument("rows", nargs="*", help=f"By default all of: {', '.join(all_rows)}")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", action="append", help="Run only this contender, in addition to trainer.")
    options = parser.parse_args()
    for row in options.rows:
        if row not in all_rows:
            parser.error(f"Unknown row {row!r}. The rows are: {', '.join(all_rows)}")
    for row in options.rows or all_rows:
        if row in OTHER_ROWS:
            OTHER_ROWS[row](options.repeats)
        else:
            compare_training_steps(row, options.repeats, options.only)


if __name__ == "__main__":
    main()
