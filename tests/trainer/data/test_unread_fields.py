"""A field that is not read and could overturn the reading stops the job, with advice that works."""

import csv
import json

import pytest

from shardrun.trainer.util.errors import UserError
from support.preparing import advice, assistant, chat, prepared, trained_texts, user
from support.tiny import make_model, write_rows

END = "<|im_end|>"
GOOD, BAD = "the good one", "that dog"
LISTED = {"prompt": "name a cat", "responses": [BAD, GOOD]}
COLUMNS = {"prompt": "name a cat", "response_0": BAD, "response_1": GOOD}
PAIR = {"prompt": "name a cat", "chosen": GOOD, "rejected": BAD}
RETRY = [user("name a cat"), assistant(BAD), user("more"), assistant(GOOD)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("model"), weights=False)


@pytest.fixture
def read(model, tmp_path):
    """Gives the trained texts without their end tokens, and the data."""

    def trained(rows, **keys):
        file = write_rows(tmp_path / "rows.jsonl", rows) if isinstance(rows, list) else rows
        encoder, data = prepared(model, file, **keys)
        return [text.replace(END, "") for text in trained_texts(encoder, data.train)], data

    return trained


def refusal(read, rows, **keys):
    with pytest.raises(UserError, match=r"rows\.\w+, line \d+: ") as caught:
        read(rows, **keys)
    return caught.value


def items(bad, good):
    return {"prompt": "name a cat", "answers": [{"text": BAD, **bad}, {"text": GOOD, **good}]}


RANKED = {
    "a number on each": (
        items({"pm_score": 0, "selected": False}, {"pm_score": 6, "selected": True}),
        "score",
    ),
    "a flag in words": (items({"verdict": "bad"}, {"verdict": "good"}), "score"),
    "a flag as a letter": (items({"sound": "F"}, {"sound": "T"}), "score"),
    "nested, as text": (items(*({"notes": {"Help": {"Rating": n}}} for n in "15")), "score"),
    "several raters": (items({"votes": [1, 2]}, {"votes": [5, 4, 1]}), "score"),
    "on messages": ({"prompt": "a", "replies": [assistant(BAD, stars=1), assistant(GOOD, stars=4)]}, "score"),
    "a list": (LISTED | {"sort": [0, 1]}, "score"),
    "a list of objects": (LISTED | {"reviews": [{"merit": 0.1}, {"merit": 0.7}]}, "score"),
    "a list under metadata": (LISTED | {"metadata": {"merit": [2, 9]}}, "score"),
    "a column for each": (LISTED | {"merit_a": 2.5, "merit_b": 9.5}, "score"),
    "an index": (LISTED | {"chosen_id": 1}, "winner"),
    "an index from 1": (LISTED | {"pick": 2}, "winner"),
    "a list of indexes": (LISTED | {"picks": [1]}, "winner"),
    "a flag that only the best has": (items({}, {"is_accepted": True}), "score"),
    "numbers as NumPy prints them": (LISTED | {"votes": "[1 5]"}, "score"),
    "numbers between semicolons": (LISTED | {"votes": "0.5;2"}, "score"),
    "a grade out of five": (items({"mark": "1/5"}, {"mark": "4/5"}), "score"),
    "columns that start with an ordinal": (LISTED | {"second_merit": 9.5, "first_merit": 3}, "score"),
    "parallel lists": ({"prompt": "a", "answers": {"text": [BAD, GOOD], "ups": [1, 9]}}, "score"),
    "a rating of the length": (items(*({"ratings": {"length": n}} for n in (1, 5))), "score"),
    "a side": (LISTED | {"pick": "right"}, "winner"),
    "a judge's letter": (LISTED | {"pick": "[[B]]"}, "winner"),
    "an ordinal": (LISTED | {"pick": "Second"}, "winner"),
    "a letter": (LISTED | {"pick": "B"}, "winner"),
    "the reply's text": (LISTED | {"best": GOOD}, "winner"),
    "the reply's id": (items({"id": 730}, {"id": 731}) | {"accepted_answer_id": 731}, "winner"),
}


