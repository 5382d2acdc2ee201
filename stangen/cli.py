"""Thin commands over the public functions, which load only when they are called."""

import atexit
import errno
import gc
import json
import logging
import os
import signal
import sys
from collections.abc import Callable
from typing import Any

import click

import stangen
from stangen.errors import InputError, StangenError

EXIT_NOT_CONVERGED = 3
EXIT_INTERRUPTED = 130

FILE = click.Path(dir_okay=False)
DIRECTORY = click.Path(file_okay=False)

add_runtime_option = click.option(
    "--runtime",
    type=click.Choice(["auto", "stanli", "cmdstan"]),
    default="auto",
    help="stanli needs no compile; cmdstan compiles the program.  [default: auto]",
)
add_interval_option = click.option(
    "--interval", type=float, help="The probability of the intervals.  [default: 0.9]"
)
add_save_draws_option = click.option(
    "--save-draws", type=FILE, help="Also write the draws, as .nc or .parquet."
)


class ErrorHandlingGroup(click.Group):
    """Reports expected exceptions as a message and an exit status, without a traceback."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except StangenError as error:
            message, status = f"Error: {error}", error.exit_status
        except KeyboardInterrupt:
            is_fit = ctx.invoked_subcommand == "fit"
            hint = "Add --resume to continue." if is_fit else "Nothing unfinished was saved."
            message, status = f"\nInterrupted. {hint}", EXIT_INTERRUPTED
        except BrokenPipeError:
            raise
        except OSError as error:
            location = f": {error.filename}" if error.filename else ""
            message = f"Error: {error.strerror or error}{location}."
            status = InputError.exit_status
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, None):
                message, status = f"{message} Nothing unfinished was saved.", 1
        click.echo(message, err=True)
        ctx.exit(status)


class StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        click.echo(record.getMessage(), err=True)


@click.group(cls=ErrorHandlingGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(stangen.__version__, prog_name="stangen")
@click.option("-q", "--quiet", is_flag=True, help="Show no progress.")
@click.pass_context
def main(ctx: click.Context, quiet: bool) -> None:
    """Bayesian population PK/PD, from a short YAML spec."""
    log, handler = logging.getLogger("stangen"), StderrHandler()
    log.setLevel(logging.WARNING if quiet else logging.INFO)
    log.addHandler(handler)
    ctx.call_on_close(lambda: log.removeHandler(handler))
    # BLAS threads would compete with the chains, and their count would change the rounding.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.set_threshold(100_000)  # at the default, imports spend 0.2 s in collections
    atexit.register(gc.freeze)  # collecting the libraries' objects at exit takes 0.2 s
    # A scheduler's or a closed terminal's signal cleans up as Ctrl-C does; nohup is respected.
    for signal_number in (signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM)):
        if signal.getsignal(signal_number) == signal.SIG_DFL:
            signal.signal(signal_number, signal.default_int_handler)


def add_spec_options[F: Callable[..., Any]](command: F) -> F:
    """The argument and options of every command that reads a spec."""
    options = [
        click.argument("spec", type=FILE),
        click.option("--data", type=FILE, help="Use this data file in place of the spec's."),
        click.option(
            "--set", "overrides", multiple=True, metavar="KEY=VALUE", help="Change a dotted key."
        ),
        click.option(
            "--variant",
            multiple=True,
            metavar="A,B",
            callback=lambda _, __, values: [
                n.strip() for value in values for n in value.split(",")
            ],
            help="The variant's patches.",
        ),
        click.option("--target", type=click.Choice(["stan", "torsten"]), help="The backend."),
    ]
    for option in reversed(options):
        command = option(command)
    return command


def _format_row_count(row_count: int, output: str) -> str:
    return f"Wrote {row_count:,} row{'s' * (row_count != 1)} to {output}."


def parse_bins(text: str) -> int | list[float]:
    try:
        return [float(edge) for edge in text.split(",")] if "," in text else int(text)
    except ValueError:
        raise click.BadParameter(f"{text!r} is neither a count nor edges like 0,2,8,24.") from None


def parse_amounts(text: str) -> list[float]:
    try:
        return [float(amount) for amount in text.split(",")]
    except ValueError:
        raise click.BadParameter(f"{text!r} is not a list of amounts like 50,100,150.") from None


def start_runtime(runtime: str, cores: int | None = None, max_workers: int = 2) -> None:
    """Let stanli's workers start up while this process imports its libraries."""
    if runtime != "cmdstan":
        from stangen.runtime.cores import count_available_cores
        from stangen.runtime.stanli.pool import start_workers

        start_workers(min(cores or count_available_cores(), max_workers))


