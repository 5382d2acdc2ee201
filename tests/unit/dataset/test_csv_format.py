"""Text stays text in a spreadsheet, and stangen reads its own CSV files back unchanged."""

import base64
import csv
import io
import re

import pandas as pd
import pytest

import stangen
from stangen.dataset.csv_format import format_csv
from stangen.dataset.table import read_table
from tests.helpers.normal_means import SPEC
from tests.helpers.paths import DATA_DIRECTORY

CASE = DATA_DIRECTORY / "cases/csv_formula"


def find_formulas(text):
    cells = [cell for row in csv.reader(io.StringIO(text)) for cell in row]
    return [cell for cell in cells if re.match(r"\s*([=@]|[+-](?![\d.e+-]+$))", cell)]


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        *[(text, f"'{text}") for text in ("=1+1", "@SUM(A1)", "+A2", "-2+3", "-", "'=1+1")],
        *[(text, text) for text in ("-2.5", "+3", "-1e-05", "a=b", "'quoted'", "'-5")],
    ],
)
def test_cells_and_headers_round_trip(tmp_path, cell, expected):
    text = format_csv(pd.DataFrame({"ID": [cell], cell: [-1.5]}))
    assert text == f"ID,{expected}\n{expected},-1.5\n"
    (tmp_path / "table.csv").write_text(text)
    ids, values = read_table(tmp_path / "table.csv", ["ID"]).columns
    assert (ids.text[0], values.header, values.numbers[0]) == (cell, cell, -1.5)


def test_no_output_holds_a_formula_and_outputs_read_back(tmp_path):
    table = pd.read_csv(CASE / "data.csv", dtype=str).query("DV != '.'")
    table = table[["ID", "TIME", "DV", "NOTE"]].rename(columns={"ID": "=id", "NOTE": "@note"})
    spec = SPEC | {"data": {"columns": {"ID": "=id"}}}
    fit = stangen.fit(spec, tmp_path / "fit", data=table, chains=2, draws=20, seed=1)
    page = stangen.report(fit).read_text()
    stangen.predict(fit, tmp_path / "predicted.csv")
    stangen.compare({"=label": fit}, tmp_path / "compared.csv", loo=False)
    stangen.simulate(spec, tmp_path / "simulated.csv", data=table)

    downloads = re.findall(r"data:text/csv;base64,([\w+/=]+)", page)
    texts = [base64.b64decode(download).decode() for download in downloads]
    texts += [path.read_text() for path in tmp_path.rglob("*.csv")]
    assert len(texts) >= 7
    assert find_formulas("".join(texts)) == []

    assert list(fit.records.subject_ids) == list(table["=id"].unique())
    assert set(fit.records.table["@note"]) == {"=2+3"}
    assert format_csv(fit.records.table) == (fit.path / "data.csv").read_text()
    simulated_again = stangen.simulate(spec, data=tmp_path / "simulated.csv", typical=True)
    assert list(simulated_again["=id"]) == list(table["=id"])