@pytest.mark.parametrize("shape", RANKED)
def test_file_order_is_not_taken_for_rank_beside_a_field_that_may_rank(read, shape):
    row, role = RANKED[shape]
    error = refusal(read, [row] * 3, objective="dpo")
    columns = {role: advice(error, f"data.columns.{role}")}
    assert read([row] * 3, objective="dpo", data__columns=columns)[0] == [GOOD, BAD] * 3
    trained, data = read([row] * 3, objective="dpo", data__ignore=advice(error, "data.ignore"))
    assert trained == [BAD, GOOD] * 3
    assert not any("not trained on" in notice for notice in data.notices)


@pytest.mark.parametrize("keys", [{"objective": "kto"}, {"task": "reward-model"}])
def test_every_reader_of_ranked_replies_refuses_it(read, keys):
    assert "data.columns.score=sort" in str(refusal(read, [LISTED | {"sort": [0, 1]}], **keys))


@pytest.mark.parametrize("field", [{"score": [0.1, 0.9]}, {"rank": [2, 1]}, {"rating": ["N/A", "1", "2"]}])
def test_a_list_whose_name_gives_its_sense_ranks_the_replies(read, field):
    replies = ["red", BAD, GOOD][-len(*field.values()) :]
    trained, _ = read([LISTED | {"responses": replies} | field], objective="dpo")
    assert trained == [GOOD, BAD]


@pytest.mark.parametrize("name", ["-errors", "-answers.errors"])
def test_a_minus_prefers_the_lowest(read, name):
    row = items({"errors": 3}, {"errors": 0})
    assert read([row], objective="dpo", data__columns={"score": name})[0] == [GOOD, BAD]


def test_a_table_is_judged_by_the_lists_in_its_cells(read, tmp_path):
    with (file := tmp_path / "rows.csv").open("w", newline="") as stream:
        csv.writer(stream).writerows(
            [["Prompt", "Responses", "Up Votes"], ["a", json.dumps([BAD, GOOD]), "[1, 7]"]]
        )
    columns = {"score": advice(refusal(read, file, objective="dpo"), "data.columns.score")}
    assert read(file, objective="dpo", data__columns=columns)[0] == [GOOD, BAD]


def test_a_winner_picks_among_columns_and_a_tie_is_set_aside(read):
    swapped = COLUMNS | {"response_0": GOOD, "response_1": BAD}
    rows = [COLUMNS | {"better_id": 1}, swapped | {"better_id": 0}, COLUMNS | {"better_id": 1}]
    rows += [COLUMNS | {"better_id": "tie"}, COLUMNS | {"better_id": "NaN"}]
    rivals = {"response": advice(refusal(read, rows, objective="dpo"), "data.columns.response")}
    for columns in (rivals, {"chosen": "response_0", "rejected": "response_1"}):
        winner = advice(refusal(read, rows, objective="dpo", data__columns=columns), "data.columns.winner")
        trained, data = read(rows, objective="dpo", data__columns=columns | {"winner": winner})
        assert trained == [GOOD, BAD] * 3
        assert "2 rows set aside, as no reply is preferred" in data.notices[0]


@pytest.mark.parametrize(("endings", "winner"), [("ab", "model_b"), ("12", 1.0), ("ba", "A")])
def test_a_winner_may_name_a_column_by_its_ending(read, endings, winner):
    texts = [GOOD, BAD] if winner == 1 else [BAD, GOOD]
    row = {"prompt": "a", "won": winner} | {
        f"text_{end}": text for end, text in zip(endings, texts, strict=True)
    }
    columns = {"response": [f"text_{end}" for end in endings], "winner": "won"}
    assert read([row], objective="dpo", data__columns=columns)[0] == [GOOD, BAD]


SIDES = {"prompt": "name a cat", "text_a": BAD, "text_b": GOOD}
BY_COLUMN = {"response": ["text_a", "text_b"]}


