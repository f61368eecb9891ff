from task import CHECKPOINTS, ROWS, STEPS, Net, crash_once_at_step_25, report
from transformers import Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint


class Crash(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        crash_once_at_step_25(state.global_step)


net, last = Net(), get_last_checkpoint(CHECKPOINTS)
every = {"save_steps": 10, "logging_steps": 5, "eval_strategy": "steps", "eval_steps": 20}
arguments = TrainingArguments(CHECKPOINTS, max_steps=STEPS, per_device_train_batch_size=4, learning_rate=0.05, **every)
Trainer(net, arguments, train_dataset=ROWS, eval_dataset=ROWS, callbacks=[Crash]).train(resume_from_checkpoint=last)
report(net, int(last.rpartition("-")[2]) if last else 0)
