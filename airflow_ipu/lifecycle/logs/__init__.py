"""From a log's bytes to lines and results."""
