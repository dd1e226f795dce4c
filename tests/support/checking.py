"""What `coach check` makes of a dataset."""

import json

from tests.support.helpers import coach


def check(folder, *options):
    return json.loads(coach("check", folder, "--json", *options).stdout)


def messages(result, severity="error"):
    problems = (p for p in result["problems"] if p["severity"] == severity)
    return " ".join(f"{p['file']}: {p['message']}" for p in problems)


def codes(result):
    return {problem["code"] for problem in result["problems"]}


def verdicts(folder, *options):
    """Return the images of each good class and of each faulty one, from a check that passes."""
    result = check(folder, *options)
    assert result["ok"], messages(result)
    return tuple(
        {name: sum(result["counts"][name].values()) for name in result[kind]}
        for kind in ("good_classes", "faulty_classes")
    )


def images_of(result):
    return {name: split["images"] for name, split in result["splits"].items()}
