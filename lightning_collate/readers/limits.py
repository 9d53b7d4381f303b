"""Bounds on input, set well above real use. Past one comes a quick refusal."""

MAX_LINE_CHARACTERS = 16_000_000
MAX_IMAGE_PIXELS = 120_000_000
MAX_JSON_DEPTH = 100
MAX_DOCUMENT_CHARACTERS = 2_000_000_000  # a JSON file that is read whole
MAX_MARKUP_CHARACTERS = 16_000_000  # an XML or YAML file
MAX_UNPACKED_BYTES = 500 * 2**30
MAX_ARCHIVE_MEMBERS = 5_000_000
# Real data packs 2 to 50 times; padding made to exhaust a machine packs 1000 times or more.
MAX_EXPANSION = 500
EXPANSION_ALWAYS_ALLOWED = 256 * 2**20


def unpacked_limit(packed_bytes: int) -> int:
    """The most bytes that a compressed file of this size may grow to."""
    return min(MAX_UNPACKED_BYTES, max(EXPANSION_ALWAYS_ALLOWED, packed_bytes * MAX_EXPANSION))
