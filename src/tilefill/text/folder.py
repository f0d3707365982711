"""Gathers a checkpoint's tokenizer files into one definition and one config."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tilefill.errors import CorruptFile, UnsupportedModel
from tilefill.files import parse_json, read_json, read_text

_QWEN2_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_ADDED_TOKENS_KEY = re.compile(r'"added_tokens"\s*:\s*(?=\[)')
_MASK_SPELLING = re.compile(r"\W+(\w+_)?mask\W+", re.IGNORECASE)
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


@dataclass(frozen=True)
class TokenizerSource:
    name: str  # for refusals
    definition: str  # the text of a tokenizer.json
    added_tokens: list[dict[str, Any]]  # as listed in the definition
    config: dict[str, Any]  # a tokenizer_config.json, with the chat templates in it
    named_tokens: dict[str, str]  # such as "eos_token", to its text
    templates: dict[str, str]  # by name; the usual one is "default"


def read_source(folders: Sequence[Path]) -> TokenizerSource:
    """Later folders override earlier ones."""
    path = _find_vocabulary(folders)
    try:
        config: dict[str, Any] = {}
        for folder in folders:
            config |= _read_config(folder)
        definition = _read_definition(path, config)
        return assemble_source(str(path), definition, config)
    except (AttributeError, KeyError, TypeError, ValueError, RecursionError) as cause:
        raise CorruptFile(
            f"the tokenizer files in {path.parent} are malformed ({type(cause).__name__}: {cause}); get a fresh copy"
        ) from None


def assemble_source(name: str, definition: str, config: dict[str, Any]) -> TokenizerSource:
    # Only the added tokens are parsed here: the vocabulary around them runs to many megabytes.
    key = _ADDED_TOKENS_KEY.search(definition)
    try:
        if key is None:
            raise ValueError("no list of added tokens")
        listed, end = json.JSONDecoder().raw_decode(definition, key.end())
    except ValueError:
        parse_json(definition, name)  # names the line, if the syntax is at fault
        raise
    named = {
        role: _token_text(token)
        for role, token in config.items()
        if role.endswith("_token") and isinstance(token, str | dict)
    }
    added = _merge_added_tokens(listed, config, named)
    definition = definition[: key.end()] + json.dumps(added) + definition[end:]
    return TokenizerSource(name, definition, added, config, named, _named_templates(config.get("chat_template")))


def byte_level_definition(vocab: dict[str, int], merges: list[list[str]], *, nfc: bool) -> str:
    """A tokenizer.json for byte-level BPE that splits words as Qwen2 does."""
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    split = {"type": "Split", "pattern": {"Regex": _QWEN2_SPLIT}, "behavior": "Isolated", "invert": False}
    return json.dumps(
        {
            "version": "1.0",
            "added_tokens": [],
            "normalizer": {"type": "NFC"} if nfc else None,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, byte_level]},
            "post_processor": None,
            "decoder": byte_level,
            "model": {"type": "BPE", "vocab": vocab, "merges": merges},
        }
    )


def _find_vocabulary(folders: Sequence[Path]) -> Path:
    for folder in reversed(folders):
        for name in ("tokenizer.json", "vocab.json"):
            if (folder / name).exists():
                return folder / name
    raise UnsupportedModel(
        f"no tokenizer.json, or vocab.json with merges.txt, in {' or '.join(map(str, folders))}; "
        "copy the model's tokenizer files there"
    )


def _read_definition(path: Path, config: dict[str, Any]) -> str:
    if path.name == "tokenizer.json":
        return read_text(path, error=CorruptFile)
    kind = config.get("tokenizer_class") or "Qwen2"
    if not kind.startswith(("Qwen2", "Dream")):
        # These two files do not say how words are split, and a guess would silently give wrong ids.
        raise UnsupportedModel(f"{kind} cannot be built from {path}; save the tokenizer as tokenizer.json")
    lines = read_text(path.with_name("merges.txt"), error=CorruptFile).splitlines()
    merges = [line.split(" ") for line in lines if line and not line.startswith("#version")]
    return byte_level_definition(read_json(path), merges, nfc=True)


def _read_config(folder: Path) -> dict[str, Any]:
    def read_if_present(name: str) -> dict[str, Any]:
        return read_json(folder / name) if (folder / name).exists() else {}

    config = read_if_present("tokenizer_config.json")
    older = read_if_present("special_tokens_map.json")
    if added := read_if_present("added_tokens.json"):
        older["added_tokens_decoder"] = {str(token): {"content": text} for text, token in added.items()}
    # A config that lists the added tokens is newer than the two files that it replaced.
    config = older | config if config.get("added_tokens_decoder") else config | older

    templates = _named_templates(config.pop("chat_template", None))
    for path in sorted(folder.glob("additional_chat_templates/*.jinja")):
        templates[path.stem] = read_text(path, error=CorruptFile)
    if (path := folder / "chat_template.jinja").exists():
        templates["default"] = read_text(path, error=CorruptFile)
    if templates:
        config["chat_template"] = [{"name": name, "template": text} for name, text in templates.items()]
    return config


def _named_templates(entry: Any) -> dict[str, str]:
    if not entry:
        return {}
    if isinstance(entry, str):
        return {"default": entry}
    pairs = entry.items() if isinstance(entry, dict) else ((item["name"], item["template"]) for item in entry)
    return {name: _require_text(text) for name, text in pairs}


def _merge_added_tokens(
    listed: list[dict[str, Any]], config: dict[str, Any], named: dict[str, str]
) -> list[dict[str, Any]]:
    configured = {int(token): entry for token, entry in (config.get("added_tokens_decoder") or {}).items()}
    entries = configured | {entry["id"]: entry for entry in listed}
    control = set(named.values()) | {entry["content"] for entry in configured.values() if entry.get("special")}
    for key in ("additional_special_tokens", "extra_special_tokens"):
        extra = config.get(key) or []
        control.update(map(_token_text, extra.values() if isinstance(extra, dict) else extra))

    merged = []
    for token, entry in sorted(entries.items()):
        text = _require_text(entry["content"])
        flags = {flag: bool(entry.get(flag)) for flag in _TOKEN_FLAGS}
        # Some diffusion checkpoints forget to flag their mask, which a sampler would then fill in.
        flags["special"] |= text in control or bool(_MASK_SPELLING.fullmatch(text))
        merged.append({"id": token, "content": text, **flags})
    return merged


def _token_text(token: Any) -> str:
    return _require_text(token["content"] if isinstance(token, dict) else token)


def _require_text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"expected text, found {type(value).__name__}")
    return value
