"""A softmax classifier, in plain Python."""

import json
import math
from pathlib import Path

from data import samples


def untrained():
    return {"epoch": 0, "weights": [[0.0] * 8 for _ in range(10)]}


def load(folder):
    return json.loads(Path(folder, "model.json").read_text())


def save(model, folder):
    # A crash while writing must not spoil the last checkpoint.
    Path(folder, "model.new").write_text(json.dumps(model))
    Path(folder, "model.new").replace(Path(folder, "model.json"))


def logits(weights, segments):
    return [row[-1] + sum(weight * lit for weight, lit in zip(row, segments)) for row in weights]


def predict(weights, segments):
    scores = logits(weights, segments)
    return scores.index(max(scores))


def accuracy(weights, seed):
    return sum(predict(weights, segments) == digit for segments, digit in samples(seed, 500)) / 500


def learn(weights, segments, digit, rate):
    """Returns the loss before the update."""
    scores = logits(weights, segments)
    odds = [math.exp(score - max(scores)) for score in scores]
    for label, row in enumerate(weights):
        error = odds[label] / sum(odds) - (label == digit)
        row[:] = [weight - rate * error * lit for weight, lit in zip(row, [*segments, 1])]
    return math.log(sum(odds)) + max(scores) - scores[digit]
