import json

import dagster as dg
from hypothesis import example, given
from hypothesis import strategies as st

from coach_pipeline.contract.events import Epoch, Event, Log, Step, parse_event
from coach_pipeline.defs.relay import Relay


def test_an_event_survives_its_line():
    step = Step(step=1, total_steps=2, epoch=1, loss=0.5, learning_rate=1e-4)
    assert parse_event(step.model_dump_json() + "\n") == step


def test_an_unknown_type_is_kept_whole():
    event = parse_event('{"type": "weather", "rain": true}')
    assert type(event) is Event
    assert json.loads(event.model_dump_json()) == {"type": "weather", "version": 1, "rain": True}


@given(st.text())
@example('{"type": "step"}')
@example('{"type": []}')
@example('{"type": "x", "text": "\\ud800"}')
@example("[" * 100_000)
@example("42")
def test_any_other_line_is_log_text(line):
    assert parse_event(line) == Log(text=line.rstrip("\r\n"))


def test_a_million_steps_cannot_flood_the_event_log():
    @dg.asset(partitions_def=dg.StaticPartitionsDefinition(["parts"]))
    def training(context: dg.AssetExecutionContext):
        relay = Relay(context)
        step = Step(step=1, total_steps=10**6, epoch=1, loss=1, learning_rate=1)
        for number in range(1, 10**6 + 1):
            step.__dict__["step"] = number
            relay(step)
            if number % 100 == 0:
                relay(Log(text="a chatty library"))
                metrics = {"ap": 0.5}
                relay(
                    Epoch(
                        epoch=number // 100,
                        total_epochs=10**4,
                        step=number,
                        loss=1,
                        metrics=metrics,
                        best=False,
                    )
                )

    with dg.DagsterInstance.ephemeral() as instance:
        result = dg.materialize([training], partition_key="parts", instance=instance)
        stored = instance.all_logs(result.run_id)
    observations = result.asset_observations_for_node("training")
    assert 50 <= len(observations) <= 80
    assert observations[-2].metadata["step"].value == 10**6
    assert len(stored) < 400
