"""A plain loop under Accelerate, with its gathers, its reduce and its `end_training`."""

import tiny
import torch
from accelerate import Accelerator
from accelerate.utils import gather_object

accelerator = Accelerator(cpu=True)
model = tiny.classifier()
loader = torch.utils.data.DataLoader(tiny.points(37), 4, shuffle=True)
wrapped, optimizer, loader = accelerator.prepare(
    model, torch.optim.Adam(model.parameters()), loader
)
guesses = []
for inputs, labels in loader:
    loss = torch.nn.functional.cross_entropy(logits := wrapped(inputs), labels)
    accelerator.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    guesses += accelerator.gather_for_metrics(logits.argmax(1)).tolist()
assert len(guesses) == 37 and gather_object([accelerator.process_index]) == [0, 1]
tiny.save([guesses, accelerator.reduce(loss.detach(), "mean"), model.state_dict()])
accelerator.wait_for_everyone()
accelerator.end_training()