@pytest.mark.parametrize(
    ("fields", "role"),
    [
        ({"b_merit": 9, "a_merit": 3}, "score"),
        ({"text_a_rating": 3, "text_b_rating": 9}, "score"),
        ({"text_a": {"text": BAD, "ups": 3}, "text_b": {"text": GOOD, "ups": 9}}, "score"),
        ({"model_a": "ant", "model_b": "bee", "won": "bee"}, "winner"),
    ],
)
def test_the_fields_of_each_reply_column_are_found_wherever_their_names_differ(read, fields, role):
    error = refusal(read, [SIDES | fields], objective="dpo", data__columns=BY_COLUMN)
    columns = BY_COLUMN | {role: advice(error, f"data.columns.{role}")}
    assert read([SIDES | fields], objective="dpo", data__columns=columns)[0] == [GOOD, BAD]


def test_a_minus_makes_a_winners_flag_that_of_the_first_reply(read):
    rows = [SIDES | {"a_wins": False}, SIDES | {"text_a": GOOD, "text_b": BAD, "a_wins": True}]
    assert "with a minus" in str(refusal(read, rows, objective="dpo", data__columns=BY_COLUMN))
    columns = BY_COLUMN | {"winner": "-a_wins"}
    assert read(rows, objective="dpo", data__columns=columns)[0] == [GOOD, BAD] * 2


@pytest.mark.parametrize("values", [(-3, 2), (-1, 1), (0.1, 0.8), (2, 7), ("A>B", "B>A"), ("回答A", "回答B")])
def test_a_margin_or_a_verdict_that_names_no_reply_is_refused(read, values):
    rows = [SIDES | {"leaning": value} for value in values]
    assert "add a column" in str(refusal(read, rows, objective="dpo", data__columns=BY_COLUMN))
    rows = [row | {"best": "b"} for row in rows]
    assert read(rows, objective="dpo", data__columns=BY_COLUMN | {"winner": "best"})[0] == [GOOD, BAD] * 2


def test_tags_on_rival_replies_are_refused(read):
    assert "is a tag" in str(refusal(read, [items({"quality": "low"}, {"quality": "high"})], objective="dpo"))


@pytest.mark.parametrize("objective", ["dpo", "sft"])
def test_scores_that_contradict_the_named_sides_are_refused(read, objective):
    rows = [
        {"prompt": "a", "chosen": GOOD, "rejected": BAD, "chosen_merit": 9, "rejected_merit": 3},
        {"prompt": "a", "chosen": BAD, "rejected": GOOD, "chosen_merit": 3, "rejected_merit": 9},
    ]
    columns = {"score": advice(refusal(read, rows, objective=objective), "data.columns.score")}
    assert read(rows, objective="dpo", data__columns=columns)[0] == [GOOD, BAD] * 2


@pytest.mark.parametrize("objective", ["dpo", "sft"])
@pytest.mark.parametrize(
    ("name", "kept", "reversed_", "role", "sign"),
    [
        ("swapped", False, True, "winner", ""),
        ("is_flipped", "F", "T", "winner", ""),
        ("label", 1, 0, "winner", "-"),
        ("winner", 1, 2, "winner", ""),
        ("winner", "chosen", "rejected", "winner", ""),
        ("winner", "model_a", "model_b", "winner", ""),
        ("ratings", [5, 2], [1, 4], "score", ""),
    ],
)
def test_a_field_that_reverses_some_named_pairs_is_refused(
    read, objective, name, kept, reversed_, role, sign
):
    rows = [PAIR | {name: kept}, PAIR | {"chosen": BAD, "rejected": GOOD, name: reversed_}]
    error = refusal(read, rows, objective=objective)
    columns = {role: sign + advice(error, f"data.columns.{role}")}
    assert read(rows, objective="dpo", data__columns=columns)[0] == [GOOD, BAD] * 2
    assert read(rows, objective=objective, data__ignore=advice(error, "data.ignore"))[0][0] == GOOD


def test_a_mark_that_only_the_swapped_pairs_have_is_refused(read):
    assert "every row" in str(refusal(read, [PAIR, PAIR | {"swapped": True}], objective="dpo"))


