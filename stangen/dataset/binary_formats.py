"""Excel and SAS files as DataFrames, without the conversions that lose information."""

import io
import re
from contextlib import closing
from itertools import zip_longest
from pathlib import Path

import pandas as pd

_SAS_TIME_FORMAT = re.compile(r"(TIME|TIMEAMPM|TOD|HHMM|HOUR|MMSS|NLTIME|(E|B|IS)8601TM)[\d.]*")
_SAS_DATETIME_FORMAT = re.compile(r"(DATETIME|DATEAMPM|NLDATM|(E|B|IS)8601DT)[\d.]*")
_SAS_DATE_FORMAT = re.compile(
    r"(DATE|(DDMMYY|MMDDYY|YYMMDD)[BCDNPS]?|WEEKDAT[EX]|(E|B|IS)8601DA)[\d.]*"
)


def decode_text(content: bytes, encoding: str | None) -> str:
    """Bytes that are not valid become escapes, so that no two labels merge."""
    return content.decode(encoding or "utf-8", errors="backslashreplace")


def read_excel_sheets(content: io.BytesIO) -> dict[str, pd.DataFrame]:
    import openpyxl  # pandas reads an error such as #DIV/0! as a missing value

    sheets = {}
    with closing(openpyxl.load_workbook(content, read_only=True, data_only=True)) as workbook:
        for sheet in workbook.worksheets:
            sheet.reset_dimensions()  # some writers store a wrong size
            columns = zip_longest(*sheet.iter_rows(values_only=True))
            frame = pd.DataFrame(dict(enumerate(columns)), dtype=object)
            sheets[sheet.title] = frame.where(frame.notna(), "")
    return sheets


def read_sas_file(path: Path, encoding: str | None) -> pd.DataFrame:
    import pyreadstat  # pandas reads a SAS transport file's 0 as 5e-79

    options = {"disable_datetime_conversion": True}  # pyreadstat's own wraps a time at 24 hours
    if path.suffix.lower() == ".xpt":
        # A transport file names no encoding. Latin-1 passes its bytes through.
        data, metadata = pyreadstat.read_xport(str(path), encoding="ISO-8859-1", **options)
        frame = pd.DataFrame(data).map(
            lambda x: decode_text(x.encode("latin-1"), encoding) if isinstance(x, str) else x
        )
    else:
        data, metadata = pyreadstat.read_sas7bdat(str(path), encoding=encoding, **options)
        frame = pd.DataFrame(data)
    for name in frame.select_dtypes("number"):
        sas_format = (metadata.original_variable_types.get(str(name)) or "").upper()
        if _SAS_TIME_FORMAT.fullmatch(sas_format):
            frame[name] = pd.to_timedelta(frame[name], unit="s")
        elif _SAS_DATETIME_FORMAT.fullmatch(sas_format):
            frame[name] = pd.to_datetime(frame[name], unit="s", origin="1960-01-01")
        elif _SAS_DATE_FORMAT.fullmatch(sas_format):
            frame[name] = pd.to_datetime(frame[name], unit="D", origin="1960-01-01").dt.date
    return frame
