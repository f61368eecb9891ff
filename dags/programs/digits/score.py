"""Scores the model in the folder $IPU_SHARD."""

import json
import os
from pathlib import Path

from model import accuracy, load

folder = os.environ["IPU_SHARD"]
result = {"model": folder, "accuracy": accuracy(load(folder)["weights"], seed=100)}
Path(os.environ["IPU_RESULT_FILE"]).write_text(json.dumps(result))
