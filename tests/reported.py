"""Job folders with made-up figures and histories, and the reading of the page about them."""

import html.parser
import json
import math

import msgspec
from helpers import SPECS

from paxml_exps.formats import job_folder
from paxml_exps.training.tracking.job_tracker import JobFolder
from paxml_exps.training.tracking.trackers import RunState, Summary

TINY = SPECS["C4SpmdGpt3Tiny"]
LENGTH = TINY.attributes["MAX_SEQ_LEN"]


def train(
    folder,
    first,
    last,
    *,
    loss=lambda step: 3 + 10 / step,
    validation=None,
    speed=lambda step: 1000.0,
    skipped=lambda step: 0,
    every=10,
    batch=4,
    tokenizer="t",
    tokens_per_byte=0.25,
    sets=("web",),
    parent=None,
    spikes=(),
    state=RunState.FINISHED,
    **settings,
):
    """Records one start, with a row `every` few steps and a validation at every tenth row."""
    facts = {
        "run_id": str(folder),
        "input": {"global_batch": batch, "seq_len": LENGTH, "tokenizer": tokenizer},
        "validation": {name: f"{name} in {tokenizer}" for name in sets},
    }
    if parent:
        record, settings["BRANCH_FROM"] = job_folder.read_typed(parent), str(parent)
        facts["first_weights"] = {"given": str(parent), "step": first, "run_id": record.run_id}
        facts["history"] = msgspec.to_builtins(record.up_to(first))
    spec = TINY.overridden({"NUM_TRAIN_STEPS": last} | settings)
    tracker, rate = JobFolder(folder, spec, facts), spec.attributes["LEARNING_RATE"]
    tracker.start(first, spec.attributes["NUM_TRAIN_STEPS"])
    rows = []
    for step in (s for s in range(first + 1, last + 1) if s % every == 0 or s == last):
        summary = Summary(step, loss(step), rate, speed(step), 0.3 + 9 / step, skipped(step))
        rows.append(summary.row())
        score, tokens = (validation or loss)(step), int(1000 * tokens_per_byte)
        for name in sets if step % (10 * every) == 0 or step == last else ():
            scores = {"eval_log_pplx": score, "eval_tokens": tokens, "eval_text": name}
            bits = {"eval_bits_per_byte": score * tokens_per_byte / math.log(2), "eval_bytes": 1000}
            rows.append({"step": step, "dataset": name, "complete": True} | scores | bits)
    tracker.step(last, loss(last), speed(last))
    tracker.finish(state, last)
    with (folder / "metrics.jsonl").open("a") as file:
        file.writelines(f"{json.dumps(row)}\n" for row in rows)
    if spikes:
        record = job_folder.read_record(folder) | {"spikes": msgspec.to_builtins(spikes)}
        (folder / "run.json").write_text(json.dumps(record))
    return folder


class Page(html.parser.HTMLParser):
    """`texts` has what a reader sees, and `data` what the script draws."""

    def __init__(self, source):
        super().__init__()
        self.tags, self.links, self.texts, self.scripts = [], [], [], []
        self.feed(source)
        self.data = json.loads(self.scripts[0])

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]

    def handle_data(self, data):
        if self.cdata_elem == "script":
            self.scripts.append(data)
        elif self.cdata_elem != "style" and data.strip():
            self.texts.append(" ".join(data.split()))

    def charts(self, title):
        """Returns the names of the runs in each chart with that title, by its subtitle."""
        return {
            chart["subtitle"]: [self.data["runs"][line["run"]]["name"] for line in chart["lines"]]
            for chart in self.data["curves"]
            if chart["title"] == title
        }
