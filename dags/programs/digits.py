"""A softmax classifier of noisy seven-segment digits, in plain Python: `train`, `score` or `serve`."""

import json
import math
import os
import random
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

SEGMENTS = [
    "1111110",
    "0110000",
    "1101101",
    "1111001",
    "0110011",
    "1011011",
    "1011111",
    "1110000",
    "1111111",
    "1111011",
]
EPOCHS = 6


def samples(seed, count):
    dice = random.Random(seed)
    for digit in dice.choices(range(10), k=count):
        yield [int(lit) + dice.gauss(0, 0.25) for lit in SEGMENTS[digit]], digit


def logits(weights, segments):
    return [row[-1] + sum(weight * lit for weight, lit in zip(row, segments)) for row in weights]


def predict(weights, segments):
    scores = logits(weights, segments)
    return scores.index(max(scores))


def accuracy(weights, seed):
    return sum(predict(weights, segments) == digit for segments, digit in samples(seed, 500)) / 500


def report(result):
    Path(os.environ["IPU_RESULT_FILE"]).write_text(json.dumps(result))


def train():
    file, rate = Path(os.environ["IPU_CHECKPOINT_DIR"], "model.json"), float(os.environ.get("RATE", "0.05"))
    model = json.loads(file.read_text()) if file.exists() else {"epoch": 0, "weights": [[0.0] * 8 for _ in range(10)]}
    if model["epoch"]:
        print("resuming after epoch", model["epoch"])
    for epoch in range(model["epoch"] + 1, EPOCHS + 1):
        for segments, digit in samples(epoch, 1000):
            scores = logits(model["weights"], segments)
            odds = [math.exp(score - max(scores)) for score in scores]
            for label, row in enumerate(model["weights"]):
                error = odds[label] / sum(odds) - (label == digit)
                row[:] = [weight - rate * error * lit for weight, lit in zip(row, [*segments, 1])]
        model["epoch"] = epoch
        file.with_suffix(".new").write_text(json.dumps(model))
        file.with_suffix(".new").replace(file)
        print(f"epoch {epoch}: accuracy {accuracy(model['weights'], seed=0):.1%}")
        if os.environ.get("CRASH_AFTER_EPOCH") == str(epoch):
            sys.exit("crashing on purpose")
    report({"accuracy": accuracy(model["weights"], seed=0), "rate": rate})


def trained():
    return json.loads(Path(os.environ["MODEL"], "model.json").read_text())["weights"]


def score():
    result = accuracy(trained(), seed=100 + int(sys.argv[2]))
    print(f"shard {sys.argv[2]}: accuracy {result:.1%}")
    report({"accuracy": result})


def serve():
    weights = trained()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"%d" % predict(weights, [int(lit) for lit in self.path.strip("/")]))

    ThreadingHTTPServer(("", int(os.environ["IPU_SERVE_PORT"])), Handler).serve_forever()


if __name__ == "__main__":
    {"train": train, "score": score, "serve": serve}[sys.argv[1]]()
