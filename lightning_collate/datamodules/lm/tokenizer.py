"""A language model's tokenizer, as plain values that a checkpoint can hold."""

import copy
import json
import re
import tempfile
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from lightning_collate.errors import InputError, Setting
from lightning_collate.extras import import_transformers
from lightning_collate.files import file_digest

BOS, EOS = "<s>", "</s>"
SPECIAL_TOKENS = ("bos_token", "eos_token", "pad_token", "unk_token")
CONFIG = "tokenizer_config.json"
LONGEST_STATED_CONTEXT = 10**9  # transformers writes 10**30 for "not stated"
PLAIN_TEMPLATE = (
    r"{{ bos_token or '' }}"
    r"{% for m in messages %}{{ m.role + ':\n' + m.content + eos_token + '\n' }}{% endfor %}"
    r"{% if add_generation_prompt %}{{ 'assistant:\n' }}{% endif %}"
)


def fit_tokenizer(
    given: Any, texts: Iterable[str], max_vocab_size: int, chat_template: str | None
) -> dict[str, Any]:
    """Describe the `given` name, folder or tokenizer; for `None`, one trained on `texts`."""
    tokenizer = _train(texts, max_vocab_size) if given is None else _load(given)
    if not hasattr(tokenizer, "backend_tokenizer") or tokenizer.eos_token is None:
        raise InputError(
            f"{Setting('tokenizer', str(getattr(tokenizer, 'name_or_path', tokenizer)))} is not a "
            "causal model's fast tokenizer: it needs a tokenizer.json and an eos_token"
        )
    special = {name: getattr(tokenizer, name) for name in SPECIAL_TOKENS}
    context = tokenizer.model_max_length
    return {
        "json": tokenizer.backend_tokenizer.to_str(),
        "special_tokens": {name: token for name, token in special.items() if token is not None},
        "chat_template": template_text(chat_template) or tokenizer.chat_template,
        "context": int(context) if context < LONGEST_STATED_CONTEXT else None,
        "is_trained": given is None,
    }


def with_markers(described: dict[str, Any], markers: list[str]) -> dict[str, Any]:
    """A tokenizer that we trained, with a template's own tokens as special ones."""
    backend = Tokenizer.from_str(described["json"])
    backend.add_special_tokens(markers)
    return described | {"json": backend.to_str()}


def own_config(given: Any) -> dict[str, Any] | None:
    """The `tokenizer_config.json` of a pretrained tokenizer, which names its class."""
    if given is None:
        return None
    with tempfile.TemporaryDirectory() as folder:
        _load(given).save_pretrained(folder)
        return _harmless(json.loads(Path(folder, CONFIG).read_bytes()))


def build_own_tokenizer(described: dict[str, Any], config: dict[str, Any] | None) -> Any:
    """A new object that encodes as `build_tokenizer`'s does, of the class that `config` names."""
    plain = copy.deepcopy(build_tokenizer(described))
    if not config:
        return plain
    with tempfile.TemporaryDirectory() as folder:
        plain.save_pretrained(folder)
        Path(folder, CONFIG).write_text(json.dumps(_harmless(config)))
        own = import_transformers().AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    own.chat_template = plain.chat_template
    return own


def _harmless(config: dict[str, Any]) -> dict[str, Any]:
    """Without what would make transformers read other files, or run code."""
    unsafe = ("auto_map", "chat_template", "name_or_path", "vocab", "merges")
    return {k: v for k, v in config.items() if k not in unsafe and not re.search("_files?$", k)}


def build_tokenizer(described: dict[str, Any]) -> Any:
    """The transformers tokenizer. It reads no file, and fetches nothing."""
    special = {name: described["special_tokens"].get(name) for name in SPECIAL_TOKENS}
    settings = special | {"chat_template": described["chat_template"]}
    settings |= {"model_max_length": described["context"]}
    return _build(described["json"], json.dumps(settings))


def tokenizer_key(given: Any) -> Any:
    """What the cache must follow: a folder's tokenizer files, an object's content, or a name."""
    if given is None:
        return None
    if not isinstance(given, str | Path):
        return fit_tokenizer(given, (), 0, None)
    patterns = ("*token*", "vocab.*", "merges.txt", "*.jinja")
    files = {file for each in patterns for file in Path(given).expanduser().glob(each)}
    return [str(given), [file_digest(file) for file in sorted(files) if file.is_file()]]


def template_text(given: str | None) -> str | None:
    """`plain`, a Jinja template, or the file of one."""
    if given is None or "{{" in given:
        return given
    if given == "plain":
        return PLAIN_TEMPLATE
    try:
        return Path(given).expanduser().read_text(encoding="utf-8")
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"{Setting('chat_template', given)} is not plain, a Jinja template or its file: {error}"
        ) from None


@lru_cache(maxsize=1)  # parsing takes longer than encoding a chunk of records
def _build(backend_json: str, settings: str) -> Any:
    backend = Tokenizer.from_str(backend_json)
    backend.no_padding()
    backend.no_truncation()
    stated = {name: value for name, value in json.loads(settings).items() if value is not None}
    return import_transformers().PreTrainedTokenizerFast(tokenizer_object=backend, **stated)


def _load(given: Any) -> Any:
    if not isinstance(given, str | Path):
        return given
    folder = Path(given).expanduser()
    try:
        tokenizer = import_transformers().AutoTokenizer.from_pretrained(
            folder if folder.exists() else str(given), trust_remote_code=False
        )
    except Exception as error:  # the hub, the files and the library each have their own
        raise InputError(
            f"{Setting('tokenizer', str(given))} could not be loaded as a folder or hub name: "
            f"{' '.join(str(error).split())[:300]}"
        ) from error
    if not has_vocabulary(tokenizer):
        raise InputError(f"{Setting('tokenizer', str(given))} has a model, but no tokenizer files")
    return tokenizer


def has_vocabulary(tokenizer: Any) -> bool:
    """For a model without tokenizer files, transformers makes one of special tokens alone."""
    return len(tokenizer) > len(tokenizer.all_special_tokens)


def _train(texts: Iterable[str], max_vocab_size: int) -> Any:
    """Byte-level BPE, which gives every text back as it was."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=max_vocab_size,
        special_tokens=[BOS, EOS],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(texts, trainer)
    backend.post_processor = processors.TemplateProcessing(
        single=f"{BOS} $A", special_tokens=[(BOS, backend.token_to_id(BOS))]
    )
    return import_transformers().PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token=BOS, eos_token=EOS, chat_template=PLAIN_TEMPLATE
    )