@pytest.mark.parametrize("order", [[2, 0, 1], "3,1,2"])
def test_a_permutation_is_said_to_be_either_ranks_or_an_order(read, order):
    rows = [LISTED | {"responses": [BAD, GOOD, "red"], "order": order}]
    error = refusal(read, rows, objective="dpo")
    assert "put each row's replies in that order" in str(error)
    columns = {"score": "-" + advice(error, "data.columns.score")}
    assert read(rows, objective="dpo", data__columns=columns)[0] == [GOOD, "red", BAD]


@pytest.mark.parametrize(
    "row",
    [LISTED | {"tags": ["low", "high"]}, LISTED | {"marks": ["F", "C"]}, items({"mark": "F"}, {"mark": "C"})],
)
def test_tags_and_grades_that_may_judge_the_replies_must_become_numbers(read, row):
    assert "write it as numbers" in str(refusal(read, [row] * 3, objective="dpo"))


def test_a_winner_may_be_a_reply_that_looks_like_a_flag(read):
    row = LISTED | {"responses": ["T", "F"], "best": "T"}
    assert read([row], objective="dpo", data__columns={"winner": "best"})[0] == ["T", "F"]


def test_replies_and_a_prompt_under_other_names_are_read_as_advised(read):
    rows, columns = [{"history": "name a cat", "drafts": [GOOD, BAD]}], {}
    for role in ("response", "prompt"):
        error = refusal(read, rows, objective="dpo", data__columns=columns)
        columns[role] = advice(error, f"data.columns.{role}")
    assert read(rows, objective="dpo", data__columns=columns)[0] == [GOOD, BAD]


def test_labelled_steps_are_refused_as_stepwise_data(read):
    row = {"prompt": "a", "completions": ["one", "two", "three"], "labels": [False, True, True]}
    assert "stepwise data" in str(refusal(read, [row], objective="dpo"))


@pytest.mark.parametrize("missing", [{"ratings": [None, None]}, {"ratings": None}, {}])
def test_a_row_without_ratings_is_set_aside_and_counted(read, missing):
    trained, data = read([LISTED | {"ratings": [1, 5]}, LISTED | missing], objective="dpo")
    assert trained == [GOOD, BAD]
    assert "1 row set aside, as the replies have no scores" in data.notices[0]


def test_a_row_whose_replies_lack_the_scores_of_the_others_is_not_read_in_order(read):
    assert read([items({"score": 0}, {"score": 1}), items({}, {})], objective="dpo")[0] == [GOOD, BAD]


TREE = {"text": "name a cat", "role": "prompter"}
TREE["replies"] = [{"text": text, "role": "assistant", "rank": rank} for rank, text in ((1, BAD), (0, GOOD))]
COMPARED = {
    "several chosen": ({"prompt": "a", "chosen": [GOOD, "red"], "rejected": [BAD]}, [GOOD, "red", BAD]),
    "a context": (
        {
            "context": [user("a")],
            "completions": [
                {"rank": n, "completion": [assistant(text)]} for n, text in ((1, BAD), (0, GOOD))
            ],
        },
        [GOOD, BAD],
    ),
    "a tree": (TREE, [GOOD, BAD]),
    "a tree under its prompt": ({"tree_id": "x", "prompt": TREE}, [GOOD, BAD]),
}


@pytest.mark.parametrize("shape", COMPARED)
def test_rival_replies_are_never_one_chat_and_the_advised_objective_reads_them(read, shape):
    row, expected = COMPARED[shape]
    assert read([row], objective=advice(refusal(read, [row]), "objective"))[0] == expected


def test_several_rejected_replies_beside_a_chat(read):
    row = chat(user("a"), assistant(GOOD), rejected_response=[BAD, "red"])
    assert read([row], objective="dpo")[0] == [GOOD, BAD, "red"]


def test_a_missing_prompt_is_reported_with_the_files_own_columns(read):
    rows = [{"src": ["name a cat"], "tgt": [], "response": [[BAD], [GOOD]], "sort": [0, 1]}]
    error = refusal(read, rows, objective="dpo")
    assert "completion" not in str(error)
    columns = {"prompt": advice(error, "data.columns.prompt")}
    columns["score"] = advice(
        refusal(read, rows, objective="dpo", data__columns=columns), "data.columns.score"
    )
    assert read(rows, objective="dpo", data__columns=columns)[0] == [GOOD, BAD]


