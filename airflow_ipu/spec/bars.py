"""The variables that make progress bars readable from a container's log."""

from __future__ import annotations

import re

# A runtime holds a line back until it ends. At a position, tqdm begins each drawing with a newline.
TQDM = {"TQDM_POSITION": "-1", "TQDM_MININTERVAL": "1", "TQDM_MINITERS": "1"}
# Where Rich is installed, Lightning draws its bar only on a terminal. Rich then also wraps what the program prints,
# which would cut a mark in two. So other jobs do without these.
RICH = {"TTY_COMPATIBLE": "1", "COLUMNS": "20000"}
NAMES_LIGHTNING = re.compile(r"(import|from) (pytorch_)?lightning\b")


def env_for(*texts: str) -> dict[str, str]:
    """`texts` are the job's image, its command and whatever else says what it runs."""
    return TQDM | (RICH if any("lightning" in text.lower() for text in texts) else {})
