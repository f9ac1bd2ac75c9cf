"""A character-level language model and the text that it learns. Nothing here is distributed."""

import codecs
import hashlib
import unicodedata
from collections import Counter
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

CONTEXT = 32
MAX_FILE_BYTES = 16 * 2**20
# Rarer characters share one token, so that no text can make the model huge.
MAX_ALPHABET = 1024
UNKNOWN = "\N{REPLACEMENT CHARACTER}"
# UTF-32 is first because its little-endian mark starts with UTF-16's.
BYTE_ORDER_MARKS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}


class TextError(Exception):
    """The file cannot be trained on."""


def read_text(path: Path | None) -> str:
    """The file's text with plain newlines, or by default the documentation that Python ships."""
    if path is None:
        from pydoc_data.topics import topics

        return "\n".join(topics.values())
    name = repr(str(path))
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise TextError(f"cannot read {name}: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise TextError(f"{name} is over the limit of {MAX_FILE_BYTES >> 20} MiB. Use part of it.")
    encoding = next((e for e, marks in BYTE_ORDER_MARKS.items() if data.startswith(marks)), "utf-8")
    try:
        text = data.decode(encoding).removeprefix("\N{BYTE ORDER MARK}")
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding).count("\n") + 1
        raise TextError(
            f"{name} is not valid {encoding.upper()}: line {line} has the byte "
            f"{data[error.start]:#04x}. Save it as UTF-8."
        ) from None
    if "\0" in text:
        raise TextError(
            f"{name} has NUL characters: it is binary, or UTF-16 without a byte-order mark. "
            "Save it as UTF-8 text."
        )
    # A line break or an accented letter is one token, however the file spells it.
    text = unicodedata.normalize("NFC", text.replace("\r\n", "\n").replace("\r", "\n"))
    if not text.strip():
        raise TextError(f"{name} has no text in it")
    if len(text) <= CONTEXT:
        raise TextError(f"{name} is too short: {len(text)} characters, of {CONTEXT + 1} needed")
    return text


class Corpus:
    """A text as tokens."""

    def __init__(self, text: str) -> None:
        common = [char for char, _ in Counter(text).most_common(MAX_ALPHABET - 1)]
        self.alphabet = sorted({*common, UNKNOWN})
        index = {char: token for token, char in enumerate(self.alphabet)}
        self.tokens = torch.tensor([index.get(c, index[UNKNOWN]) for c in text], dtype=torch.int16)

    def batch(self, step: int, count: int) -> torch.Tensor:
        """`count` random windows of the text. A step's batch is the same in every process."""
        generator = torch.Generator().manual_seed(step)
        starts = torch.randint(len(self.tokens) - CONTEXT, (count, 1), generator=generator)
        return self.tokens[starts + torch.arange(CONTEXT + 1)].long()


class CharLM(nn.Module):
    """A small causal transformer."""

    def __init__(self, alphabet_size: int, width: int = 96, depth: int = 2) -> None:
        super().__init__()
        self.characters = nn.Embedding(alphabet_size, width)
        self.positions = nn.Parameter(torch.randn(CONTEXT, width))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, batch_first=True, norm_first=True)
            for _ in range(depth)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, alphabet_size))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        length = tokens.shape[1]
        hidden = self.characters(tokens) + self.positions[:length]
        mask = nn.Transformer.generate_square_subsequent_mask(length, dtype=hidden.dtype)
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        logits: torch.Tensor = self.head(hidden)
        return logits

    def loss(self, windows: torch.Tensor) -> torch.Tensor:
        """The mean cross-entropy of predicting each character from those before it."""
        logits = self(windows[:, :-1])
        return functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())

    def digest(self) -> str:
        """A short SHA-256 of the weights."""
        weights = torch.cat([parameter.detach().flatten() for parameter in self.parameters()])
        return hashlib.sha256(bytes(weights.view(torch.uint8).tolist())).hexdigest()[:12]

    @torch.no_grad()
    def sample(self, corpus: Corpus, length: int, temperature: float = 0.8) -> str:
        """New text that goes on from a random place in the corpus."""
        generator = torch.Generator().manual_seed(0)
        tokens = corpus.batch(0, 1)[0, 1:].tolist()
        for _ in range(length):
            odds = (self(torch.tensor([tokens[-CONTEXT:]]))[0, -1] / temperature).softmax(0)
            tokens.append(int(torch.multinomial(odds, 1, generator=generator)))
        return "".join(corpus.alphabet[token] for token in tokens[CONTEXT:])