def drop_unset_options(options: dict[str, Any]) -> dict[str, Any]:
    """Drop the options that are None, so that the function's defaults apply."""
    return {name: value for name, value in options.items() if value is not None}


@main.command()
@add_spec_options
@click.option("-o", "--output", type=DIRECTORY, default="generated", help="- prints the program.")
@click.option("--all-variants", is_flag=True, help="Render every variant.")
@click.option("--with-data", is_flag=True, help="Add Stan's JSON data and inits.")
@click.option("--check", is_flag=True, help="Write nothing; fail if the files are stale.")
def render(output: str, **options: Any) -> None:
    """Write the Stan program, as generated/NAME.stan."""
    if output != "-":
        for name in stangen.render(output=output, **options):
            click.echo(f"{output}/{name}" + " is up to date" * options["check"])
    elif options["all_variants"] or options["with_data"]:
        raise click.UsageError("-o - prints one program. Name a directory for several files.")
    else:
        sys.stdout.buffer.write("".join(stangen.render(**options).values()).encode())


@main.command()
@add_spec_options
def check(**options: Any) -> None:
    """Validate the spec and data, and explain the model."""
    click.echo(stangen.check(**options))


@main.command()
@add_spec_options
@click.option("-o", "--output", type=DIRECTORY, help="The fit directory.  [default: fits/NAME]")
@click.option("--overwrite", is_flag=True, help="Replace an earlier fit in that directory.")
@click.option("--resume", is_flag=True, help="Continue an interrupted or unconverged fit.")
@click.option("--chains", type=int, help="[default: 4]")
@click.option("--seed", type=int, help="[default: a new one, kept in run.json]")
@click.option("--cores", type=int, help="Maximum CPU cores.  [default: all]")
@click.option("--prior-only", is_flag=True, help="Omit the likelihood.")
@click.option("--max-draws", type=int, help="Stop at this many per chain.  [default: 8000]")
@click.option("--draws", type=int, help="Keep exactly this many draws per chain.")
@click.option("--warmup", type=int, help="Use Stan's own warm-up, of this length.")
@click.option("--adapt-delta", type=float, help="Target acceptance rate of step size adaptation.")
@click.option("--max-treedepth", type=int, help="[default: 10]")
@click.option("--threads", type=int, help="Per chain.  [default: spare cores, if faster]")
@click.option("--all-variants", is_flag=True, help="Fit every variant, each into DIRECTORY/NAME.")
@click.option("--scheduler", metavar="ADDRESS", help="Run on this Dask scheduler's workers.")
@add_runtime_option
def fit(all_variants: bool, **options: Any) -> None:
    """Sample the posterior until it has converged, and save it."""
    if all_variants and options.pop("variant"):
        raise click.UsageError("Give --variant or --all-variants, not both.")
    if options["scheduler"] is None:
        start_runtime(options["runtime"], options["cores"], options["chains"] or 4)
    result = (stangen.fit_variants if all_variants else stangen.fit)(**drop_unset_options(options))
    click.echo(result)
    if getattr(result, "failures", None):
        sys.exit(StangenError.exit_status)
    if not result.converged:
        sys.exit(EXIT_NOT_CONVERGED)


