"""Finding the tokenizer of a model that takes text."""

from pathlib import Path

import huggingface_hub

from edgeyard import storage
from edgeyard.bundle import TOKENIZER
from edgeyard.errors import InputError, first_line

# MobileBERT has the same one.
BERT_VOCABULARY = "google-bert/bert-base-uncased"


def tokenizer_file(given: Path | None, recorded: str | None) -> Path:
    """The user's file, or the one that the checkpoint was trained with, or BERT's."""
    if given:
        return given
    if recorded:
        path = storage.cache_entry("tokenizers", f"{storage.short_hash(recorded)}.json")
        if not path.exists() or path.read_bytes() != recorded.encode():
            with storage.replacing(path) as scratch:
                scratch.write_bytes(recorded.encode())
        return path
    try:
        return Path(huggingface_hub.hf_hub_download(BERT_VOCABULARY, TOKENIZER))
    except Exception as error:  # the hub's client has errors of its own
        raise InputError(
            f"Could not fetch {TOKENIZER} of {BERT_VOCABULARY} from the hub ({first_line(error)}). "
            "Give a copy to --tokenizer."
        ) from error