def test_a_call_and_its_result_in_one_message(read):
    both = {"role": "tool", "name": "look", "parameters": {"at": "cat"}, "observation": {"colour": "red"}}
    call = {"function": {"name": "look", "arguments": {"at": "cat"}}}
    apart = [assistant("", tool_calls=[call]), {"role": "tool", "name": "look", "content": {"colour": "red"}}]
    first, second = (
        read([chat(user("a"), *middle, assistant(GOOD))], model__chat_template="chatml")[1]
        for middle in ([both], apart)
    )
    assert (first.fingerprint, first.notices) == (second.fingerprint, ())


def answered(reply, **more):
    return {"prompt": "name a cat", "completion": reply, **more}


MASKED = {
    "a list for the turns": [chat(*RETRY, message_loss_mask=[0, 0, 0, 1])],
    "a list for the replies": [chat(*RETRY, metadata={"usable": [False, True]})],
    "a list in a text": [chat(*RETRY, keep="0,0,0,1")],
    "a flag on each reply": [chat(user("a"), assistant(BAD, ok=False), user("b"), assistant(GOOD, ok=True))],
    "a nested flag": [
        chat(user("a"), assistant(text, metadata={"ok": ok})) for text, ok in ((BAD, "no"), (GOOD, "yes"))
    ],
    "a flag that only good replies have": [chat(*RETRY[:3], assistant(GOOD, final=True))],
    "a flag that only good rows have": [answered(GOOD, approved=True), answered(BAD)],
    "a flag in another language": [
        chat(user("a"), assistant(BAD, 对="否"), user("b"), assistant(GOOD, 对="是"))
    ],
    "a verdict as T or F": [answered(GOOD, sound="T"), answered(BAD, sound="F")],
    "a verdict as Y or N": [answered(GOOD, sound="Y"), answered(BAD, sound="N")],
    "a list of T and F": [chat(*RETRY, sound=["F", "T"])],
    "a second flag beside weights": [
        chat(user("a"), assistant("red", weight=0), user("b"), assistant(text, weight=1, ok=ok))
        for text, ok in ((BAD, False), (GOOD, True))
    ],
    "a verdict as a number": [answered(GOOD, label=1), answered(BAD, label=0)],
    "a verdict under any name": [answered(GOOD, thumbs="up"), answered(BAD, thumbs="down")],
}


@pytest.mark.parametrize("shape", MASKED)
def test_a_reply_that_a_field_may_mark_as_bad_is_not_trained_unasked(read, shape):
    rows = MASKED[shape]
    error = refusal(read, rows)
    mask = advice(error, "data.columns.mask")
    trained, data = read(rows, data__columns={"mask": mask})
    assert trained == [GOOD]
    assert not any("not trained on" in notice for notice in data.notices)
    assert read(rows, data__columns={"mask": f"-{mask}"})[0] == [BAD]
    assert BAD in "".join(read(rows, data__ignore=advice(error, "data.ignore"))[0])


@pytest.mark.parametrize(
    "rows",
    [
        [chat(user("a"), assistant(BAD, stars=1), user("b"), assistant(GOOD, stars=5))],
        [chat(*RETRY, bad_turns=[1])] * 3,
        [chat(*RETRY, notes=[{"turn": 1, "bad": True}])],
        [chat(*RETRY, usable={"1": False, "3": True})],
        [chat(user("a"), assistant(BAD, loss_weight=0.01), user("b"), assistant(GOOD, loss_weight=1))],
        [chat(user("a"), assistant(BAD, loss_scale=-1), user("b"), assistant(GOOD, loss_scale=1))],
        [chat(user("a"), assistant(BAD, parent_id="m1"), assistant(GOOD, parent_id="m1"))],
        [chat(*RETRY, parts=["context", "context", "context", "target"])],
        [chat(user("a"), assistant("red", weight=0), *RETRY, keep=[0, 0, 0, 0, 0, 1])],
        [answered(GOOD, merit=0.9), answered(BAD, merit=0.1)],
        [answered(GOOD, label=1), answered(BAD, label=0), answered("red", label="n/a")],
        [chat(*RETRY, first_good_turn=3)] * 3,
        [answered(GOOD)] * 150 + [answered(BAD, flagged=True)],
        [chat(user("a"), assistant(GOOD))] * 150 + [chat(user("a"), assistant(BAD, skip=True))],
    ],
)
def test_grades_indexes_and_late_marks_on_turns_are_refused_too(read, rows):
    assert BAD in "".join(read(rows, data__ignore=advice(refusal(read, rows), "data.ignore"))[0])


