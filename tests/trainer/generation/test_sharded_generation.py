"""Generation gathers sharded weights once if they fit, and leaves them sharded for the next step."""

from functools import partial

import pytest

from support.combinations import slow
from support.ranks import saves
from support.runs import assert_same_curve, tiny_job, train_only

TOKENS = 12


@pytest.mark.parametrize(("backend", "lora"), [("fsdp", False), slow("zero3", True)])
def test_the_gathers_do_not_grow_with_the_tokens(tiny_llama, chats, tmp_path, backend, lora):
    keys = {"lora": lora, "data__eval_size": 3, "eval__hooks": ["exact_match"], "eval__every": 1}
    keys |= {"eval__max_new_tokens": TOKENS, "train__max_steps": 2, "train__learning_rate": 1e-3}
    plain = train_only(tiny_job(tiny_llama, chats, tmp_path / "plain", **keys))
    job = tiny_job(tiny_llama, chats, tmp_path / "run", **keys)
    run = train_only(job, backend, 2, before=partial(saves.count_gathers, tmp_path))
    assert_same_curve(run, plain)
    texts, gathers = (saves.notes(tmp_path, 0, key) for key in ("texts", "gathers"))
    assert len(texts) >= 4
    assert texts[::2] == texts[1::2]
    assert all(once < each_token / 3 for each_token, once in zip(gathers[::2], gathers[1::2], strict=True))
    found, wanted = ((each.path / "eval_predictions.jsonl").read_text() for each in (run, plain))
    assert found == wanted
