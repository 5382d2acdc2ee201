"""The `import` command."""

import logging
import os
import re
import tempfile
from pathlib import Path

from stangen.commands.inputs import PathLike
from stangen.commands.outputs import replace_file
from stangen.dataset.csv_format import format_csv
from stangen.dataset.reader import read_records
from stangen.errors import InputError
from stangen.model.lowering.passes import lower_spec
from stangen.nonmem.comparison import compare_with_run
from stangen.nonmem.translate import Translation, translate_control_stream
from stangen.spec.load import load_spec

log = logging.getLogger(__name__)


def import_nonmem(
    control_stream: PathLike,
    output: PathLike | None = None,
    *,
    problem: int | None = None,
    compare: bool = True,
    overwrite: bool = False,
) -> Path:
    """Translate a NONMEM control stream into a spec. Needs the `nonmem` extra.

    Parameters
    ----------
    control_stream
        Path of the control stream. An .ext file of the same name supplies the final estimates.
    output
        The spec file to write. Default: NAME.yaml in the working directory. If stangen would read
        the data file otherwise than NONMEM, a copy is written beside it, as NAME_data.csv.
    problem
        The number of the $PROBLEM to import. Default: the first.
    compare
        Compare the counts of subjects and observations, and PRED, with NONMEM's. A difference
        raises `InputError`, and nothing is written.
    overwrite
        Replace the files of an earlier import.

    Returns
    -------
    Path
        The spec file. Constructs with no translation raise one `SpecError` that lists them all.

    Examples
    --------
    >>> import stangen
    >>> from pathlib import Path
    >>> _ = Path("run1.ctl").write_text('''$PROBLEM One compartment
    ... $INPUT ID TIME EVID AMT II ADDL WT DV
    ... $DATA data/oral_one.csv IGNORE=@
    ... $SUBROUTINES ADVAN2 TRANS2
    ... $PK
    ... CL = THETA(1)*EXP(ETA(1))
    ... V = THETA(2)
    ... KA = THETA(3)
    ... S2 = V
    ... $ERROR
    ... Y = F*(1 + EPS(1))
    ... $THETA (0, 5) (0, 50) (0, 1)
    ... $OMEGA 0.09
    ... $SIGMA 0.04
    ... ''')
    >>> print(stangen.import_nonmem("run1.ctl"))
    run1.yaml
    """
    source = Path(control_stream)
    translation = translate_control_stream(source, problem)
    spec = Path(f"{source.stem}.yaml" if output is None else output)
    copy = spec.with_name(f"{spec.stem}_data.csv")
    for path in [spec] if translation.data_copy is None else [spec, copy]:
        if path.resolve() in (source.resolve(), translation.data_path.resolve()):
            raise InputError(f"{path} is an input of this command. Name another file with -o.")
        if path.exists() and not overwrite:
            raise InputError(f"{path} exists. Name another file with -o, or pass --overwrite.")
        if path.exists() and not _is_earlier_import(path, spec):
            raise InputError(
                f"{path} exists and is not an output of stangen import, so it is not replaced. "
                "Move or delete it, or name another file with -o."
            )
    for note in translation.notes:
        log.info("%s", note)
    data = translation.data_path
    is_readable = data.is_file() and _validate_translation(translation, compare=compare)
    if translation.data_copy is not None:
        replace_file(copy, format_csv(translation.data_copy).encode())
        log.info("Wrote %s: the rows of %s as NONMEM reads them.", copy, data)
        data = copy
    text = translation.format_spec(os.path.relpath(data.resolve(), spec.resolve().parent))
    replace_file(spec, text.encode())
    if is_readable:
        return spec
    # Loading the written files locates the error in them.
    try:
        model = lower_spec(load_spec(spec))
    except InputError as error:
        raise InputError(f"Wrote {spec}, but it needs an edit:\n{error}") from None
    if not data.is_file():
        log.warning("%s is missing. Its header must hold the names in $INPUT, without DROP.", data)
        return spec
    try:
        read_records(model, need_dv=not translation.is_design)
    except InputError as error:
        log.warning("The data need attention before a fit, and were not compared:\n%s", error)
    return spec


def _validate_translation(translation: Translation, *, compare: bool) -> bool:
    """Return whether the spec and its data load. Raise an error if they differ from NONMEM's."""
    with tempfile.TemporaryDirectory() as directory:
        spec, data = Path(directory, "spec.yaml"), translation.data_path.resolve()
        if translation.data_copy is not None:
            data = Path(directory, "data.csv")
            data.write_text(format_csv(translation.data_copy), encoding="utf-8")
        spec.write_text(translation.format_spec(str(data)), encoding="utf-8")
        try:
            model = lower_spec(load_spec(spec))
            records = read_records(model, need_dv=not translation.is_design)
        except InputError:
            return False
    for note in records.notes:
        log.warning("%s", note)
    if compare:
        comparison = compare_with_run(model, records, translation.reference)
        if comparison.differences:
            hint = (
                "Nothing was written. If the control stream or the data have changed since the "
                "run, or another run wrote that file, pass --no-compare."
            )
            raise InputError("\n".join([*comparison.differences, hint]))
        log.info("%s", "\n".join(comparison.notes))
    return True


def _is_earlier_import(path: Path, spec: Path) -> bool:
    """Whether `spec` is an imported spec, and `path` is that spec or the data copy it names."""
    text = spec.read_text(encoding="utf-8", errors="replace") if spec.is_file() else ""
    return bool(re.search(r"\(imported\s+from\s", text)) and (path == spec or path.name in text)
