"""A file in any encoding and compression gives its text, or a notice or an error that names `encoding`."""

import bz2
import gzip
import lzma
import tracemalloc

import pyarrow as pa
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from shardrun.trainer.config.data import Source
from shardrun.trainer.config.identity import changed_keys
from shardrun.trainer.config.job_file import load_job
from shardrun.trainer.data.readers.rows import Reading
from shardrun.trainer.data.readers.sources import find_parts
from shardrun.trainer.util.errors import UserError

COMPRESSORS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda content: pa.compress(content, "zstd", asbytes=True),
}
RUSSIAN = "Здравствуйте, мы получили письмо и ответим завтра утром.\n"
CZECH = "Děkujeme za zprávu, odpovíme vám příští středu.\n"
ASCII = "Nothing but plain letters stand on this line.\n"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("texts")


def read(path, content, of_job=None, **source):
    """Save `content`, and return the text that is read from it with the notices."""
    path.write_bytes(content)
    notices = []
    (part,) = find_parts(Source(path=str(path), **source), "train", of_job)
    rows = part.rows(Reading(plain_text="passages", notify=notices.append))
    return "".join(row.values["text"] for row in rows), notices


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(st.text(st.characters(codec="utf-8", exclude_characters="\r\x00\ufeff")), st.integers(0, 700))
@example('<meta charset="windows-1251"> café', 0)
@example("\x1b[31mred\x1b(B\x1b[m " * 40, 0)
@example("Ã© is how é looks when it is misread", 0)
@example("a stray \x00 and, much later," + ASCII * 20 + "é", 0)
def test_valid_utf8_is_never_taken_for_anything_else(folder, text, offset):
    text = f"{'a' * offset}<{text}>\n"
    assert read(folder / "any.txt", text.encode()) == (text, [])


@pytest.mark.parametrize(("encoding", "notices"), [("utf-8", 0), ("cp1252", 1)])
def test_the_first_accent_may_come_late(folder, encoding, notices):
    text = ASCII * 50_000 + "A café in Zürich costs £5.\n" + ASCII
    found, said = read(folder / "late.txt", text.encode(encoding))
    assert (found == text, len(said)) == (True, notices)


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1252", "It costs £5 and is naïve.\n"),
        ("cp1252", "It ends in café"),
        ("cp1251", RUSSIAN),
        ("koi8-r", RUSSIAN),
        ("shift_jis", "お問い合わせありがとうございます。明日お返事します。\n"),
        ("gbk", "感谢您的来信。我们明天上午给您答复。\n"),
        ("euc-kr", "문의해 주셔서 감사합니다. 내일 답변 드리겠습니다.\n"),
    ],
)
def test_a_code_page_is_read_with_a_notice_that_shows_the_guess(folder, encoding, text):
    found, (notice,) = read(folder / "page.txt", text.encode(encoding))
    assert found == text
    assert text[:12] in notice
    assert "data.encoding" in notice


def test_the_key_settles_what_detection_cannot(folder):
    path, content = folder / "czech.txt", CZECH.encode("cp1250")
    _, (notice,) = read(path, content)
    assert "read as cp1252, which gives 'Dìkujeme" in notice
    assert read(path, content, "cp1250") == (CZECH, [])
    assert read(path, content, "cp1251", encoding="windows-1250") == (CZECH, [])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "gb18030"])
def test_a_named_encoding_leaves_no_byte_order_mark(folder, encoding):
    assert read(folder / "marked.txt", f"\ufeff{CZECH}".encode(encoding), encoding)[0] == CZECH


def test_a_named_encoding_is_used_without_any_detection(folder):
    assert read(folder / "other.txt", RUSSIAN.encode(), "cp1251") == (RUSSIAN.encode().decode("cp1251"), [])
    assert read(folder / "other.txt", ASCII.encode(), "cp1251") == (ASCII, [])


@pytest.mark.parametrize(
    ("encoding", "damage"), [("utf-8", b"\xe9 "), ("utf-8-sig", b"\xc3"), ("utf-16", b"\x00\xd8a\x00")]
)
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_damage_is_refused_with_its_line(folder, encoding, damage, line_end):
    content = (CZECH * 2000).replace("\n", line_end).encode(encoding) + damage
    with pytest.raises(UserError, match=r"damaged\.txt, line 2001: .* data\.encoding"):
        read(folder / "damaged.txt", content)


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_the_contents_tell_the_compression(folder, suffix):
    packed = COMPRESSORS[suffix](RUSSIAN.encode("utf-16"))
    assert read(folder / f"a.txt.{suffix}", packed) == read(folder / "a.txt", packed) == (RUSSIAN, [])
    assert read(folder / f"unpacked.txt.{suffix}", RUSSIAN.encode()) == (RUSSIAN, [])
    assert read(folder / f"joined.txt.{suffix}", COMPRESSORS[suffix](CZECH.encode()) * 2)[0] == CZECH * 2


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_a_broken_archive_is_refused(folder, suffix):
    packed = COMPRESSORS[suffix]("".join(f"{number} {ASCII}" for number in range(500)).encode())
    for content in (packed[:-9], packed[:10] + b"\xff" * 40 + packed[50:]):
        with pytest.raises(UserError, match=f"broken.txt.{suffix}.*whole"):
            read(folder / f"broken.txt.{suffix}", content)


def test_a_compressed_file_is_streamed(folder):
    (folder / "large.txt.zst").write_bytes(COMPRESSORS["zst"]((ASCII * 400_000).encode()))
    (part,) = find_parts(Source(path=str(folder / "large.txt.zst")), "train")
    tracemalloc.start()
    try:
        size = sum(len(row.values["text"]) for row in part.rows(Reading(plain_text="passages")))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert size == len(ASCII) * 400_000 > 5 * peak


def test_the_key_is_checked_and_may_change_on_a_resume():
    def job(*overrides):
        return load_job(None, overrides, model="org/model", data="rows.csv")

    assert changed_keys(job(), job("data.encoding=cp1250", "data.train.encoding=1251")) == []
    with pytest.raises(UserError, match=r"data\.encoding should be a text encoding"):
        job("data.encoding=czech")
