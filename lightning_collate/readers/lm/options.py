"""What the user stated about a language model's data."""

from dataclasses import dataclass

from lightning_collate.readers.records import ReadOptions


@dataclass(frozen=True)
class LmOptions(ReadOptions):
    """`source` and `target` are the columns of the prompt and of the completion."""

    messages_column: str | None = None
    documents: str = "file"  # what one text is in a text file: the file, a paragraph or a line
    part_characters: int = 32_768  # a longer file is read in parts of about this size
