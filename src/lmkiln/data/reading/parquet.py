"""Rows of Parquet, a batch at a time. A cursor is the number of rows read."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

from lmkiln.config.limits import MAX_ROW_CHARACTERS
from lmkiln.data.reading.remote_files import seekable
from lmkiln.data.reading.types import TOO_LONG, Remote, Row, SourceFile
from lmkiln.util.errors import InputError, import_extra
from lmkiln.util.events import Reporter

_BATCH_BYTES = 1 << 22
_MOST_BATCH_ROWS = 256
_ROWS_SEEN_OF_OTHERS = 100
_MOST_UNPACKED_BYTES = 1 << 27
_MOST_BYTES_A_CHARACTER = 4
_BUFFER_BYTES = 1 << 20
_REMOTE_BUFFER_BYTES = 4 << 20  # Each filling is a request.


def parquet_rows(
    file: SourceFile,
    reporter: Reporter,
    start: Sequence[int] | None,
    columns: list[str] | None,
    see_others: Callable[[dict[str, Any]], None] | None = None,
) -> Iterator[Row]:
    """Yields the rows after the cursor `start`. What is left of a corrupt row group comes as damaged rows.

    Columns that are not asked for are never unpacked, except that `see_others` is shown them in the first few rows.
    """
    arrow = import_extra("pyarrow", "parquet", f"Reading {file.name}")
    parquet = import_extra("pyarrow.parquet", "parquet", f"Reading {file.name}")
    done = start[0] if start else 0
    try:
        with _open(file, reporter) as stream:
            # Without a buffer size, a whole column of a row group is read at once.
            buffer_size = _REMOTE_BUFFER_BYTES if isinstance(file.location, Remote) else _BUFFER_BYTES
            table = parquet.ParquetFile(stream, buffer_size=buffer_size, pre_buffer=False)
            others = [name for name in table.schema_arrow.names if name not in (columns or ())]
            if see_others and others and table.num_row_groups:
                with suppress(arrow.ArrowException, OSError, ValueError):  # Damage there is no harm.
                    for row in islice(_group_rows(table, 0, 0, 0, others, reporter), _ROWS_SEEN_OF_OTHERS):
                        see_others(row.fields)
            end = 0
            for group in range(table.num_row_groups):
                first = end
                end += table.metadata.row_group(group).num_rows
                if end <= done:
                    continue
                try:
                    for row in _group_rows(table, group, first, done, columns, reporter):
                        done = row.line
                        yield row
                except (arrow.ArrowException, OSError, ValueError) as error:
                    cause = f"the Parquet data is corrupt ({_first_line(error)})"
                    yield from (Row({}, number, (number,), cause) for number in range(done + 1, end + 1))
                    done = end
    except (arrow.ArrowException, OSError) as error:
        raise InputError(
            f"{file.name} can't be read as Parquet: {_first_line(error)}\n"
            "Copy or download it again, decompress it if it is compressed, or set --data.format."
        ) from None


def _open(file: SourceFile, reporter: Reporter) -> Any:
    if not isinstance(file.location, Remote):
        return file.location.open("rb")
    if file.location.size is None:
        raise InputError(f"{file.name}: Parquet can't be streamed from a server that gives no length.")
    return seekable(file.location, file.location.size, reporter)


def _group_rows(
    table: Any, group: int, number: int, done: int, columns: list[str] | None, reporter: Reporter
) -> Iterator[Row]:
    """Yields a row group's rows. The file has `number` rows before it, and its first `done` have been read already."""
    metadata = table.metadata.row_group(group)
    if _least_row_bytes(metadata, columns) > _MOST_BYTES_A_CHARACTER * MAX_ROW_CHARACTERS:
        # Such rows might not fit in memory, so the group is never unpacked.
        unread = range(max(number, done) + 1, number + metadata.num_rows + 1)
        yield from (Row({}, each, (each,), TOO_LONG) for each in unread)
        return
    batch_rows = _BATCH_BYTES * metadata.num_rows // max(1, metadata.total_byte_size)
    # Every row may repeat one huge value, which the file's dictionary holds only once.
    batch_rows = min(batch_rows, _MOST_UNPACKED_BYTES // max(1, _dictionary_bytes(metadata)))
    batch_rows = max(1, min(batch_rows, _MOST_BATCH_ROWS))
    for batch in table.iter_batches(batch_rows, row_groups=[group], columns=columns, use_threads=False):
        skipped = min(batch.num_rows, max(0, done - number))
        if skipped:
            reporter.progress()
        number += skipped
        is_large = batch.nbytes > MAX_ROW_CHARACTERS
        for fields in _with_times_as_text(batch.slice(skipped)).to_pylist():
            number += 1
            if is_large and sum(len(cell) for cell in fields.values() if isinstance(cell, str)) > MAX_ROW_CHARACTERS:
                yield Row({}, number, (number,), TOO_LONG)
            else:
                yield Row(fields, number, (number,))


def _least_row_bytes(group: Any, columns: list[str] | None) -> int:
    """Returns the mean unpacked size of a row group's rows, which its largest row has at least."""
    chunks = map(group.column, range(group.num_columns))
    wanted = (chunk for chunk in chunks if columns is None or chunk.path_in_schema in columns)
    return int(sum(chunk.total_uncompressed_size for chunk in wanted) // max(1, group.num_rows))


def _dictionary_bytes(group: Any) -> int:
    """Estimates the unpacked size of a row group's largest dictionary, from its share of its column."""
    largest = 0
    for chunk in map(group.column, range(group.num_columns)):
        if chunk.has_dictionary_page:
            share = (chunk.data_page_offset - chunk.dictionary_page_offset) / max(1, chunk.total_compressed_size)
            largest = max(largest, int(min(1, share) * chunk.total_uncompressed_size))
    return largest


def _with_times_as_text(batch: Any) -> Any:
    """Returns the batch with its times as strings, because Python's datetime can't hold every Parquet time."""
    import pyarrow

    for index, field in enumerate(batch.schema):
        if pyarrow.types.is_temporal(field.type):
            batch = batch.set_column(index, field.name, batch.column(index).cast("string"))
    return batch


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
