"""One problem of a control stream as Pharmpy's parse trees, with source locations for errors."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stangen.errors import InputError, SpecError
from stangen.nonmem.estimation import find_unknown_options, read_final_options
from stangen.nonmem.replacements import read_replacements
from stangen.nonmem.syntax import CODE_RECORDS, normalize_record
from stangen.spec.document import SourceText

type ParseTree = Any  # a Pharmpy parse tree or token

# The record whose grammar each parsed record has.
_GRAMMARS = {
    **{name: name for name in ("INPUT", "DATA", "THETA", "OMEGA", "SIGMA", *CODE_RECORDS)},
    **dict.fromkeys(("THETAP", "OMEGAPD", "SIGMAPD"), "THETA"),
    **dict.fromkeys(("THETAPV", "OMEGAP", "SIGMAP"), "OMEGA"),
}
_TEXT_RECORDS = (
    *("SUBROUTINES", "MODEL", "ABBREVIATED", "PRIOR", "LEVEL", "CONTR"),
    *("OLKJDF", "OVARF", "SLKJDF", "SVARF", "TTDF"),
)
# Records that control estimation and output, and do not affect the model.
_SKIPPED_RECORDS = (
    *("PROBLEM", "ESTIMATION", "COVARIANCE", "TABLE", "SIZES", "SIMULATION", "ETAS", "PHIS"),
    *("SCATTERPLOT", "WARNINGS", "TOL", "CHAIN", "NONPARAMETRIC", "DESIGN", "ANNEAL"),
)
_KNOWN_RECORDS = (*_GRAMMARS, *_TEXT_RECORDS, *_SKIPPED_RECORDS)
# These appear only in the first problem, and apply to all.
_SHARED_RECORDS = (
    *(*CODE_RECORDS, "SUBROUTINES", "MODEL", "ABBREVIATED", "PRIOR", "CONTR", "TOL"),
    *("AES", "AESINITIAL", "INFN", "BIND", "THETAI", "THETAR"),
)
_ALIASES = {"ESTM": "ESTIMATION", "SIML": "SIMULATION", "COVR": "COVARIANCE", "INFILE": "DATA"}
# Joins an included file's lines, so that they are located at the INCLUDE line.
_INCLUDED_NEWLINE = "\N{DOWNWARDS ARROW WITH CORNER LEFTWARDS}"
_MAX_PARSE_ERRORS = 20  # per record
DEFAULT_HINT = "Remove it from a copy of the control stream, import that, and add it to the spec."


def get_subtrees(tree: ParseTree) -> list[ParseTree]:
    """The subtrees, without punctuation."""
    return [child for child in tree.children if hasattr(child, "children")]


def strip_comments(text: str) -> str:
    return re.sub(r";.*", "", text)


class RefusalsError(SpecError):
    """Every construct that has no translation. `location` and `cause` are those of the first."""

    def __init__(self, errors: list[SpecError]) -> None:
        by_position = {(e.location.line, e.location.column, e.cause): e for e in errors}
        self.errors = [by_position[position] for position in sorted(by_position)]
        first = self.errors[0]
        super().__init__(first.location, first.cause, first.hint)

    def __str__(self) -> str:
        return "\n\n".join(map(str, self.errors))


@dataclass(frozen=True)
class _Record:
    name: str
    keyword: str  # as written
    body: str
    start: int
    problem: int


def _read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig", errors="replace").replace(
            "\N{NO-BREAK SPACE}", " "
        )
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


class ControlStream:
    def __init__(self, path: Path, problem: int = 1) -> None:
        try:
            from pharmpy.model.external.nonmem.records import factory
        except ImportError:
            raise InputError(
                'Importing needs Pharmpy. In your clone of stangen, run: pip install ".[nonmem]"'
            ) from None
        self.path, self.problem = path, problem
        # bbr runs NAME.ctl in the directory NAME, and keeps a copy of it there.
        is_nested = (path.with_suffix("") / path.name).is_file()
        self.run_directory = path.with_suffix("") if is_nested else path.parent
        self.starts: dict[str, int] = {}
        self.texts: dict[str, list[str]] = {}
        self._records: dict[str, list[Any]] = {}
        # Translation continues past these, so that one message lists them all.
        self.refusals: list[SpecError] = []
        include = r"(?im)^[ \t]*\$?(INCLUDE)[ \t]+(?!=)([^\s;]+)(.*)"
        self.source = SourceText(str(path), re.sub(include, self._read_include, _read_text(path)))
        self._text = re.sub(
            include, self._blank_include, self.source.text.replace(_INCLUDED_NEWLINE, "\n")
        )
        records = self._select_problem(self._split_records(factory.get_canonical_record_name))
        for record in records:
            if record.name in _KNOWN_RECORDS:
                self.starts.setdefault(record.name, record.start)
                self.texts.setdefault(record.name, []).append(record.body)
            else:
                cause = f"{record.keyword} cannot be translated"
                self.refusals.append(self._make_error_at(record.start, cause))
        self.replacements = read_replacements(self.get_text("ABBREVIATED"))
        estimation_texts = self.get_texts("ESTIMATION")
        self.estimation_options = read_final_options(estimation_texts)
        for option in find_unknown_options(estimation_texts):
            self.add_refusal("ESTIMATION", option)
        parsed = [self._parse_record(r, factory.create_record) for r in records]
        if not all(parsed):
            self.raise_refusals()

    def _read_include(self, match: re.Match[str]) -> str:
        path = self.path.parent / match[2].strip("\"'").replace("\\", "/")
        if "nonmem_reserved" in path.name.lower() or strip_comments(match[3]).strip():
            return match[0]
        return _read_text(path).replace("\n", _INCLUDED_NEWLINE) if path.is_file() else match[0]

    def _blank_include(self, match: re.Match[str]) -> str:
        """Blank out an INCLUDE line. NONMEM's own nonmem_reserved files only declare variables."""
        if "nonmem_reserved" not in match[2].lower():
            cause = f"INCLUDE {match[2]} cannot be translated"
            hint = "Put that file at this path, or replace the line with its contents."
            self.refusals.append(self._make_error_at(match.start(1), cause, hint))
        return " " * len(match[0])

    def _split_records(self, get_canonical_name: Callable[[str], str | None]) -> list[_Record]:
        records, problem_count = [], 0
        for match in re.finditer(r"(?ms)^[ \t]*(\$[A-Za-z]+)(.*?)(?=^[ \t]*\$|\Z)", self._text):
            keyword, body = match[1].upper(), match[2]
            word = _ALIASES.get(keyword[1:], keyword[1:])
            completions = (name for name in _KNOWN_RECORDS if name.startswith(word))
            name = word if word in _KNOWN_RECORDS else get_canonical_name(f"${word}")
            name = name or next(completions, word)
            problem_count += name == "PROBLEM"
            if name not in CODE_RECORDS:
                body = re.sub(r"(?m)^([^;\n]*)&(?=[ \t]*(;|$))", r"\1 ", body)
            records.append(_Record(name, keyword, body, match.start(1), max(problem_count, 1)))
        self.problem_count = max(problem_count, 1)
        return records

    def _select_problem(self, records: list[_Record]) -> list[_Record]:
        """Return the records of `self.problem`, with those that it takes from earlier problems."""
        if not 1 <= self.problem <= self.problem_count:
            raise InputError(
                f"--problem is {self.problem}, but {self.path} has {self.problem_count} $PROBLEM."
            )
        earlier = [record for record in records if record.problem < self.problem]
        selected = [record for record in records if record.problem == self.problem]

        def find_latest(names: tuple[str, ...], last_problem: int = self.problem) -> list[_Record]:
            matches = [r for r in earlier if r.name in names and r.problem <= last_problem]
            return [record for record in matches if record.problem == matches[-1].problem]

        for record in [record for record in selected if record.name == "MSFI"]:
            file_name = re.escape("".join(record.body.split()[:1]))
            for other in earlier:
                if re.search(rf"(?i)MSFO?\s*=?\s*{file_name}(?![^\s,;])", other.body):
                    estimates = find_latest(("THETA", "OMEGA", "SIGMA"), other.problem)
                    selected = [*(r for r in selected if r != record), *estimates]
                    break
        selected = [r for r in selected if r.name != "DATA" or r.body.split()[:1] != ["*"]]
        names = {record.name for record in selected}
        # A problem may read what an earlier one simulated, or continue where it stopped reading.
        is_simulated = "DATA" not in names and find_latest(("SIMULATION",))
        is_continued = any(re.search(r"(?i)\sN?REC", r.body) for r in find_latest(("DATA",)))
        is_rewound = any(re.search(r"(?i)\sREW", r.body) for r in selected if r.name == "DATA")
        if is_simulated or (is_continued and "DATA" in names and not is_rewound):
            cause = "data that depend on an earlier $PROBLEM cannot be translated"
            hint = "Give this problem a $DATA record with REWIND."
            self.refusals.append(self._make_error_at(selected[0].start, cause, hint))
        for name in {"INPUT", "DATA"} - names:
            selected += find_latest((name,))
        selected = [record for record in earlier if record.name in _SHARED_RECORDS] + selected
        if data := [record for record in selected if record.name == "DATA"]:
            body = "\n".join(record.body for record in data)
            selected = [record for record in selected if record.name != "DATA"]
            selected.append(_Record("DATA", "$DATA", body, data[0].start, self.problem))
        return selected

    def _parse_record(self, record: _Record, create_record: Callable[[str], Any]) -> bool:
        """Return whether translation can continue. It does past a single statement of code."""
        if (grammar := _GRAMMARS.get(record.name)) is None:
            return True
        text = normalize_record(grammar, record.body)
        if grammar in CODE_RECORDS:
            text = self.replacements.substitute_text(text)
        lines = text.split("\n")
        for _ in range(_MAX_PARSE_ERRORS):
            try:
                keyword = "$PK" if grammar == "MIX" else f"${grammar}"
                parsed = create_record(keyword + "\n".join(lines))
            except Exception as error:  # Lark's and Pharmpy's errors have no common base
                index = min(max(getattr(error, "line", 1), 1), len(lines)) - 1
            else:
                self._records.setdefault(record.name, []).append(parsed)
                return True
            start = record.start
            for _ in range(index):
                start = self._text.find("\n", start) + 1
            cause = f"Pharmpy cannot parse this line of {record.keyword}"
            hint = "Correct it, or rewrite it in simpler syntax."
            self.refusals.append(self._make_error_at(start, cause, hint))
            target = re.match(r"\s*(?:IF\s*\(.*\))?\s*(\w+)\s*=[^=&][^&]*$", lines[index])
            if grammar not in CODE_RECORDS or not target or target[1] == "Y":
                break
            lines[index] = f" {target[1]} = 1"
        return False

    def get_records(self, name: str) -> list[Any]:
        return self._records.get(name, [])

    def require_record(self, name: str) -> None:
        if name not in self.texts:
            cause = f"there is no ${name} record"
            raise self._make_error_at(0, cause, "Pass a complete NONMEM control stream.")

    def get_texts(self, name: str) -> list[str]:
        """The text of each `name` record, without comments."""
        return [strip_comments(text) for text in self.texts.get(name, [])]

    def get_text(self, name: str) -> str:
        """The text of all `name` records, in upper case and without comments."""
        return "\n".join(self.get_texts(name)).upper()

    def make_error(self, record: str, word: str, cause: str, hint: str = DEFAULT_HINT) -> SpecError:
        """An error located at the first `word` after the start of `record`, outside comments."""
        start = self.starts.get(record, 0)
        text = re.sub(r";.*", lambda comment: " " * len(comment[0]), self._text)
        pattern = re.compile(rf"(?<!\w){re.escape(word)}(?!\w)", re.IGNORECASE)
        match = pattern.search(text, start) if word else None
        return self._make_error_at(match.start() if match else start, cause, hint)

    def _make_error_at(self, offset: int, cause: str, hint: str = DEFAULT_HINT) -> SpecError:
        return SpecError(self.source.get_location(offset), cause, hint)

    def add_error(self, record: str, word: str, cause: str, hint: str = DEFAULT_HINT) -> None:
        """Record an error for raise_refusals, and continue."""
        self.refusals.append(self.make_error(record, word, cause, hint))

    def make_refusal(self, record: str, word: str, hint: str = DEFAULT_HINT) -> SpecError:
        return self.make_error(record, word, f"{word} in ${record} cannot be translated", hint)

    def add_refusal(self, record: str, word: str, hint: str = DEFAULT_HINT) -> None:
        """Record the refusal of `word` for raise_refusals, and continue."""
        self.refusals.append(self.make_refusal(record, word, hint))

    def raise_refusals(self) -> None:
        if self.refusals:
            raise RefusalsError(self.refusals) from None