def test_a_second_flag_is_not_offered_the_role_that_the_first_has(read):
    rows = [chat(user("a"), assistant(text, keep=True, ok=text == GOOD)) for text in (BAD, GOOD)]
    assert "`weight: 0`" in str(refusal(read, rows, data__columns={"mask": "keep"}))


def test_a_mask_beside_token_ids(read):
    rows = [{"input_ids": [5, 6, 7, 8], "supervised": [0, 0, 1, 1], "position_ids": [0, 1, 2, 3]}]
    data = read(rows, data__columns={"mask": advice(refusal(read, rows), "data.columns.mask")})[1]
    assert data.train[0].labels.tolist() == [-100, -100, 7, 8]


def test_a_mask_on_turns_is_refused_where_rows_are_trained_whole(read):
    row = chat(user("a"), assistant(GOOD, keep=False), label=True)
    assert "one flag for each row" in str(
        refusal(read, [row], objective="kto", data__columns={"mask": "keep"})
    )


def test_a_score_whose_comma_may_mark_thousands_is_refused(read):
    assert "not '1,200'" in str(refusal(read, [LISTED | {"scores": ["900", "1,200"]}], objective="dpo"))


def test_a_mask_of_the_wrong_length_names_its_row(read):
    error = refusal(read, [chat(*RETRY, keep=[1, 0, 1])], data__columns={"mask": "keep"})
    assert "3 entries, and the row 4 turns" in str(error)


@pytest.mark.parametrize(
    "reply",
    [
        assistant([{"type": "text", "text": BAD, "train": False}, {"type": "text", "text": f" {GOOD}"}]),
        assistant(
            f"{BAD} {GOOD}",
            train_detail=[
                {"begin_offset": 0, "end_offset": 7, "train": False},
                {"begin_offset": 8, "end_offset": 20, "train": True},
            ],
        ),
    ],
)
def test_the_marked_part_of_a_reply_is_context_only(read, reply):
    trained, data = read([chat(user("a"), reply)])
    assert (trained, data.notices) == ([f" {GOOD}"], ())
    tokens = data.train[0].input_ids.tolist()
    assert tokens == read([chat(user("a"), assistant(f"{BAD} {GOOD}"))])[1].train[0].input_ids.tolist()


def varied(row, **fields):
    return [row | {name: values[at % len(values)] for name, values in fields.items()} for at in range(12)]