@main.command()
@add_spec_options
@click.option("-o", "--output", type=FILE, required=True, help="The CSV file to write.")
@click.option("--typical", is_flag=True, help="Only PRED, on every row.")
@click.option("--seed", type=click.IntRange(0), help="[default: a new one]")
@add_runtime_option
def simulate(**options: Any) -> None:
    """Simulate the data's rows at the init values."""
    click.echo(_format_row_count(len(stangen.simulate(**options)), options["output"]))


@main.command()
@click.argument("directory", type=DIRECTORY)
@click.option("--reference", type=FILE, required=True, help="With name, mean, sd and ess_bulk.")
def verify(directory: str, reference: str) -> None:
    """Test a fit against a reference summary."""
    result = stangen.verify(directory, reference)
    click.echo(result)
    if not result.passed:
        sys.exit(StangenError.exit_status)


@main.command()
@click.argument("name", required=False)
@click.option("-o", "--output", type=DIRECTORY, default=".", help="The directory to write into.")
def init(name: str | None, output: str) -> None:
    """Copy a starter spec and its data from the model library, or list the library."""
    if name is None:
        listing = click.HelpFormatter(max_width=120)
        listing.write_dl(list(stangen.library().items()))
        click.echo(f"{listing.getvalue()}\n`stangen init NAME` copies one, with simulated data.")
    else:
        click.echo(f"Wrote {', '.join(map(str, stangen.init(name, output)))}.")


@main.command()
@click.argument("fit", type=DIRECTORY)
@click.option("-o", "--output", type=FILE, required=True, help="The CSV file to write.")
@click.option("--data", type=FILE, help="New subjects or regimens.  [default: the fit's own]")
@click.option("--known", is_flag=True, help="The data's IDs are fitted subjects.")
@click.option("--condition", is_flag=True, help="Update new subjects from their own DV.")
@click.option("--typical", is_flag=True, help="Set the random effects to 0.")
@click.option("--step", type=float, help="Predict on a time grid with this step.")
@click.option("--until", type=float, help="When the grid ends, or a last dose without II.")
@click.option("--exposure", is_flag=True, help="AUC, Cmax, Ctrough and more, by dosing interval.")
@click.option("--dose", "doses", type=int, multiple=True, help="Only this interval; -1: the last.")
@click.option("--target", "targets", multiple=True, help='Add P(target), as of "Ctrough > 10".')
@click.option("--metric", "metrics", multiple=True, help='Add a metric, such as "time_above(2)".')
@click.option(
    "--candidates", type=parse_amounts, metavar="A,B", help="Recommend one of these doses."
)
@click.option("--attainment", type=float, help="Recommend the lowest dose with this probability.")
@click.option("--endpoint", help="[default: all]")
@add_interval_option
@add_save_draws_option
@click.option("--draws", type=int, help="[default: 1000]")
@click.option("--seed", type=click.IntRange(0), help="[default: 0]")
@add_runtime_option
def predict(**options: Any) -> None:
    """Predict from a fit, for its own subjects or new ones."""
    start_runtime(options["runtime"])
    table = stangen.predict(**drop_unset_options(options))
    click.echo(_format_row_count(len(table), options["output"]))


@main.command()
@click.argument("fit", type=DIRECTORY)
@click.argument("file", type=FILE)
@click.option("-o", "--output", type=DIRECTORY, default="regimens", show_default=True)
@click.option("--draws", type=int, help="[default: 500]")
@add_interval_option
@add_save_draws_option
@click.option("--seed", type=click.IntRange(0), help="[default: 0]")
@add_runtime_option
def regimens(**options: Any) -> None:
    """Compare the regimens of FILE in a virtual population, and pick a dose for each group."""
    start_runtime(options["runtime"], max_workers=1)
    click.echo(stangen.regimens(**drop_unset_options(options)))
    click.echo(f"Wrote report.html and three CSV files to {options['output']}.")


