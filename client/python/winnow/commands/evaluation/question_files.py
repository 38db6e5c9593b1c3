"""A user's questions and answers, from JSON Lines or CSV."""

import csv
import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from winnow.commands.shared import read_text
from winnow.errors import InvalidArgumentError


class Question(NamedTuple):
    text: str
    answers: list[str]  # Any of them is right.


def read_questions(path: Path) -> list[Question]:
    """The content tells which of the two formats it is."""
    text = read_text(path)
    records = _json_lines if text.lstrip().startswith("{") else _csv_rows
    questions = [_question(f"{path}, line {line}", record) for line, record in records(path, text)]
    if not questions:
        raise InvalidArgumentError(f"{path} has no questions, and must have at least 1")
    return questions


def _json_lines(path: Path, text: str) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(text.split("\n"), 1):
        try:
            if line.strip():
                yield number, json.loads(line, parse_float=str, parse_int=str)
        except json.JSONDecodeError as error:
            raise InvalidArgumentError(f"{path}, line {number}, is no JSON: {error.msg}") from None


def _csv_rows(path: Path, text: str) -> Iterator[tuple[int, Any]]:
    # Spreadsheets write semicolons where a comma is the decimal mark.
    delimiter = max(",;\t", key=text.lstrip().partition("\n")[0].count)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    rows = (row for row in reader if any(cell.strip() for cell in row))
    try:
        header = next(rows, [])
        if header and not {"question", "answer"} <= {cell.strip().lower() for cell in header}:
            raise InvalidArgumentError(
                f"{path} begins with {delimiter.join(header)[:80]!r}, and must begin with a JSON "
                "object, or with a CSV header that has the columns question and answer"
            )
        for row in rows:
            if any(row[len(header) :]):
                raise csv.Error(f"it has {len(row)} cells, and the header {len(header)}")
            yield reader.line_num, dict(zip(header, row, strict=False))
    except csv.Error as error:
        raise InvalidArgumentError(f"{path}, line {reader.line_num}, is no CSV: {error}") from None


def _question(place: str, record: object) -> Question:
    fields = record if isinstance(record, dict) else {}
    fields = {name.strip().lower(): value for name, value in fields.items()}
    question, answer = fields.get("question"), fields.get("answer")
    answers = answer if isinstance(answer, list) and answer else [answer]
    for name, value in [("question", question), *(("answer", one) for one in answers)]:
        if not isinstance(value, str) or not value.strip():
            given = "missing" if value is None else repr(value)
            raise InvalidArgumentError(f"{place}: {name} is {given}, and must be some text")
    return Question(str(question).strip(), [str(one).strip() for one in answers])
