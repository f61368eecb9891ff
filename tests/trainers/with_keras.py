import os

os.environ["KERAS_BACKEND"] = "torch"

import keras
from task import CHECKPOINTS, INPUTS, crash_once_at_step_25

model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
model.compile("sgd", "mse")
crash = keras.callbacks.LambdaCallback(
    on_train_batch_begin=lambda *_, **__: crash_once_at_step_25(int(model.optimizer.iterations))
)
x = INPUTS[:40].numpy()
y = x.sum(1)
model.fit(
    x,
    y,
    batch_size=4,
    epochs=4,
    validation_data=(x, y),
    callbacks=[keras.callbacks.BackupAndRestore(CHECKPOINTS / "backup"), crash],
)
model.evaluate(x, y, batch_size=2)
model.predict(x, batch_size=2)
