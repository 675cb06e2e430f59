import json
from pathlib import Path

import pytest

import clawloop
from clawloop import Task
from clawloop.agent.examples import example_from, example_of
from clawloop.core.episode import Episode
from clawloop.core.sensitive import details_in
from tests.world import train_in


def shown(question, answer="billing"):
    turns = example_of(Task("t", question, answer))
    return turns and tuple(turn["content"] for turn in turns)


@pytest.mark.parametrize(
    ("text", "detail"),
    [
        *(("Mail {}.", each) for each in ("jane.doe+x@mail.co.uk", "O'Neil@corp.ie", "zoë@müller.de")),
        *(("It is {}, thanks", each) for each in ("+1 (415) 867-2671", "+447911123456", "415-867-2671")),
        *(("It is {}.", each) for each in ("(415) 867-2671", "415.867.2671", "415 867 2671", "07911 123456")),
        *(("({})", each) for each in ("06 12 34 56 78", "030/1234567", "07911123456", "+49 (0)30 1234567")),
        *(
            ("Use {} 12/26", each)
            for each in ("4539 1488 0343 6467", "4539148803436467", "3782-822463-10005")
        ),
        *(("To {} from me", each) for each in ("DE89 3704 0044 0532 0130 00", "GB29NWBK60161331926819")),
        ("To {} from me", "BE68 5390 0754 7034"),
        ("On 2024-03-05 {}", "415-867-2671"),
        ("12,{},x", "415-867-2671"),
        ("SSN {}", "078-05-1120"),
        ("Call me on {}", "4158672671"),
        ("Call {}", "867-2671"),
        ('{{"phone": "{}"}}', "98765 43210"),
        ("My card number is {}", "1234 5678 9012 3456"),
        ("Account no. {}", "31926819"),
        ("电话{}。", "+86 138 0013 8000"),
    ],
)
def test_a_detail_is_replaced_alike_in_the_question_and_the_answer(text, detail):
    question, answer = shown(text.format(detail), detail)
    assert answer != detail
    assert question == text.format(answer)


@pytest.mark.parametrize(
    "text",
    [
        "What is 1234567890 + 9876543210? Or 12345678+87654321, 100 200 300, 1 000 000 000 or 4,158,672,671?",
        "Pi is 3.141592653589793, not 0.4539148803436467, 0.0123456789 or +1234567.891. 987 - 654 - 3210",
        "On 2024-03-05, 05.03.2024 10:30, 03/05/2024 09:15:00, 01-02-24 10:30 or 2024-03-05T10:30:00+01:00",
        "Call me on 05.03.2024, or call on 2024-03-05 at 09:00-17:00. It was 1709634600000 or 20240305103000",
        "Order 4158672671, order #415-867-2671, order id 4539148803436467",
        "112-1234567-1234567, ORD-0123456789",
        "ISBN 0-306-40615-2, 192.168.100.200, v10.2.3456, logo@2x.png, @home, 2019 2020 2021 2022",
        "A phone costs 1200000 won, and the account has $12345678. A cell divides into 1048576.",
        "550e8400-e29b-41d4-a716-446655440000",
    ],
)
def test_other_numbers_stay(text):
    assert details_in(text) == []
    assert shown(text) == (text, "billing")


@pytest.mark.parametrize(
    ("question", "answer", "expected"),
    [
        ("Ring (415) 867-2671", "+14158672671", ("Ring (415) 555-0101", "+14155550101")),
        (
            "JO@Corp.com, al@b.org",
            "jo@corp.com",
            ("person1@example.com, person2@example.com", "person1@example.com"),
        ),
        ("Domain of jo@corp.com?", "corp.com", ("Domain of person1@corp.com?", "corp.com")),
        ("Card 4539 1488 0343 6467", "Ends in 6467", ("Card 4500 0000 0000 0015", "Ends in 0015")),
        ("Who can help?", "Ask support@acme.com", ("Who can help?", "Ask support@acme.com")),
        ("Who is my neighbour?", "jo@corp.com", None),
        ("My password is hunter22", "login", None),
    ],
)
def test_an_example_still_teaches_what_its_row_did(question, answer, expected):
    assert shown(question, answer) == expected


def test_a_success_keeps_the_operators_number_and_valid_tool_calls():
    function = {"name": "find", "arguments": json.dumps({"note": "from\njo@corp.com"})}
    messages = [
        {"role": "system", "content": "Our line is 415-867-1000."},
        {"role": "user", "content": "I am jo@corp.com"},
        {"role": "assistant", "content": None, "tool_calls": [{"id": "c1", "function": function}]},
        {"role": "tool", "tool_call_id": "c1", "content": '{"phone": "+44 7911 123456"}'},
        {"role": "assistant", "content": "We have 07911 123456. Ours is (415) 867-1000."},
    ]
    episode = Episode(task_id="t", split="train", policy="", playbook="", reward=1, messages=messages)
    episode.finish_reason = "stop"
    _, call, result, reply = example_from(episode)
    assert json.loads(call["tool_calls"][0]["function"]["arguments"]) == {"note": "from\nperson1@example.com"}
    assert result["content"] == '{"phone": "+44 7915 550102"}'
    assert reply["content"] == "We have 07915 550102. Ours is (415) 867-1000."


def test_an_extraction_task_gets_examples_and_no_request_holds_anothers_address():
    rows = [{"question": f"Ticket {n} from u{n}@corp.com", "answer": f"u{n}@corp.com"} for n in range(24)]
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    sent = []

    def respond(body):
        if body["model"] == "reflector":
            return '{"edits": []}'
        sent.append(json.dumps(body["messages"]))
        has_example = any(message["role"] == "assistant" for message in body["messages"])
        return body["messages"][-1]["content"].split()[-1] if has_example else "?"

    settings = {"env_config": {"path": "rows.jsonl", "grader": "exact"}, "n_iterations": 1}
    for name, playbook in (("nearest", {"nearest_examples": 2}), ("worked", {})):
        result = train_in(respond, env_type="dataset", playbook=playbook, output_dir=name, **settings)
        assert result.final.reward == 1
        assert "corp.com" not in str(clawloop.load(name).apply([{"role": "user", "content": "Ticket 3"}]))
    assert {request.count("@corp.com") for request in sent} == {1}
