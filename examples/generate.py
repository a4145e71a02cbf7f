"""Continue a prompt without torch. This is `corekernels generate`."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from corekernels.models._arrays import array_library
from corekernels.models._commands import add_generate, run
from corekernels.models._text import as_chat, read_tokenizer, text_stream

__all__ = ["array_library", "as_chat", "main", "read_tokenizer", "text_stream"]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m examples.generate", description=__doc__)
    add_generate(parser)
    try:
        if status := run(parser.parse_args(argv)):
            sys.exit(status)
    except ValueError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
