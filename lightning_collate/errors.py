"""The error that a user can fix."""


class InputError(ValueError):
    """Bad data or a bad option. The message names the place and the fix, and needs no traceback."""
