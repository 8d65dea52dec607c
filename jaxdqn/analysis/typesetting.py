"""Writes a report's tables: CSV with every digit, and Markdown and LaTeX rounded as for a paper."""

import math
import re
import unicodedata
from collections.abc import Callable
from pathlib import Path

import pandas as pd

from jaxdqn.analysis.summaries import interval_columns
from jaxdqn.store.tables import as_csv
from jaxdqn.store.text import printable

TITLES = {
    "normalised_iqm": "IQM",
    "median": "Median",
    "mean": "Mean",
    "optimality_gap": "Optimality gap",
    "probability": "Probability",
}

_MAX_ENV_COLUMNS = 6  # with more environments than this and than settings, each gets a row instead

_LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\textasciigrave{}",
    "−": "$-$",
    "≤": r"$\leq$",
    "≥": r"$\geq$",
    "≠": r"$\neq$",
    "≈": r"$\approx$",
    "∞": r"$\infty$",
}
_GREEK = "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ"


def _interval(row: pd.Series, name: str) -> str:
    """Formats "value [low, high]". The largest of the three gets three significant digits, or all its whole digits."""
    value, low, high = (row[column] for column in (name, *interval_columns(name)))
    if not math.isfinite(value):
        return "–"
    largest = max(abs(x) for x in (value, low, high) if math.isfinite(x))
    places = max(0, 2 - math.floor(math.log10(largest))) if largest else 0
    middle, *ends = (f"{x:z.{places}f}".replace("-", "−") for x in (value, low, high))
    return f"{middle} [{', '.join(ends)}]" if math.isfinite(low) else middle


def _failure_note(row: pd.Series) -> str:
    counts = [f"{row[name]} {name}" for name in ("diverged", "unfinished") if row.get(name)]
    return f" ({', '.join(counts)})" if counts else ""


def for_reading(table: pd.DataFrame) -> pd.DataFrame:
    """Formats a table as text, with an estimate and its interval per cell. Scores become settings by environments."""
    if table.empty:
        return table
    if "env" in table:
        cells = table.assign(cell=[_interval(row, "iqm") + _failure_note(row) for _, row in table.iterrows()])
        is_long = table.env.nunique() > max(table.setting.nunique(), _MAX_ENV_COLUMNS)
        down, across = ("env", "setting") if is_long else ("setting", "env")
        wide = cells.pivot_table(index=down, columns=across, values="cell", aggfunc="first", sort=False)
        return wide.fillna("–").reset_index(names="Environment" if is_long else "Setting", allow_duplicates=True)
    names = {name.capitalize(): table[name] for name in ("setting", "beats") if name in table}
    estimates = {title: [_interval(row, x) for _, row in table.iterrows()] for x, title in TITLES.items() if x in table}
    return pd.DataFrame(names | estimates)


def _rows(table: pd.DataFrame, escape: Callable[[str], str]) -> list[list[str]]:
    rows = [table.columns, *table.itertuples(index=False)]
    return [[escape(printable(cell).replace("\n", " ")) for cell in row] for row in rows]


def _alignments(table: pd.DataFrame) -> list[str]:
    names = 2 if list(table.columns[:2]) == ["Setting", "Beats"] else 1
    return ["l"] * names + ["r"] * (len(table.columns) - names)


def _in_markdown(text: str) -> str:
    """Escapes Markdown, including the dot and colon that would make an address a link. Intervals are left alone."""
    if re.fullmatch(r"[−\d.]+ \[[−\d., ]+\]( \([\w, ]+\))?", text):
        return text
    return re.sub(r"[\\`*_\[\]<>|&~$@!:]|(?<=www)\.", r"\\\g<0>", text)


def markdown(table: pd.DataFrame) -> str:
    header, *rows = _rows(table, _in_markdown)
    rule = ["---" if side == "l" else "---:" for side in _alignments(table)]
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, rule, *rows))


def _latex_character(character: str) -> str:
    if character not in _GREEK:
        return _LATEX.get(character, character)
    name = unicodedata.name(character).split()[-1].lower().replace("lamda", "lambda")
    return f"$\\{name.capitalize() if character.isupper() else name}$"


def _in_latex(text: str) -> str:
    """Escapes LaTeX. Braces keep `--` from becoming a dash, and a leading `[` or `*` from joining the previous row."""
    escaped = re.sub(r"-(?=-)", "-{}", "".join(map(_latex_character, unicodedata.normalize("NFKC", text))))
    return f"{{{escaped}}}" if escaped.lstrip().startswith(("[", "*", "(")) else escaped


def latex(table: pd.DataFrame) -> str:
    """Formats a table as a LaTeX `tabular`, with the rules of the booktabs package."""
    header, *rows = (f"{' & '.join(row)} \\\\" for row in _rows(table, _in_latex))
    begin = f"\\begin{{tabular}}{{{''.join(_alignments(table))}}}"
    return "\n".join([begin, r"\toprule", header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}", ""])


def write_table(table: pd.DataFrame, stem: Path) -> list[Path]:
    """Writes `stem`.csv, .md and .tex, and returns their paths."""
    shown, cells = for_reading(table), table.astype(object).where(table.notna(), None)
    contents = {
        "csv": as_csv([table.columns, *cells.itertuples(index=False)]),
        "md": markdown(shown).encode(),
        "tex": latex(shown).encode(),
    }
    paths = {suffix: stem.with_name(f"{stem.name}.{suffix}") for suffix in contents}
    for suffix, path in paths.items():
        path.write_bytes(contents[suffix])
    return list(paths.values())
