"""The training example: its result, its command line, and how it reads text."""

import codecs
import re
import subprocess
import sys

import pytest
import torch
from support import ROOT

import pgsdk.testing

EXAMPLES = ROOT / "examples"
sys.path.insert(0, str(EXAMPLES))

import char_lm  # noqa: E402
import train_char_lm  # noqa: E402

TEXT = "Zoë paid 5 € for the café's 抹茶 🍵.\nThen she left,\n\tand it rained.\n"
STEPS, WINDOWS = 5, 6


def new_model():
    corpus = char_lm.Corpus(char_lm.read_text(None)[:20_000])
    torch.manual_seed(0)
    # In float64, rounding is far too small to hide a wrong gradient.
    return corpus, char_lm.CharLM(len(corpus.alphabet)).double()


def weights_and_gradients(model):
    return {name: (p.detach().numpy(), p.grad.numpy()) for name, p in model.named_parameters()}


def train_on_rank(pg):
    torch.set_num_threads(1)
    corpus, model = new_model()
    replica = train_char_lm.Replica(model, pg)
    for step in range(STEPS):
        replica.step(corpus.batch(step, WINDOWS))
    result = weights_and_gradients(model)
    train_char_lm.common_digest(pg, model)

    if pg.rank() == 2:
        bias = model.head[0].bias.detach()
        model.head[0].bias.data = torch.nextafter(bias, bias + 1)
    with pytest.raises(RuntimeError, match=r"ranks \[2\] differ"):
        train_char_lm.common_digest(pg, model)
    return result


def test_three_ranks_match_a_single_process():
    corpus, model = new_model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=train_char_lm.LEARNING_RATE)
    for step in range(STEPS):
        optimizer.zero_grad()
        model.loss(corpus.batch(step, WINDOWS)).backward()
        optimizer.step()

    first, *others = pgsdk.testing.run(train_on_rank, 3)
    torch.testing.assert_close(first, weights_and_gradients(model), rtol=0, atol=1e-9)
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)


def test_the_script_trains_on_a_file(tmp_path):
    path = tmp_path / "text.txt"
    path.write_bytes(("red \x1b[31m café\r\n" * 20).encode("utf-16"))
    command = [sys.executable, EXAMPLES / "train_char_lm.py", "--steps", "10", "--text", path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    losses = [float(loss) for loss in re.findall(r"/10  loss (\S+)", done.stdout)]
    assert len(losses) == 10
    assert losses[-1] < losses[0] / 2
    assert "All 2 ranks have bit-identical weights" in done.stdout
    assert re.search(r"^pgsdk( +[\d.]+){3}\nGloo( +[\d.]+){3}$", done.stdout, re.MULTILINE)
    assert r"\x1b" in done.stdout
    assert "\x1b" not in done.stdout


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--ranks", "0"], "at least 1"),
        (["--steps", "0"], "at least 1"),
        (["--text", "no\x1bsuch"], r"cannot read 'no\x1bsuch': No such file"),
        (["--text", "."], "Is a directory"),
    ],
)
def test_bad_flags_are_explained(flags, message, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["train_char_lm.py", *flags])
    with pytest.raises(SystemExit, match="2"):
        train_char_lm.main()
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        (b"", "utf-8"),
        (codecs.BOM_UTF8, "utf-8"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
        (codecs.BOM_UTF32_LE, "utf-32-le"),
    ],
)
def test_text_reads_the_same_however_it_was_saved(mark, encoding, newline, tmp_path):
    path = tmp_path / "text.txt"
    path.write_bytes(mark + TEXT.replace("\n", newline).encode(encoding))
    assert char_lm.read_text(path) == TEXT


def test_accents_join_their_letters(tmp_path):
    path = tmp_path / "text.txt"
    path.write_text(TEXT.replace("é", "e\N{COMBINING ACUTE ACCENT}"), encoding="utf-8")
    assert char_lm.read_text(path) == TEXT


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "has no text"),
        (codecs.BOM_UTF8 + b" \r\n" * 50, "has no text"),
        (b"x" * char_lm.CONTEXT, "too short: 32 characters"),
        ("one\ncafé\n".encode("cp1252"), "not valid UTF-8: line 2 has the byte 0xe9"),
        (TEXT.encode("utf-16")[:-1], "not valid UTF-16: line 3"),
        (("plain " * 10).encode("utf-16-le"), "UTF-16 without a byte-order mark"),
    ],
)
def test_unusable_text_is_explained(data, message, tmp_path):
    path = tmp_path / "text.txt"
    path.write_bytes(data)
    with pytest.raises(char_lm.TextError, match=message):
        char_lm.read_text(path)


def test_the_size_limit_is_exact(tmp_path):
    path = tmp_path / "text.txt"
    path.write_bytes(b"x" * char_lm.MAX_FILE_BYTES)
    assert len(char_lm.read_text(path)) == char_lm.MAX_FILE_BYTES
    path.write_bytes(b"x" * (char_lm.MAX_FILE_BYTES + 1))
    with pytest.raises(char_lm.TextError, match="over the limit of 16 MiB"):
        char_lm.read_text(path)


def test_the_shortest_text_gives_a_batch():
    text = TEXT[: char_lm.CONTEXT + 1]
    corpus = char_lm.Corpus(text)
    assert ["".join(corpus.alphabet[t] for t in row) for row in corpus.batch(0, 2)] == [text] * 2


def test_rare_characters_share_a_token():
    corpus = char_lm.Corpus("aa" + "".join(map(chr, range(0x4E00, 0x6000))))
    assert len(corpus.alphabet) == char_lm.MAX_ALPHABET
    assert [corpus.alphabet[t] for t in corpus.tokens[[0, -1]]] == ["a", char_lm.UNKNOWN]
