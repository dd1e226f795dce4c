"""Emits as many events as ten epochs on BCCD do, and computes nothing."""

import hashlib
import json
import random
from pathlib import Path

RUN, EPOCHS, STEPS = Path("/coach/run"), 10, 128


def emit(**event: object) -> None:
    print(json.dumps(event), flush=True)


job = json.loads((RUN / "job.json").read_bytes())
(task,) = job["steps"]
emit(type="started", task=task, device="cpu", device_name="a stand-in")
for step in range(1, EPOCHS * STEPS + 1) if task == "train" else ():
    epoch = (step - 1) // STEPS + 1
    state = {"step": step, "epoch": epoch, "loss": (1 + random.random()) / epoch}
    emit(type="step", total_steps=EPOCHS * STEPS, learning_rate=1e-4, **state)
    if step % STEPS == 0:
        emit(
            type="epoch", total_epochs=EPOCHS, metrics={"score": epoch / EPOCHS}, best=True, **state
        )
name, content = "model.pt" if task == "train" else "model.onnx", b"" if job["untuned"] else b"tuned"
(RUN / name).write_bytes(content)
emit(type="artifact", name=name, sha256=hashlib.sha256(content).hexdigest())
emit(type="finished", task=task)
