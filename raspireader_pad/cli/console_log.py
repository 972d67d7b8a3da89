"""The log configuration of every command."""

import logging


def configure_logging() -> None:
    logging.basicConfig(format="%(message)s", level=logging.WARNING)
    logging.getLogger("raspireader_pad").setLevel(logging.INFO)