@main.command()
@click.argument("fit", type=DIRECTORY)
@click.option("-o", "--output", type=FILE, help="The page to write.  [default: FIT/report.html]")
@click.option("--data", type=FILE, help="Add predictions for these new subjects.")
@click.option("--strata", multiple=True, metavar="COLUMN", help="Split the VPC by this column.")
@click.option("--bins", type=parse_bins, metavar="N|EDGES", help="VPC bins: 8, or 0,2,8,24.")
@click.option("--all-profiles", is_flag=True, help="Plot every subject's profile.")
@click.option("--tables", type=DIRECTORY, help="Directory for Word, LaTeX and CSV tables.")
@add_interval_option
@click.option("--seed", type=click.IntRange(0), help="[default: 0]")
@add_runtime_option
def report(**options: Any) -> None:
    """Write a fit's findings, estimates and diagnostics as one offline page."""
    start_runtime(options["runtime"])
    click.echo(f"Wrote {stangen.report(**drop_unset_options(options))}.")


@main.command()
@click.argument("sources", nargs=-1, required=True, type=click.Path())
@click.option("-o", "--output", type=FILE, help="Also write the table, as .csv or .md.")
@click.option("--loo/--no-loo", default=True, help="Cross-validate the fits.  [default: loo]")
@click.option("--plots", type=DIRECTORY, help="Directory for forest.png and trace.png.")
@add_interval_option
@click.option("--seed", type=click.IntRange(0), help="[default: 0]")
@add_runtime_option
def compare(**options: Any) -> None:
    """Tabulate fits, directories of fits and CSVs of external estimates."""
    click.echo(stangen.compare(**drop_unset_options(options)))


@main.command()
@add_spec_options
@click.option("-o", "--output", type=DIRECTORY, default="calibration", show_default=True)
@click.option("--simulations", type=int, help="[default: 100]")
@click.option("--simulate-from", type=FILE, help="Simulate from this other spec.")
@click.option("--scheduler", metavar="ADDRESS", help="Run the fits on this Dask cluster.")
@click.option("--chains", type=int, help="[default: 4]")
@click.option("--draws", type=int, help="Keep exactly this many draws per chain.")
@click.option("--seed", type=int, help="[default: a new one]")
@click.option("--cores", type=int, help="Maximum CPU cores.  [default: all]")
@add_runtime_option
def calibrate(**options: Any) -> None:
    """Check that fits recover what was simulated from the prior."""
    result = stangen.calibrate(**drop_unset_options(options))
    click.echo(f"{result}\nThe ranks and their plot are in {options['output']}.")
    if not result.passed:
        sys.exit(StangenError.exit_status)


@main.command()
@click.argument("fit", type=DIRECTORY)
@click.option("-o", "--output", type=FILE, help="The YAML file to write.  [default: print it]")
@click.option("--parameters", multiple=True, metavar="A,B", help="Keep only these.  [default: all]")
@click.option("--new-group", is_flag=True, help="Predict a new study, from the group effects.")
def prior(**options: Any) -> None:
    """Write a fit's posterior as the joint prior of a later fit."""
    text = stangen.prior(**options)
    click.echo(f"Wrote {options['output']}." if options["output"] else text.rstrip())


@main.command("import")
@click.argument("control_stream", type=FILE)
@click.option("-o", "--output", type=FILE, help="The spec to write.  [default: NAME.yaml]")
@click.option("--problem", type=int, help="The number of the $PROBLEM to import.  [default: 1]")
@click.option(
    "--compare/--no-compare", default=True, help="Fail on a difference from NONMEM's own output."
)
@click.option("--overwrite", is_flag=True, help="Replace the files of an earlier import.")
def import_nonmem(**options: Any) -> None:
    """Write a spec from a NONMEM control stream."""
    click.echo(f"Wrote {stangen.import_nonmem(**options)}.")


@main.command()
def schema() -> None:
    """Print the spec's JSON Schema, for editors."""
    click.echo(json.dumps(stangen.schema(), indent=2))
