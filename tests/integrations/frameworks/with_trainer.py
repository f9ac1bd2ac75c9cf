"""Transformers' Trainer: trains, saves a checkpoint, and evaluates on an uneven set."""

import tiny
from transformers import Trainer, TrainingArguments

arguments = TrainingArguments(
    tiny.folder() / "checkpoints",
    use_cpu=True,
    max_steps=4,
    per_device_train_batch_size=2,
    gradient_accumulation_steps=2,
    logging_steps=1,
    save_steps=4,
    report_to=[],
    disable_tqdm=True,
)
model = tiny.llama()
trainer = Trainer(model, arguments, train_dataset=tiny.sentences(32))
loss = trainer.train().training_loss
predictions = trainer.predict(tiny.sentences(7)).predictions
assert trainer.accelerator.num_processes == 2 and len(predictions) == 7
tiny.save([loss, predictions.tolist(), model.state_dict()])
