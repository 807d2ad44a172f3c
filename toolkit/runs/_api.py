"""What the toolkit's other packages may use of `runs`, beside its public names."""

from toolkit.runs._launch._commands import resume_run, run_config, run_target
from toolkit.runs._launch._observing import run_command
from toolkit.runs._launch._sweep import plan_sweep, run_locally, run_on_slurm
from toolkit.runs._live._lifecycle import behind_exit, is_clean_exit
from toolkit.runs._live._opening import RunRequest, Skipping, save_settings
from toolkit.runs._live._ranks import free_port, one_rank_environment
from toolkit.runs._live._run import attempt_of, parts_of
from toolkit.runs._live._trial import TrialParticipant, as_trial
from toolkit.runs._participants._environment import tell_of_changed_variables
from toolkit.runs._participants._loaders import in_a_child
from toolkit.runs._participants._observer import (
    Observer,
    inner,
    kind_of,
    needs_all_ranks,
    unwrapped,
    weights_of,
)
from toolkit.runs._participants._outputs import tell_of_replaced_inputs
from toolkit.runs._participants._participant import (
    Attempt,
    BatchEvent,
    CheckpointEvent,
    MetricsEvent,
    Participant,
)
from toolkit.runs._participants._program import freeze_heap, user_variables
from toolkit.runs._participants._provenance import changed_sources, has_sources, hear_of_files
from toolkit.runs._participants._steps import shielded
from toolkit.runs._participants._stopping import Stopped
from toolkit.runs._participants._trackers import Trackers
from toolkit.runs._participants._watched._settings import OptimizerSettings, plain, with_changes
from toolkit.runs._participants._watched._watched import saved_at_failure
from toolkit.runs._report._differences import compare_runs
from toolkit.runs._report._page import render_comparison, render_page
from toolkit.runs._report._ranks import look_at
from toolkit.runs._report._report import as_json, sections, title
from toolkit.runs._report._summary import (
    RunSummary,
    format_duration,
    summarize,
)
from toolkit.runs._report._table import RunTable
from toolkit.runs._resume import Handover, receive, saved_tree, script_command, secret_overrides
from toolkit.runs._store._before_spikes import is_before, kept_for_spikes
from toolkit.runs._store._checkpoints import (
    TRAINER,
    Checkpoint,
    latest_checkpoint,
    point_to,
    pointer_to,
    resumable_checkpoints,
    trainer_checkpoints,
)
from toolkit.runs._store._crash import Ending, headline, lost_a_peer
from toolkit.runs._store._folder import RUNS, RunFolder, find_runs
from toolkit.runs._store._inputs import is_as_in_run, json_lines
from toolkit.runs._store._metrics import LineFile, format_number, is_learning_rate, to_json_value
from toolkit.runs._store._positions import (
    LoaderPosition,
    NanNote,
    RankPosition,
    describe_batch,
    first_nan,
    read_position,
    read_steps,
)
from toolkit.runs._store._spikes import Spike, loss_metric, read_metric, spike_at
