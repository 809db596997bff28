"""Feeding the command damaged files: `python tests/fuzz/damage.py --files 10000`.

Each must be compiled or refused with a message, within caps on time and memory. The files and the
command of each fault are saved. `--seeds N...` runs some again.
"""

import argparse
import collections
import contextlib
import gc
import io
import multiprocessing
import os
import resource
import shlex
import signal
import subprocess
import sys
import tempfile
import traceback
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest.mock import patch

import typer

sys.path.insert(0, str(Path(__file__).parents[1]))

from fuzz import specimens
from tensorkiln import cli
from tensorkiln.cli import application
from tensorkiln.codegen.emit import Manifest

SECONDS_OF_CPU = 20
BYTES_OF_MEMORY = 2 << 30
# One in this many of the folders that are written also goes through the C compiler.
_CHECKING_C_EVERY = 10
_BATCH = 100


class _TimeIsUp(BaseException):
    pass


def outcomes(trials):
    """For each trial "done", "refused" or a fault's description. A child process runs them."""
    found = []
    while len(found) < len(trials):
        context = multiprocessing.get_context("fork")
        receiver, sender = context.Pipe(duplex=False)
        process = context.Process(target=_work, args=(trials, len(found), sender))
        process.start()
        sender.close()
        with contextlib.suppress(EOFError):
            while True:
                found.append(receiver.recv())
        process.join()
        if process.exitcode:
            found.append(f"the process ended with {process.exitcode}")
    return found


def is_fault(outcome):
    return outcome not in ("done", "refused")


def write(trial, folder):
    for name, content in trial.files.items():
        (folder / name).write_bytes(content)


def _work(trials, first, sender):
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    # Libraries reserve addresses that they never use, and those are not counted.
    resource.setrlimit(resource.RLIMIT_AS, (max(mapped - resident, 0) + BYTES_OF_MEMORY,) * 2)
    signal.signal(signal.SIGPROF, _interrupt)
    os.environ["TENSORKILN_TRACEBACK"] = "1"
    os.environ["TENSORKILN_CACHE"] = "cache"
    # `compile` would build the C to measure its stack.
    os.environ["TENSORKILN_CC_CORTEX_M"] = "left-out"
    # Building the parser, and collecting the parent's objects, would take longer than a trial.
    if isinstance(application.app, typer.Typer):
        application.app = typer.main.get_command(application.app)
    gc.freeze()
    for number, trial in list(enumerate(trials))[first:]:
        # This one ends the process, for what hangs where Python cannot interrupt it.
        signal.setitimer(signal.ITIMER_VIRTUAL, 2 * SECONDS_OF_CPU)
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            write(trial, Path())
            outcome = _run(trial)
            if outcome == "done" and number % _CHECKING_C_EVERY == 0:
                outcome = _complaints_about_the_c() or outcome
        sender.send(outcome)
        if is_fault(outcome):
            return


def _interrupt(*_):
    raise _TimeIsUp


def _run(trial):
    printed = io.StringIO()
    signal.setitimer(signal.ITIMER_PROF, SECONDS_OF_CPU)
    try:
        with (
            contextlib.redirect_stdout(printed),
            contextlib.redirect_stderr(printed),
            warnings.catch_warnings(action="always", category=RuntimeWarning),
        ):
            cli.main(trial.words)
    except _TimeIsUp:
        return traceback.format_exc(limit=-40)
    except SystemExit as ending:
        status = ending.code
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    text = printed.getvalue()
    if status not in (0, 1, 2) or "error: out of memory" in text or "Warning: " in text:
        return text[-3000:]
    if not text.replace("\n", "").isprintable():
        return f"control characters reached the terminal: {text[-500:]!r}"
    return "refused" if status else "done"


def _complaints_about_the_c():
    sources = [path.name for path in Path("out").glob("*.c")]
    if not sources or (manifest := Manifest.find(Path("out"))).target.startswith("cortex"):
        return ""
    command = ["cc", "-Wall", "-Wextra", "-Werror", "-Wno-psabi", "-fsyntax-only", *sources]
    command.append(f"-D{manifest.name.upper()}_EMULATE_TARGET")
    return subprocess.run(command, cwd="out", capture_output=True, text=True).stderr[:1500]


def _batch(seeds, options):
    trials = [specimens.trial(seed, options.kinds) for seed in seeds]
    found = outcomes(trials)
    for seed, trial, outcome in zip(seeds, trials, found, strict=True):
        if is_fault(outcome):
            folder = options.save / str(seed)
            folder.mkdir(parents=True, exist_ok=True)
            write(trial, folder)
            (folder / "fault.txt").write_text(f"tensorkiln {shlex.join(trial.words)}\n{outcome}")
            print(f"seed {seed}: {outcome.strip().splitlines()[-1][:200]}", flush=True)
    return ["faults" if is_fault(outcome) else outcome for outcome in found]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=1000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--seeds", type=int, nargs="*")
    parser.add_argument("--kinds", nargs="*", default=[], help="names in specimens.KINDS")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--save", type=Path, default=Path("build/damage"), help="where faults go")
    options = parser.parse_args()
    seeds = options.seeds or range(options.first, options.first + options.files)
    batches = [seeds[start : start + _BATCH] for start in range(0, len(seeds), _BATCH)]
    warm_up()
    counts = collections.Counter()
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("fork")) as pool:
        for found in pool.map(_batch, batches, [options] * len(batches)):
            counts.update(found)
            if counts.total() % (5 * _BATCH) == 0:
                print(f"{counts.total()} files so far", file=sys.stderr, flush=True)
    print(", ".join(f"{count} {outcome}" for outcome, count in sorted(counts.items())))
    return bool(counts["faults"])


def warm_up():
    """What is imported and tabulated now, no child process has to."""
    specimens.cases_by_operator()
    with tempfile.TemporaryDirectory() as folder, patch.dict(os.environ, TENSORKILN_CACHE=folder):
        for command, flag in (("compile", "-o"), ("inspect", "--html")):
            _run(specimens.Trial([command, str(specimens.DIGITS), flag, f"{folder}/{command}"], {}))


if __name__ == "__main__":
    sys.exit(main())
