"""A sheet of a spreadsheet, which is read as the CSV file that it would be saved as."""

import csv
import io
import zipfile
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import IO, Any

from hybridpca.core.rows import listed
from hybridpca.errors import InputError
from hybridpca.sources.cells import decimal_mark, is_number
from hybridpca.sources.choices import Choices
from hybridpca.sources.csv_file import CsvFile
from hybridpca.sources.names import Spellings
from hybridpca.sources.packing import private_copy
from hybridpca.sources.splits import File
from hybridpca.sources.text_file import TextFile

# Unpacked. A sheet is held in memory whole.
MOST_WORKBOOK_BYTES = 2 << 30

_JUDGED_ROWS = 1000
# A sheet of notes has fewer than this share of the numbers of the fullest.
_LEAST_SHARE = 0.1


def open_workbook(file: File, choices: Choices) -> CsvFile:
    from python_calamine import CalamineWorkbook, SheetVisibleEnum

    if not file.size:
        raise InputError(f"{file.label} is empty. Give a file with rows.")
    with file.fs.open(file.path, "rb") as stream:
        _require_small(stream, file.label)
        book = CalamineWorkbook.from_filelike(stream)
    shown = [sheet.name for sheet in book.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible]
    if choices.sheet is None:
        name = _first_table(book, shown)
    elif (name := Spellings(book.sheet_names).of(choices.sheet) or "") == "":
        raise InputError(f"--sheet names {choices.sheet!r}, but {file.label} has {listed(book.sheet_names)}.")
    sheet = book.get_sheet_by_name(name, load_merged_cells=False)
    # Numbers that are stored as text may have decimal commas, and the others must then be written alike.
    texts = (cell for row in sheet.to_python(nrows=_JUDGED_ROWS) for cell in row if isinstance(cell, str))
    decimal, own = (
        (choices.decimal, True) if choices.decimal else decimal_mark(texts, file.label, choices.decimal_of_others)
    )
    table = CsvFile(
        TextFile(private_copy(file, partial(_write, sheet, decimal))), choices._replace(decimal=decimal), ","
    )
    table.header = replace(table.header, decimal_shown=own)
    if len(shown) > 1 and choices.sheet is None:
        table.notes.insert(0, f"Reading the sheet {name!r} of {file.label}, out of {listed(shown)}. See --sheet.")
    return table


def _require_small(stream: IO[bytes], label: str) -> None:
    with suppress(zipfile.BadZipFile):
        if (size := sum(member.file_size for member in zipfile.ZipFile(stream).infolist())) > MOST_WORKBOOK_BYTES:
            raise InputError(
                f"{label} unpacks to {size >> 20:,} MiB, over the limit of {MOST_WORKBOOK_BYTES >> 20:,}. "
                "Save it as CSV."
            )
    stream.seek(0)


def _first_table(book: Any, names: list[str]) -> str:
    def numbers(name: str) -> int:
        rows = book.get_sheet_by_name(name, load_merged_cells=False).to_python(nrows=_JUDGED_ROWS)
        return sum(is_number(str(cell)) for row in rows for cell in row)

    counts = list(map(numbers, names)) if len(names) > 1 else [0]
    return next(name for name, count in zip(names, counts, strict=True) if count >= _LEAST_SHARE * max(counts))


def _write(sheet: Any, decimal: str, target: IO[bytes]) -> None:
    def text(cell: object) -> object:
        return repr(cell).removesuffix(".0").replace(".", decimal) if isinstance(cell, float) else cell

    stream = io.TextIOWrapper(target, "utf-8", newline="")
    if sheet.start is not None:
        csv.writer(stream, lineterminator="\n").writerows(map(text, row) for row in sheet.iter_rows())
    stream.detach()
