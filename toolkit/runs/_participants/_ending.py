"""Recording how an attempt ended."""

import time

from toolkit import diagnostics
from toolkit.diagnostics._api import capture_fatal
from toolkit.runs._participants._participant import EndEvent, Participant
from toolkit.runs._store._crash import save_crash


class CrashReport(Participant):
    """Makes the report, which the participants after it can use."""

    def end(self, event: EndEvent) -> None:
        if (error := event.error) is None:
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
        folder = self.attempt.folder
        if event.status != "done" or (self.attempt.rank == 0 and not folder.crash_files()):
            record = folder.read()
            record["attempts"][-1]["ended"] = time.time()
            folder.write({**record, "status": event.status})
