"""Making a tokenizer.json of a vocab.txt or a SentencePiece model, for `--preprocess`."""

from pathlib import Path
from typing import Any

from toolkit.backends import BACKENDS
from toolkit.bundle import TOKENIZER_FILE
from toolkit.data.text_files import read_text
from toolkit.errors import InputError
from toolkit.execution.ready import run_job
from toolkit.files import file_digest, home, value_digest, write_atomically
from toolkit.processors.preprocess import IMAGE_CONFIGS, read_config

_VOCABULARIES = ("vocab.txt", "vocab.json", "*.model")
_SETTINGS = ("tokenizer_config.json", "config.json", "special_tokens_map.json", "added_tokens.json")
# The tokenizer classes and model types that tokenize exactly as BERT does.
_LIKE_BERT = ("bert", "convbert", "distilbert", "electra", "mobilebert", "squeezebert")
_BERT_TOKENS = ("[UNK]", "[SEP]", "[CLS]")


def preprocessing_in(folder: Path) -> Path | None:
    """Return the file of a Hugging Face folder that says how its inputs are preprocessed."""
    patterns = (TOKENIZER_FILE, *IMAGE_CONFIGS, *_VOCABULARIES)
    return next((file for pattern in patterns for file in sorted(folder.glob(pattern))), None)


def as_tokenizer_json(preprocess: str | Path) -> str | Path:
    """Convert what `--preprocess` names if it is a vocabulary, and otherwise return it as it is."""
    path = preprocessing_in(Path(preprocess)) or Path(preprocess)
    is_vocabulary = path.suffix.lower() in (".txt", ".model") or path.name == "vocab.json"
    if not (is_vocabulary and path.is_file()):
        return preprocess
    files = [path, *(path.with_name(name) for name in (*_SETTINGS, "merges.txt"))]
    digest = value_digest({file.name: file_digest(file) for file in files if file.is_file()})
    converted = home() / "downloads" / "tokenizers" / f"{digest}.json"
    if not converted.is_file():
        write_atomically(converted, _word_pieces(path) or _by_transformers(path))
    return converted


def optional_config(path: Path) -> dict[str, Any]:
    return read_config(path) if path.is_file() else {}


def _word_pieces(path: Path) -> str | None:
    """Convert a vocabulary of BERT's kind, which needs no framework. Any other gives None."""
    from tokenizers import BertWordPieceTokenizer

    settings, config, _, added = (optional_config(path.with_name(name)) for name in _SETTINGS)
    kind = settings.get("tokenizer_class") or config.get("tokenizer_class")
    kind = str(kind or config.get("model_type") or "bert").lower().partition("tokenizer")[0]
    if path.suffix.lower() != ".txt" or kind not in _LIKE_BERT or added:
        return None
    lines = read_text(path).removesuffix("\n").split("\n")
    ids = {line.rstrip(" \t"): index for index, line in enumerate(lines)}
    if absent := [token for token in _BERT_TOKENS if token not in ids]:
        raise InputError(
            f"{path} is not a vocabulary of BERT's kind: it has no line {absent[0]}.",
            "Put the model's tokenizer_config.json beside it, or give its tokenizer.json.",
        )
    # Without settings, the vocabulary shows whether the model has seen capitals.
    is_cased = not settings and any(
        word.istitle() and word.isascii() and word[0] != "[" for word in ids
    )
    tokenizer = BertWordPieceTokenizer(
        ids,
        lowercase=settings.get("do_lower_case", not is_cased),
        strip_accents=settings.get("strip_accents"),
        handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
    )
    listed = settings.get("added_tokens_decoder") or {}
    is_plain = all(
        token["content"] in ("[PAD]", "[MASK]", *_BERT_TOKENS) for token in listed.values()
    )
    return str(tokenizer.to_str()) if is_plain else None


def _by_transformers(path: Path) -> str:
    from toolkit.convert.torch.tokenizer import converted_tokenizer

    return run_job(
        f"Converting {path.name}", BACKENDS["torch"], converted_tokenizer, path.absolute().parent
    )
