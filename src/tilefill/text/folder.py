"""Gathers a checkpoint's tokenizer files into one definition and one config."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tilefill.errors import CorruptFile, UnsupportedModel
from tilefill.files import read_json, read_text
from tilefill.text.definitions import byte_level_definition
from tilefill.text.sentencepiece import read_sentencepiece
from tilefill.text.source import TokenizerSource, assemble_source, named_templates
from tilefill.text.splitting import QWEN2


def read_source(folders: Sequence[Path]) -> TokenizerSource:
    """Later folders override earlier ones."""
    path = _find_vocabulary(folders)
    try:
        config: dict[str, Any] = {}
        for folder in folders:
            config |= _read_config(folder)
        if path.name == "tokenizer.model":
            return read_sentencepiece(path, config)
        return assemble_source(str(path), _read_definition(path, config), config)
    except (AttributeError, KeyError, TypeError, ValueError, RecursionError) as cause:
        raise CorruptFile(
            f"the tokenizer files in {path.parent} are malformed ({type(cause).__name__}: {cause}); get a fresh copy"
        ) from None


def _find_vocabulary(folders: Sequence[Path]) -> Path:
    paths = [folder / name for folder in reversed(folders) for name in ("tokenizer.json", "vocab.json")]
    # Last, because it says the least: the other files are made from it and from the config.
    paths += [folder / "tokenizer.model" for folder in reversed(folders)]
    for path in paths:
        if path.exists():
            return path
    raise UnsupportedModel(
        f"no tokenizer.json, tokenizer.model, or vocab.json with merges.txt, in {' or '.join(map(str, folders))}; "
        "copy the model's tokenizer files there"
    )


def _read_definition(path: Path, config: dict[str, Any]) -> str:
    if path.name == "tokenizer.json":
        return read_text(path, error=CorruptFile)
    kind = config.get("tokenizer_class") or "Qwen2"
    if not kind.startswith(("Qwen2", "Dream")):
        # These two files do not say how words are split, and a guess would silently give wrong ids.
        raise UnsupportedModel(f"{kind} cannot be built from {path}; save the tokenizer as tokenizer.json")
    return json.dumps(byte_level_definition(read_json(path), _read_merges(path.with_name("merges.txt")), QWEN2))


def _read_merges(path: Path) -> list[str]:
    merges = []
    for number, line in enumerate(read_text(path, error=CorruptFile).splitlines(), 1):
        if (pair := line.split()) and not line.startswith("#version"):
            if len(pair) != 2:
                raise CorruptFile(f"{path}, line {number}: {line!r:.40} is not a pair of tokens; get a fresh copy")
            merges.append(" ".join(pair))
    if not merges:
        raise CorruptFile(f"{path} is empty; get a fresh copy")
    return merges


def _read_config(folder: Path) -> dict[str, Any]:
    def read_if_present(name: str) -> dict[str, Any]:
        return read_json(folder / name) if (folder / name).exists() else {}

    config = read_if_present("tokenizer_config.json")
    older = read_if_present("special_tokens_map.json")
    if added := read_if_present("added_tokens.json"):
        older["added_tokens_decoder"] = {str(token): {"content": text} for text, token in added.items()}
    # A config that lists the added tokens is newer than the two files that it replaced.
    config = older | config if config.get("added_tokens_decoder") else config | older

    templates = named_templates(config.pop("chat_template", None))
    for path in sorted(folder.glob("additional_chat_templates/*.jinja")):
        templates[path.stem] = read_text(path, error=CorruptFile)
    if (path := folder / "chat_template.jinja").exists():
        templates["default"] = read_text(path, error=CorruptFile)
    if templates:
        config["chat_template"] = [{"name": name, "template": text} for name, text in templates.items()]
    return config
