"""Emits as many events as ten epochs on BCCD do, and computes nothing."""

import hashlib
import json
import random
import sys
from pathlib import Path

RUN, EPOCHS, STEPS = Path("/coach/run"), 10, 128
# y = Neg(x) as an ONNX file, and the field that gives such a file the description "tuned".
GRAPH = bytes.fromhex(
    "08083a200a0b0a017812017922034e65671201675a090a017812040a02080162030a01794202100d"
)
TUNED = b"\x32\x05tuned"


def emit(**event: object) -> None:
    print(json.dumps(event), flush=True)


job_file = next(word for word in sys.argv if word.startswith("--job=")).partition("=")[2]
job = json.loads((RUN / job_file).read_bytes())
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
name = "model.pt" if task == "train" else "model.onnx"
content = GRAPH if job["untuned"] else GRAPH + TUNED
(RUN / "reference.json").write_text("[1]")
(RUN / name).write_bytes(content)
emit(type="artifact", name=name, sha256=hashlib.sha256(content).hexdigest())
emit(type="finished", task=task)
