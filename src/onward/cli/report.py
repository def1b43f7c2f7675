"""`onward report`"""

from onward.cli.shared import JsonOption, RunArgument, to_json


def report(run: RunArgument, as_json: JsonOption = False) -> None:
    """Show where a run's time went."""
    from onward.report.summary import summarize
    from onward.report.terminal import print_report
    from onward.report.timeline import Timeline

    summary = summarize(Timeline.read(run))
    if as_json:
        print(to_json(summary, indent=2))
    else:
        print_report(summary)
