"""Rows of a table as a source and its target."""

from collections.abc import Iterator
from typing import Any

from lmkiln.config.languages import is_language, spelt_as
from lmkiln.config.options import ReadOptions
from lmkiln.data.reading.columns import listed, matching
from lmkiln.data.reading.rows import Unusable, read_rows, refusal, text_of
from lmkiln.data.reading.table import Table, open_table
from lmkiln.data.reading.types import BLANKS, Record, Row, SourceFile
from lmkiln.data.reading.unused_fields import UnusedFields
from lmkiln.util.errors import InputError
from lmkiln.util.events import Reporter

_USUAL = (
    *(("source", "target"), ("src", "tgt"), ("src", "trg"), ("input", "output"), ("input", "target")),
    *(("article", "highlights"), ("document", "summary"), ("text", "summary"), ("article", "summary")),
    *(("dialogue", "summary"), ("complex", "simple")),
)
Languages = tuple[str | None, str | None]


def read_paired(
    file: SourceFile, options: ReadOptions, reporter: Reporter, asked: Languages, only_short: bool = False
) -> tuple[Languages, Iterator[Record]]:
    """Returns the languages and the pairs. The languages are those asked for, or those the columns are named for."""
    if file.format == "text" or file.holds_tokens:
        raise InputError(
            f"{file.name} is not a table of pairs. Give files of lines as --source FILE --target FILE; "
            "or if it is CSV, TSV or JSON Lines, say which with --data.format."
        )
    table, reading = open_table(file, options, reporter, _unnested)
    columns = _columns(table, options.column, asked, reporter, only_short)
    source, target = (_language_of_column(name, only_short) for name in columns)
    return (asked[0] or source, asked[1] or target), _records(file, reading, reporter, columns)


def _language_of_column(name: str, only_short: bool) -> str | None:
    code = name.strip()
    code = code.lower() if len(code) <= 3 else code
    return code if is_language(code, only_short) else None


def _unnested(row: Row) -> Row:
    """Returns the row with the languages of any `translation` object as its columns."""
    inner: Any = row.fields.get("translation")
    return row._replace(fields=inner) if isinstance(inner, dict) else row


def _columns(
    table: Table, given: str | None, asked: Languages, reporter: Reporter, only_short: bool
) -> tuple[str, str]:
    """Returns the source's column and the target's: those given, those named for languages, or the usual ones."""
    names = table.names
    fix = "Name them with --data.column SOURCE,TARGET."
    if given:
        parts = given.split(",")
        if len(parts) != 2:
            raise table.unclear("a pair needs two columns.", fix)
        return table.named(parts[0].strip(), "--data.column"), table.named(parts[1].strip(), "--data.column")
    # A column named `id` is seldom Indonesian, unless it is one of just two that are named like languages.
    languages = [name for name in names if _language_of_column(name, only_short) not in (None, "id")]
    if languages and len(names) == 2 and all(len(name.strip()) == 2 for name in names):
        languages = names
    usual = next((pair for pair in _USUAL if all(matching(name, names) for name in pair)), None)
    if usual:  # Beside those, columns such as `cat` and `lat` are not Catalan and Latin.
        languages = [name for name in languages if len(name.strip()) == 2]
    if len(languages) >= 2:
        return _direction(table, languages, asked, reporter)
    if usual:
        return matching(usual[0], names)[0], matching(usual[1], names)[0]
    if len(names) != 2:
        raise InputError(f"{table.name}: no two columns plainly hold a source and a target.\n{listed(names)}\n{fix}")
    reporter.notice(f"The source is read from the column {names[0]!r}, and the target from {names[1]!r}.")
    return names[0], names[1]


def _direction(table: Table, languages: list[str], asked: Languages, reporter: Reporter) -> tuple[str, str]:
    """Returns two of the columns that are named for languages. Those not asked for are taken in the table's order."""
    flags = "--source-language and --target-language"
    codes = [name.strip() for name in languages]
    source, target = (table.named(spelt_as(code, codes), flags) if code else None for code in asked)
    rest = [name for name in languages if name not in (source, target)]
    if len(rest) > [source, target].count(None) > 0:
        raise table.unclear("it has several languages.", "Choose with --source-language and --target-language.")
    source = source or rest.pop(0)
    target = target or rest.pop(0)
    if not any(asked):
        reporter.notice(f"The direction is taken as {source} to {target}. --source-language chooses the other.")
    return source, target


def _records(file: SourceFile, options: ReadOptions, reporter: Reporter, columns: tuple[str, str]) -> Iterator[Record]:
    unused = UnusedFields([*columns, "translation"], reporter)
    for whole_row in read_rows(file, options, reporter):
        row = _unnested(whole_row)
        unused.see(whole_row.fields | row.fields)
        try:
            texts = tuple(text_of(row, column) for column in columns)
        except Unusable as error:
            if not options.skip_damaged:
                raise refusal(file, row, str(error)) from None
            yield Record((), dropped="damaged")
        else:
            yield Record(texts, dropped=None if all(text.strip(BLANKS) for text in texts) else "empty")
