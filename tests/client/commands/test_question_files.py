"""What `winnow evaluate --questions` reads, and what it takes for a right reply."""

import pytest

import winnow
from winnow.commands.evaluation.question_files import Question, read_questions
from winnow.commands.evaluation.questions import is_right


@pytest.mark.parametrize(
    "content",
    [
        '{"question": "Who, then?", "answer": "Zoë"}\n{"question": "How much?", "answer": 1.50}',
        '\ufeff\r\n{"Question": "Who, then?", "answer": ["Zoë"], "id": 1}\r\n\r\n'
        '{"question": "How much?", "answer": "1.50"}\r\n',
        'question,answer\n"Who, then?",Zoë\nHow much?,1.50\n',
        "\ufeffid; Answer ;Question\r\n1;Zoë;Who, then?\r\n;;\r\n2;1.50;How much?;\r\n",
        "question\tanswer\nWho, then?\tZoë\nHow much?\t1.50",
    ],
)
def test_the_forms_of_a_file(tmp_path, content):
    (path := tmp_path / "questions").write_bytes(content.encode())
    assert read_questions(path) == [("Who, then?", ["Zoë"]), ("How much?", ["1.50"])]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "has no questions"),
        ("question,answer\n", "has no questions"),
        ("question,reply\nWho?,Me", "begins with 'question,reply', and must"),
        ("question,answer\nWho?", "line 2: answer is missing"),
        ("question,answer\nWho, then?,Me", "line 2, is no CSV: it has 3 cells, and the header 2"),
        ('question,answer\n"Who?,Me', "is no CSV"),
        ('{"question": "Who?", "answer": ""}', "line 1: answer is ''"),
        ('{"question": "Who?", "answer": "Me"}\n{"question"', "line 2, is no JSON"),
    ],
)
def test_a_bad_file(tmp_path, content, message):
    (path := tmp_path / "questions").write_text(content)
    with pytest.raises(winnow.InvalidArgumentError, match=message):
        read_questions(path)


@pytest.mark.parametrize(
    ("reply", "answer", "right"),
    [
        ("Its name is BISCUIT.", "Biscuit", True),
        ("It was 1,912 or so", "12", False),
        ("In New-York", "new york", True),
        ("首都は東京です", "東京", True),
        ("Use a comma", "+", False),
        ("Use +", "+", True),
    ],
)
def test_which_replies_are_right(reply, answer, right):
    assert is_right(reply, Question("?", ["something else", answer])) == right