HARMLESS = {
    "row numbers and grades of different prompts": (
        varied(answered(GOOD), prompt="abcdefghijkl", id=range(12), level=[0, 1, 2], year=[1999, 2004]),
        "sft",
    ),
    "a flag that never differs": (varied(chat(*RETRY), checked=[True], reward=[1], turns=[4]), "sft"),
    "a count that fits a chat by chance": (
        [chat(user(n), *RETRY[1:], tool_uses=int(n)) for n in "013"],
        "sft",
    ),
    "what an API counted": ([chat(user("a"), assistant(GOOD, usage={"tokens": n})) for n in range(3)], "sft"),
    "a number beside a repeated row": (varied(answered(GOOD), year=[1999, 2004]), "sft"),
    "bookkeeping on replies": (
        [chat(user("a"), assistant(GOOD, id=n, timestamp=n)) for n in range(3)],
        "sft",
    ),
    "sizes, times and numbers of turns": (
        [
            chat(
                *(turn | {"num_tokens": 7 + n, "turn": n, "sent": 1.7e9 + n} for n, turn in enumerate(RETRY)),
                token_counts=[4, 9, 3, 7],
                message_ids=[40, 43, 47, 49],
                steps=[1, 2, 3, 4],
                embedding=[0.1, 0.7, 0.3, 0.2],
            )
        ],
        "sft",
    ),
    "counts and languages": (varied(answered(GOOD), num_images=[0, 1], lang=["no", "ja"]), "sft"),
    "samples of one prompt": (
        [answered(GOOD + "s" * n, n_tokens=n, sample_index=n) for n in range(4)],
        "sft",
    ),
    "what describes listed replies": (
        varied(LISTED | {"responses": [GOOD, BAD]}, models=[["x", "z"]], lengths=[[9, 3]], num_responses=[2]),
        "dpo",
    ),
    "numbers that agree with a named pair, or are its sizes": (
        varied(
            {"prompt": "a", "chosen": GOOD, "rejected": BAD, "chosen_rank": 1, "rejected_rank": 2},
            score_chosen=[8],
            score_rejected=[8, 3],
            chosen_tokens=[2, 9],
            rejected_tokens=[5],
        ),
        "dpo",
    ),
    "a class beside plain text": (varied({"text": GOOD}, label=[0, 1]), "sft"),
    "a verdict that is read": (varied(answered(GOOD, label=True), has_code=[True, False]), "sft"),
    "numbers beside a named pair": (
        varied(PAIR, score_a=[1], score_b=[2], safety_label=[0, 1], label=range(5), ratings=[[5, 1], [3, 3]]),
        "dpo",
    ),
    "the ratings of the replies that a pair was made from": (
        varied(PAIR, generations=[[GOOD, BAD], [BAD, GOOD]], rating=[[9, 2], [2, 9]], swapped=[0, 1]),
        "dpo",
    ),
    "letters among which is an F": (varied(answered(GOOD), sex="FFM", grade="FFFA"), "sft"),
    "grades, and a flag that agrees, beside weights": (
        [
            chat(*RETRY[:1], assistant(BAD, weight=0, ok=False), user("b"), assistant(GOOD, ok=True, stars=n))
            for n in (1, 1, 4)
        ],
        "sft",
    ),
    "tags whose number is not always that of the replies": (
        varied(LISTED | {"responses": [GOOD, BAD]}, tags=[["pets", "names"], ["pets", "cats"], ["pets"]]),
        "dpo",
    ),
    "tags of many kinds": (
        varied(LISTED | {"responses": [GOOD, BAD]}, tags=[["pets", f"topic {n}"] for n in range(12)]),
        "dpo",
    ),
    "more numbers beside scores": (varied(LISTED, scores=[[0, 1]], lengths=[[9, 3]], by=[["x", "y"]]), "dpo"),
    "row numbers beside a list": (
        varied(LISTED | {"responses": [GOOD, BAD]}, id=range(12), topic="xyz"),
        "dpo",
    ),
}


@pytest.mark.parametrize("shape", HARMLESS)
def test_fields_that_could_overturn_nothing_need_no_key(read, shape):
    rows, objective = HARMLESS[shape]
    assert GOOD in read(rows, objective=objective)[0][0]


def test_an_ignored_field_is_not_read_even_where_it_could_be(read):
    row = chat(user("a"), assistant(BAD, weight=0), user("b"), assistant(GOOD), system="red", note="x")
    trained, data = read([row], data__ignore=["weight", "System", "note"])
    assert {use.name for use in data.fields if use.status == "ignored"} == {"system", "note"}
    assert (trained, data.notices) == ([BAD + GOOD], ())
    plain = chat(user("a"), assistant(BAD), user("b"), assistant(GOOD))
    assert data.fingerprint == read([plain])[1].fingerprint


def test_rows_that_are_single_messages_are_not_taken_for_documents(read):
    columns = {"text": advice(refusal(read, RETRY), "data.columns.text")}
    assert len(read(RETRY, data__columns=columns)[0]) == 4
