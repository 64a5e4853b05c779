"""What --dry-run shows."""

from typing import TYPE_CHECKING

from p2v.cli import display
from p2v.tables import Figure, Table, duration

if TYPE_CHECKING:
    from p2v.experiments.plan import Plan
    from p2v.hardware import Hardware


def show_outlook(plan: "Plan", hardware: "Hardware", title: str, form: str, with_settings: bool = False) -> None:
    from p2v.experiments.lacks import describe_downloads
    from p2v.experiments.timing import work_per_second
    from p2v.training.run import defining

    lacks, outlooks = plan.lacks(), plan.outlooks()
    largest = max(outlooks.values(), key=lambda outlook: outlook.work or 0)
    rate = work_per_second(largest.settings, hardware) if largest.work else 1
    seconds = {stage: None if outlook.work is None else outlook.work / rate for stage, outlook in outlooks.items()}
    if form == "json":
        display.write_json(
            [
                {
                    "name": stage.name,
                    "state": outlook.state,
                    "seconds": seconds[stage],
                    "settings": outlook.settings.flat(),
                }
                for stage, outlook in outlooks.items()
            ]
        )
    else:
        if with_settings:
            settings = defining(next(iter(outlooks.values())).settings)
            rows = [[key, f"{value:g}" if type(value) is float else str(value)] for key, value in settings.items()]
            display.show(Table("Settings", ["Key", "Value"], rows), form)
            display.write("\n")
        rows = [
            [str(number), stage.title, stage.data, outlook.state, Figure(duration(left) if left else "", left)]
            for number, ((stage, outlook), left) in enumerate(zip(outlooks.items(), seconds.values()), 1)
        ]
        total = sum(filter(None, seconds.values()))
        notes = [f"{'At most' if hardware.cuda else 'About'} {duration(total)} on {hardware}, from a few steps."]
        header = ["", "Stage", "Data", "State", "Seconds" if form == "csv" else "Time"]
        display.show(Table(title, header, rows, notes if total else []), form)
    for text in filter(None, [lacks, describe_downloads(plan.stages)]):
        display.say(text)
