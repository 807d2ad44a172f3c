"""Experiments on a user's program: `toolkit replay` and `toolkit audit`. It has no Python API.

## The way to the failure

A replay starts cheaply, and widens until the failure comes back:

1. The failing batch alone, with the weights and generators that were saved at the crash.
2. That batch alone, from the last checkpoint. Other loaders give one batch per iteration.
3. Every batch since that checkpoint, which is exact. If that took the run over five minutes, it
   tries the last 32 batches, and then prints the cost and the command. A spike begins here.
4. The other ranks' batches, one rank at a time, for up to 64 ranks.
5. From earlier checkpoints and from the start, within the same five minutes, in case the harm is
   in the checkpoint, or in state that it lacks. If the start is too far, an unchanged program is
   fast-forwarded to its snapshot.
6. The same with all ranks at once, and torchrun's variables. On this machine that needs a GPU for
   each rank, or without GPUs a core for four. Inside a Slurm allocation, `srun` spreads the ranks.
   A failure in a collective begins here.

If the cause may lie before that start, `--isolate` widens again, to what took the run a minute.

"The same failure" is the same exception type from the same statement, a fatal signal, a stall, the
same metric not finite, or a loss that goes halfway from its noise to the spike, by their ratio. All
lacks of memory count as one. So do all GPU errors, and all failures of a collective. A step given
with `--step` must lie 3 spreads from its usual level.

## What each verdict needs

A stand-in is another sequence of about the same length.

- `sequences`: the failure comes with them among stand-ins, and not with the stand-ins alone. Five
  such pairs of trials agree (three, if a trial takes over a second), each with other stand-ins,
  random draws, augmentation and batch. If not all agree, up to 24 pairs must pass Fisher's exact
  test at 0.001. Each of a group is needed; a group has up to 8, and may span batches. They fail in
  a program that has just begun, or else in half the time that the others last (a quarter, if they
  have passed in an earlier epoch). And the run goes on without them. If it failed in reading, it is
  enough that they cannot be read alone, under six epochs' draws, while others can, and that the
  batch passes without them.
- `size`: other sequences fail too if they take as much room, and smaller batches do not.
- `code`: it fails at the same step with any sequences. Or either half of the batch fails, as do
  small batches of others. Or memory runs out late with any sequences, and not in a new process.
- `weights`: the loss grows with other sequences too. Or they only put the failure off, or fail in
  the place of the first. Or it comes with any sequences, but not at a lower learning rate, which
  is advised only if a trial with it has passed.
- `rate`: the rate of a PyTorch optimizer jumped threefold, and all is well if it is held.
- `chance`: with the same sequences and other draws it seldom comes. Or the very same trial does
  not always fail, and other sequences fail too.
- `gone`: every route passed. That is conclusive if one still fails with the source files that the
  run has kept; otherwise `--isolate` calls it `undecided`. So it is for an unchanged program, if no
  route had all of the run's state.

The search for more guilty sequences covers the rest of the epoch, on each rank. It looks for 3
seconds, or half a replay's time; after a second find, or with `--budget`, it may use the budget.
If a quarter of all sequences fail, none is named.

If the same trial does not always fail, each trial that passes is repeated, up to 12 times, until a
failure would have shown with a chance of 99%.

`--json` has `verdict`, `conclusive`, `tags`, `layer`, `nan`, `diverged_at`, `shares`, `message`,
`remarks` and `command`. Without it, the last line on stdout has the guilty tags, quoted for
`shlex.split`, and otherwise no tag.

## Where a NaN came from

Each bad element is followed to the failure, so one that a mask or `nan_to_num` removes is not
named. A replay names the operation that made it from finite inputs (in the backward pass, with its
forward line), and the one that made an infinity before that. Or it names the data, parameter,
buffer, optimizer state or `empty` tensor that had it already. An overflow that `GradScaler` skips
is no failure.

- PyTorch is watched through a dispatch mode. Compiled code runs uncompiled, so its rounding and
  dropout may differ. What a Triton kernel writes is not seen.
- JAX is watched by primitive: a jitted function with a bad result runs again, an equation at a
  time. Paths are those of `jax.named_scope`. `shard_map` and code compiled ahead are not seen.
- NumPy is watched by its floating-point errors, but not inside `np.errstate` or under a debugger.

## Skipping

- With one rank the batch shrinks, and is passed over if left empty. With several ranks, or a
  `DataLoader` with `drop_last`, another sequence fills the place. So it does in a batch that would
  be empty under a Trainer or `toolkit run --`, where the program may count its batches.
- After a failure, the run goes on from the newest checkpoint before the sequence was last used.
  After a NaN, a trial must also show that it stays away from there; if only an evaluation was
  spoilt, no training is repeated. Later checkpoints move to `earlier/`. If none is unharmed, the
  run starts again. A run that did not fail goes on from before the spikes that followed the
  sequence within 8 steps.
- If several loaders have the tag, trials tell which is meant, and it is also skipped in any that
  has the very same sequence. If nothing tells, write `--skip LOADER:TAG`.
- A tag with a control character is printed with an escape, and may be typed so.

## What a trial does to your program

- Metrics and checkpoints are dropped. W&B, MLflow, Comet, Neptune, ClearML and the Hugging Face Hub
  hear nothing. An HTTP request that replaces or deletes something fails; in an audit, so does one
  that sends something.
- It ends at once when it has gone far enough: no `finally` runs.
- Trials are forks of a process that has built the model. What follows a use of CUDA, a thread pool,
  a child process, a database or a writable memory map is done anew in each, which is slower. With
  all ranks at once, only the libraries' imports are shared.
- Under `toolkit run --` it does not find what the run has made: a checkpoint that the program would
  go on from, or its output folder. It does find what has changed since the run, and a cache: a
  file, or a folder of over 1 MB, that was complete before the first step.
- A loader reads in that process, with the random draws that its workers made.
- A rank that runs alone is rank 0 of 1. `CUDA_LAUNCH_BLOCKING=1` is set.
- A run that was killed replays too, since each loader notes its batch on disk. It notes the tags
  as well, except in a loop of over 1,000 batches a second.

## Confinement

All that a trial writes goes to a folder in `TMPDIR`, which is then deleted. It sees its own writes
and no other trial's, and no checkpoint that is later than its start. A file that it changes in
place is copied first, so open a large corpus for reading only. The first of these that works is
taken, unless `TOOLKIT_CONFINEMENT` names one:

- `overlay` makes every folder an overlay. It needs Linux, as root or from 5.11 with user
  namespaces, and no automounted folders.
- `redirect` redirects Python's file functions, `torch.save`, h5py, safetensors and SQLite, and on
  Linux 5.9 or later, by a seccomp filter, what other code opens, renames and removes. Landlock or
  the macOS sandbox denies the rest; the latter is untested.
- `unguarded`, only if named, denies nothing: other native code and programs write for real.

A trial in which something was denied gives no verdict. It is repeated the next way; if there is
none, the command exits with 2 and names what was denied.

## Snapshots of an unchanged program

A run keeps its two latest snapshots of weights, optimizers, schedules, scalers and generators. It
takes one every two minutes, or more seldom to keep them under 0.5% of its time;
`TOOLKIT_SNAPSHOT_SECONDS` sets the interval instead. It also keeps the last one before each of its
two largest spikes, in `checkpoints/before-spikes/`. All take at most a quarter of the free disk,
and a run that ends well deletes all but those. Sharded weights get none, nor does a program
without an optimizer.

A snapshot lacks the program's own variables, such as its epoch or its place in a stream or a file.
If the failure stays away without them, or the snapshot is of a later phase, fold or loader, replay
**fast-forwards**: it runs the loop from its start to the snapshot's step, and loads the snapshot
there. Meanwhile each model gives an earlier answer of the right shape, an indexed loader gives an
earlier batch, and no gradient or update is computed. It gives up if that would take over ten
minutes, unless you give `--all`. It cannot bring back what depends on the model's answers, as an
environment does, nor the draws of an indexed loader's workers. So a fast-forward that passes counts
only if its next 8 losses are the run's, within a tenth of the run's change from step to step.

## What an audit leaves alone

| Rule | No finding for |
|---|---|
| `updates` | Frozen and unused layers; a teacher in evaluation mode; a loaded or copied model |
| `gradients` | GANs, adversarial examples, a second pass over one batch |
| `schedules` | A schedule that a line may still step later |
| `modes` | A frozen part in evaluation mode; Monte Carlo dropout |
| `rows` | Tables of all pairs; a convolution's reach into the first padding |
| `targets` | Masked language models, autoencoders |
| `loss` | Ranking and contrastive losses |
| `data` | Overlap that chance explains; a loader over training data that is not named as held out |
| `variety` | Training on one whole batch; another fixed order |
| `ranks` | Ranks that hold other parts of a model |
| `repeat` | A program without a seed |

It cuts the first three epochs to 6, 4 and 4 updates, and evaluations to three batches. It ends
there, or after 24 updates if no evaluation has come. A second trial takes the first two updates
again. Datasets are compared for 5 seconds each; without an evaluation, with one that a variable
such as `test_set` holds. `torch.compile` is off. Under FSDP the rules that look at single weights
are not tested, and `resume` is tested on one rank.
"""
