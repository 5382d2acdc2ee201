"""Self-contained HTML pages: their templates, and embedded plots and tables."""

import base64
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import jinja2
import pandas as pd

from stangen import resources
from stangen.dataset.csv_format import format_csv

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class EmbeddedPlot:
    title: str
    caption: str
    source: str
    width: int  # in CSS pixels


def render_template(name: str, content: Mapping[str, Any]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(resources.get_resource_directory("templates") / "report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template(name).render(content, version=resources.VERSION)


def embed_csv(table: pd.DataFrame, missing_value: str = ".") -> str:
    return _encode_data_url("text/csv", format_csv(table, missing_value).encode())


def embed_plot(figure: "Figure", title: str, caption: str) -> EmbeddedPlot:
    from stangen.reporting.plots import style  # Matplotlib is slow to import

    width = round(100 * figure.get_figwidth())
    source = _encode_data_url("image/png", style.render_png(figure))
    return EmbeddedPlot(title, caption, source, width)


def _encode_data_url(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"
