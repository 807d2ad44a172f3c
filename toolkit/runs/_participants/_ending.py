"""Recording how an attempt ended."""

import time

from toolkit import diagnostics
from toolkit.diagnostics._api import capture_fatal
from toolkit.runs._participants._participant import EndEvent, Participant
from toolkit.runs._store._crash import save_crash
from toolkit.runs._store._folder import RunFolder, Status


class CrashReport(Participant):
    """Makes the report, which the participants after it can use."""

    def end(self, event: EndEvent) -> None:
        if (error := event.error) is None or event.status == "stopped":
            return

        def keep(report: diagnostics.Report) -> None:
            event.report = report
            save_crash(self.attempt.folder, report, self.attempt.rank, self.attempt.world_size)

        if event.is_fatal:
            keep(capture_fatal(error, error.__traceback__, keep))
        else:
            keep(diagnostics.capture(error))


class FinalStatus(Participant):
    """Any rank may say that the run failed, but only rank 0 that it is done."""

    def end(self, event: EndEvent) -> None:
        if event.status != "done" or self.attempt.rank == 0:
            record_status(self.attempt.folder, event.status)


def record_status(folder: RunFolder, status: Status) -> None:
    """A crash on any rank outranks the rest: a launcher stops the other ranks because of it."""
    if status in ("done", "stopped") and folder.crash_files():
        return
    record = folder.read()
    if record["status"] == status:  # Another rank has said it.
        return
    record["attempts"][-1]["ended"] = time.time()
    folder.write({**record, "status": status})
