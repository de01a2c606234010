"""Fuzz the readers with mutations of valid files. The only allowed outcomes are a result and an `InputError`.

Each target runs in a child process with limits on memory and time, so an abort or a hang is reported with its seed.
Reproduce a failure with `--targets NAME --first-seed SEED --inputs 1`.
"""

import argparse
import contextlib
import io
import multiprocessing
import os
import random
import re
import resource
import signal
import sys
import tempfile
import traceback
import zipfile
from pathlib import Path

from reader_targets import TARGETS

from trainer_cli.errors import InputError

MAX_DATA_BYTES = 4 * 2**30
TIMEOUT_SECONDS = 20
TOKENS = [
    *(bytes([byte]) for byte in b"\0\n\r\t\"',;:.-[]{}<>&*!\\\xff"),
    *b"null true NaN inf 1e999 -1 0 99999999999999999999 ${ ${a} [] {} [[1]] \\ud800 \xef\xbb\xbf".split(),
    b"",
    b"[" * 3000,
    b"9" * 5000,
    b"\xff" * 4,
]
VALUE_PATTERN = re.compile(rb'"[^"\n]*"|[\w.]+')


def mutate_bytes(content, generator):
    """Return `content` after one to three edits: of a value, of a byte, or of a range."""
    for _ in range(generator.randint(1, 3)):
        start = generator.randrange(len(content) + 1)
        stop = start + generator.randint(0, 16)
        operation = generator.choice(
            ["value", "value", "value", "byte", "byte", "insert", "delete", "repeat", "truncate"]
        )
        if operation == "value" and (matches := list(VALUE_PATTERN.finditer(content))):
            start, stop = generator.choice(matches).span()
            content = (
                content[:start]
                + generator.choice([generator.choice(matches)[0], generator.choice(TOKENS)])
                + content[stop:]
            )
        elif operation == "byte":
            content = content[:start] + generator.randbytes(1) + content[start + 1 :]
        elif operation == "insert":
            content = content[:start] + generator.choice(TOKENS) + content[start:]
        elif operation == "delete":
            content = content[:start] + content[stop:]
        elif operation == "repeat":
            content = content[:stop] + content[start:]
        else:
            content = content[:start]
    return content


def mutate_file(content, generator):
    """Mutate a member of a zip archive more often than the archive, whose checksums reject most mutations."""
    if not content.startswith(b"PK") or generator.random() < 0.25:
        return mutate_bytes(content, generator)
    output = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as archive, zipfile.ZipFile(output, "w") as mutated_archive:
        names = [name for name in archive.namelist() if not name.startswith(("docProps", "xl/theme"))]
        mutated_name = generator.choice(names)
        for name in names:
            member = archive.read(name)
            mutated_archive.writestr(name, mutate_bytes(member, generator) if name == mutated_name else member)
    return output.getvalue()


def fuzz_target(name, seeds):
    """Read a mutated file in the working directory for each of `seeds`. Yield `(seed, traceback)` for each failure."""
    target = TARGETS[name]
    content = target.prepare()
    Path(target.path).write_bytes(content)
    target.read(target.path)  # Mutations of an invalid file would test nothing.
    for seed in seeds:
        Path(target.path).write_bytes(mutate_file(content, random.Random(f"{name} {seed}")))
        try:
            target.read(target.path)
        except InputError:
            pass
        except Exception:
            yield seed, traceback.format_exc(limit=-4)


def run_child(name, seeds, current_seed, failure_count):
    def iterate_timed_seeds():
        for seed in seeds:
            current_seed.value = seed
            signal.alarm(TIMEOUT_SECONDS)
            yield seed

    resource.setrlimit(resource.RLIMIT_DATA, (MAX_DATA_BYTES, MAX_DATA_BYTES))
    report_stream = sys.stdout
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        for seed, error in fuzz_target(name, iterate_timed_seeds()):
            failure_count.value += 1
            print(f"{name}, seed {seed}: {error[:2000]}", file=report_stream, flush=True)


def count_failures(name, seeds):
    """Fuzz the target `name` in a child process, which is restarted at the next seed if it crashes."""
    context = multiprocessing.get_context("fork")
    failure_count = context.Value("i", 0)
    while seeds:
        current_seed = context.Value("i", seeds[-1])
        with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
            os.environ["TRAINER_CACHE_DIR"] = str(Path(directory, "cache"))
            process = context.Process(target=run_child, args=(name, seeds, current_seed, failure_count))
            process.start()
            process.join()
        if process.exitcode:
            failure_count.value += 1
            print(f"{name}, seed {current_seed.value}: the process exited with {process.exitcode}", flush=True)
        seeds = range(current_seed.value + 1, seeds.stop)
    return failure_count.value


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--inputs", type=int, default=200, help="The number of inputs for each target.")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--targets", nargs="+", choices=TARGETS, default=list(TARGETS))
    arguments = parser.parse_args()
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.inputs)
    has_failures = False
    for name in arguments.targets:
        failure_count = count_failures(name, seeds)
        has_failures |= failure_count > 0
        print(f"{name}: {failure_count} failures in {len(seeds)} inputs", flush=True)
    return int(has_failures)


if __name__ == "__main__":
    sys.exit(main())
