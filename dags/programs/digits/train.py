"""Trains the model, from its last checkpoint if there is one."""

import json
import os
import sys
import time
from pathlib import Path

from data import samples
from model import accuracy, learn, load, save, untrained

EPOCHS, STEPS_PER_EPOCH, BATCH = int(os.environ.get("EPOCHS", "6")), 10, 100
folder, rate = os.environ["IPU_CHECKPOINT_DIR"], float(os.environ.get("RATE", "0.05"))

try:
    model = load(folder)
    print("resuming after epoch", model["epoch"])
except FileNotFoundError:
    model = load(os.environ["START_FROM"]) if "START_FROM" in os.environ else untrained()

for epoch in range(model["epoch"] + 1, EPOCHS + 1):
    for step in range((epoch - 1) * STEPS_PER_EPOCH + 1, epoch * STEPS_PER_EPOCH + 1):
        losses = [learn(model["weights"], segments, digit, rate) for segments, digit in samples(step, BATCH)]
        # A real model would take long enough to watch.
        time.sleep(float(os.environ.get("STEP_SECONDS", "0")))
        if step % 2 == 0:
            print(f"step {step} loss {sum(losses) / BATCH:.4f}")
        if os.environ.get("HANG_AT_STEP") == str(step) and not Path(folder, "has-hung").exists():
            Path(folder, "has-hung").touch()
            time.sleep(3600)
    model["epoch"] = epoch
    save(model, folder)
    print(f"epoch {epoch}: accuracy {accuracy(model['weights'], seed=0):.1%}")
    if os.environ.get("CRASH_AFTER_EPOCH") == str(epoch):
        sys.exit("crashing on purpose")

result = {"accuracy": accuracy(model["weights"], seed=0), "rate": rate}
Path(os.environ["IPU_RESULT_FILE"]).write_text(json.dumps(result))
