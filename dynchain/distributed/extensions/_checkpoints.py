"""Saving a job, and resuming it from a point that all ranks have reached."""

import collections
import contextlib
import json
import os
import re
import time
import warnings
import zipfile
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy

from dynchain.distributed._pieces import Reassembled, Share, is_piece, read_entry
from dynchain.distributed.communicators._communicator import CommunicatorBase, require_communicator
from dynchain.iterators._serial import require_positive
from dynchain.serializers import NpzDeserializer, save_npz
from dynchain.serializers._any_format import open_any
from dynchain.serializers._loading import REPLICAS, RUN_KEY, FileDeserializer
from dynchain.serializers._npz import _Arrays
from dynchain.serializers._saving import as_host_array
from dynchain.training._extension import Extension
from dynchain.training._lineage import Lineage, leads_to
from dynchain.training._trainer import Trainer
from dynchain.training.extensions._snapshot import _Snapshot
from dynchain.training.extensions._snapshot_files import OwnFiles, Saved, make_record, set_aside, to_resume_from
from dynchain.utils._files import replacing

_OWN_TO_A_RANK = re.compile(r"^_random_state/|iterator:[^/]*/(seed$|dataset_)")
"""With the master's generators, all replicas would draw the same dropout masks and augmentations."""
_DRAWS = re.compile(r"(^|/)(_random_state/|order_sampler/|dataset_generator_)")
_SNAPSHOT_TAG = 32_767


class _Stamp(NamedTuple):
    """What the files of one checkpoint have in common."""

    started: int
    iteration: int
    ranks: int


class _File(NamedTuple):
    reader: int
    saved: Saved
    nonfinite: int


def _for_another_share(saved: Mapping[str, Any], own: Mapping[str, Any], ratio: float) -> dict[str, Any]:
    """The entries that put iterators as far into their epoch on shares of the data that are `ratio` times as long."""
    entries: dict[str, Any] = {}
    for folder in [key.removesuffix("current_position") for key in own if key.endswith("current_position")]:
        position, order = f"{folder}current_position", f"{folder}order"
        if f"{folder}dataset_fingerprint" in own and position in saved and f"{folder}shared_position" not in own:
            growth = len(own[order]) / max(len(saved[order]), 1) if order in own and order in saved else ratio
            entries |= {position: int(saved[position] * growth), f"{folder}dataset_fingerprint": "{}"}
            entries |= {order: own[order]} if order in own else {}
    return entries


class _MultiNodeCheckpointer(Extension):
    priority = _Snapshot.priority
    _takes_snapshots = True

    def __init__(self, name: str, comm: CommunicatorBase, cp_interval: int, gc_interval: int, path: Any) -> None:
        self.name = self._prefix = name  # The Trainer may change `name`.
        self.comm, self.cp_interval, self.gc_interval, self.path = comm, cp_interval, gc_interval, path
        # In each file, so that files of the same iteration from two runs are never taken for one checkpoint.
        self._started = comm.bcast_obj(time.time_ns())
        self._seconds: list[float] = []
        self._own, self._lineage = OwnFiles(), Lineage()

    def _folder(self, target: Any) -> str:
        if self.path is None:
            self.path = getattr(target, "out", None)
        if self.path is None:
            raise ValueError(f"The checkpointer {self._prefix!r} needs a path, as {type(target).__name__} has no `out`")
        return os.fspath(self.path)

    def _survey(self, folder: str) -> dict[_Stamp, dict[int, _File]]:
        """The files of each checkpoint, by the ranks that wrote them, on whichever hosts they are."""
        comm, pattern = self.comm, re.escape(self._prefix) + r"\.(\d+)\.\d+"
        matches = [re.fullmatch(pattern, name) for name in (os.listdir(folder) if os.path.isdir(folder) else ())]
        writers = {match[0]: int(match[1]) for match in matches if match}
        seen, own = comm._objects.allgather(set(writers)), []
        for name, writer in sorted(writers.items()):
            able = [rank for rank, names in enumerate(seen) if name in names]
            if comm.rank == (writer if writer in able else able[writer % len(able)]):
                path = os.path.join(folder, name)
                try:
                    with zipfile.ZipFile(path) as archive:
                        stamp = _Stamp(*map(int, archive.comment.split()))
                    saved = Saved.read(path, stamp.iteration)
                    own.append((stamp, writer, _File(comm.rank, saved, saved.nonfinite)))
                except (zipfile.BadZipFile, TypeError, ValueError) as error:
                    warnings.warn(f"{path} is passed over, as it is no whole checkpoint: {error}", stacklevel=3)
        found: dict[_Stamp, dict[int, _File]] = {}
        for stamp, writer, file in comm.allreduce_obj(own):
            found.setdefault(stamp, {})[writer] = file
        return dict(sorted(found.items()))

    def _share(self, target: Any) -> Share:
        share = Share.of(target)
        if sizes := {each.comm.size for each in share.shards} - {self.comm.size}:
            raise ValueError(
                f"The checkpointer {self._prefix!r} has {self.comm.size} ranks, and an optimizer is sharded over "
                f"{max(sizes)}. Give each of those groups a checkpointer with its communicator, and a name of its own"
            )
        return share

    def __call__(self, trainer: Any) -> None:
        self.save(trainer, trainer.updater.iteration)

    def save(self, target: Any, iteration: int) -> None:
        """Write this rank's file of `target`. It returns when all ranks have."""
        start, folder = time.perf_counter(), self._folder(target)
        os.makedirs(folder, exist_ok=True)
        path, share = os.path.join(folder, f"{self._prefix}.{self.comm.rank}.{iteration:d}"), self._share(target)
        share.cut_weights(self.comm)
        record = make_record(arrays := share.on_host(), self._lineage.at(int(iteration)))
        record["sharded"] = bool(share.shards)
        record["nonfinite"] = self.comm.allreduce_obj(record["nonfinite"])  # So that all ranks keep the same files.
        if path not in self._own.by_path and os.path.isfile(path):
            with contextlib.suppress(ValueError):  # A damaged one is of no use to anybody.
                if Saved.read(path).stretches.keys().isdisjoint(record["stretches"]):
                    set_aside(path, self._started)
        with replacing(path) as temporary:
            save_npz(temporary, arrays | {RUN_KEY: json.dumps(record)}, compression=False)
            with zipfile.ZipFile(temporary, "a") as archive:  # As a comment, it leaves the file a plain snapshot.
                archive.comment = b"%d %d %d" % (self._started, iteration, self.comm.size)
        self.comm.mpi_comm.Barrier()  # Only now can older files be spared.
        self._own.add(Saved(path, record))
        if len(self._own.by_path) > self.cp_interval + self.gc_interval:
            self._own.keep(self.cp_interval)
        self._seconds.append(time.perf_counter() - start)

    def maybe_load(self, trainer: Any, optimizer: Any = None, path: Any = None) -> None:
        """Load `trainer` from the last finite checkpoint that all ranks finished, if there is one.

        Add extensions first. `path` replaces the checkpointer's folder. `optimizer` is ignored.
        """
        self.path = self.path if path is None else path
        size, rank, found = self.comm.size, self.comm.rank, self._survey(self._folder(trainer))
        complete = [stamp for stamp, files in found.items() if files.keys() == set(range(stamp.ranks))]
        usable = [stamp for stamp in complete if stamp.ranks == size or found[stamp][0].saved._record.get("sharded")]
        # Only sharding shows that the ranks are replicas, and not parts of one model.
        if usable != complete and all(self.comm._objects.allgather(bool(self._share(trainer).shards))):
            usable = complete
        if usable:
            files = found[self._choose({stamp: found[stamp] for stamp in usable})]
            stretches = self._load(trainer, files).stretches
            self._lineage = Lineage(stretches)
            own = [each[rank] for stamp, each in found.items() if stamp.ranks == size and rank in each]
            self._own.inherit([file.saved for file in own if file.reader == rank], stretches)
        elif sizes := {stamp.ranks for stamp in found} - {size}:
            problem = "They are not sharded" if complete else "None of them has all its files here"
            raise ValueError(f"The checkpoints in {self.path} are of {max(sizes)} ranks, this job of {size}. {problem}")
        elif found:
            warnings.warn(f"No checkpoint in {self.path} is there for all ranks, so none is loaded", stacklevel=2)

    @staticmethod
    def _choose(checkpoints: dict[_Stamp, dict[int, _File]]) -> _Stamp:
        """The last of the newest run's with the fewest NaNs and infinities. A sound model may have some, in a mask."""
        newest, run = max(checkpoints), {}
        for stamp, files in reversed(checkpoints.items()):
            nonfinite = max(file.nonfinite for file in files.values())
            is_comparable = stamp.ranks == newest.ranks or not nonfinite
            if is_comparable and leads_to(files[0].saved.stretches, checkpoints[newest][0].saved.stretches):
                run[stamp] = nonfinite
        if (chosen := min(run, key=run.__getitem__)) != newest:
            paths = [checkpoints[stamp][0].saved.path for stamp in (newest, chosen)]
            warnings.warn(f"{paths[0]} holds NaN or infinities, so {paths[1]} is resumed", stacklevel=3)
        return chosen

    def _load(self, target: Any, files: dict[int, _File]) -> Saved:
        """Gives the file that has this rank's own entries. Ranks that are new take the last one's."""
        comm, last = self.comm, len(files) - 1
        writers = [min(rank, last) for rank in range(comm.size)]
        with contextlib.ExitStack() as stack:
            opened = {i: stack.enter_context(open_any(x.saved.path)) for i, x in files.items() if x.reader == comm.rank}
            own = opened.get(writers[comm.rank])
            for i in sorted({i for rank, i in enumerate(writers) if files[i].reader != rank}):
                keys = [key for key in opened[i].all_keys() if not is_piece(key)] if i in opened else []
                sent = comm.bcast_obj({key: read_entry(opened[i], key) for key in keys}, root=files[i].reader)
                own = _Arrays(sent) if i == writers[comm.rank] else own
            assert own is not None
            saved = files[writers[comm.rank]].saved
            entries: Any = Reassembled(comm, saved.path, own, list(opened.values()))
            if len(files) != comm.size:
                changed = _for_another_share(entries, Share.of(target).target, len(files) / comm.size)
                entries = collections.ChainMap(changed, entries)
                entries.name = saved.path
                if changed and comm.rank == 0:
                    message = "some examples of the present epoch will be repeated, and others left out"
                    warnings.warn(f"{comm.size} ranks resume a run of {len(files)}, so {message}", stacklevel=3)
            NpzDeserializer(entries, ignore_names=_DRAWS.search if comm.rank > last else None).load(target)
        return saved

    def get_stats(self) -> str:
        """How long this rank's checkpoints have taken, as text."""
        if not (seconds := self._seconds):
            return "No checkpoints yet"
        return f"{len(seconds)} checkpoints: mean {numpy.mean(seconds):.3f} s, {min(seconds):.3f} to {max(seconds):.3f}"


def create_multi_node_checkpointer(
    name: str, comm: CommunicatorBase, cp_interval: int = 5, gc_interval: int = 5, path: Any = None
) -> Any:
    """An extension that saves each rank's Trainer as `name.RANK.ITERATION` in `path`, by default the Trainer's folder.

    The run's newest `cp_interval` checkpoints and its last finite one are kept, and its others deleted once there are
    more than `gc_interval` of them. `maybe_load(trainer)` resumes. The folder need not be shared by the hosts.
    With a sharded optimizer each rank writes its share of state and weights, and any number of ranks can resume.
    """
    operation = "create_multi_node_checkpointer"
    require_communicator(operation, comm)
    return _MultiNodeCheckpointer(
        name, comm, require_positive(operation, "cp_interval", cp_interval), gc_interval, path
    )


class _WritersTrigger:
    """Fires with the writer's trigger. On shares of unequal lengths, the ranks' epochs end at different steps."""

    def __init__(self, trigger: Any, comm: CommunicatorBase, writer: int) -> None:
        self._trigger, self._comm, self._writer = trigger, comm, writer
        if hasattr(trigger, "serialize"):
            self.serialize = trigger.serialize

    def __call__(self, trainer: Any) -> bool:
        return self._comm._objects.allgather(bool(self._trigger(trainer)))[self._writer]


def _unshared(trainer: Trainer, share: Share) -> dict[str, numpy.ndarray]:
    """The entries in which replicas may differ: all but the weights and the optimizers' state."""
    optimizers = trainer.updater.get_all_optimizers().values()
    weights = {id(param.array) for optimizer in optimizers for param in optimizer.target.params()}
    return {
        key: as_host_array(key, value)
        for key, value in share.target.items()
        if not (id(value) in weights or "/optimizer:" in key or is_piece(key) or key == RUN_KEY)
    }


def _are_equal(a: numpy.ndarray, b: numpy.ndarray | None) -> bool:
    return b is not None and (a.shape, a.dtype, a.tobytes()) == (b.shape, b.dtype, b.tobytes())


class _MultiNodeSnapshot(Extension):
    default_name = "snapshot"
    _takes_snapshots = True
    _loaded = ""

    def __init__(self, comm: CommunicatorBase, snapshot: Any, replica_set: set[int]) -> None:
        self.comm, self.snapshot, self.replica_set, self.master = comm, snapshot, replica_set, min(replica_set)
        self.trigger, self.priority, self.is_master = snapshot.trigger, snapshot.priority, comm.rank == self.master
        self._needs_marks = self.is_master and snapshot._needs_marks
        self._replicas = sorted(replica_set - {self.master})
        self._ranks_key = f"{REPLICAS}ranks_of_{comm.size}"

    def initialize(self, trainer: Any) -> None:
        if self.snapshot._snapshot_on_error:  # The other ranks would not be there to give their shares.
            self.snapshot._refuse_shards(trainer)
        for entry in trainer._extensions.values() if isinstance(trainer, Trainer) else ():
            if entry.extension is self and getattr(entry.trigger, "unit", None) != "iteration":
                entry.trigger = _WritersTrigger(entry.trigger, self.comm, self.master)
        if not (self.snapshot.autoload and self._load_masters(trainer)):
            return
        target = self.snapshot._saved_object(trainer)
        if not self.is_master:
            # Not `load`, which would warn of the extensions that only the master has.
            target.serialize(NpzDeserializer(self.comm.recv_obj(self.master, tag=0)))
        elif len(self.replica_set) > 1:
            with open_any(self._loaded) as source:  # Of a sharded optimizer, `target` has kept only a share.
                is_whole = source.has(key := self._ranks_key) and read_entry(source, key).tolist() == self._replicas
                values = FileDeserializer(source, "", True, None if is_whole else _OWN_TO_A_RANK.search)._read_all()
                values |= {key: read_entry(source, key) for key in [RUN_KEY] if source.has(key)}
                for rank in self._replicas:
                    folder = f"{REPLICAS}{rank}/"
                    keys = [key for key in source.all_keys() if is_whole and key.startswith(folder)]
                    own = {key.removeprefix(folder): read_entry(source, key) for key in keys}
                    self.comm.send_obj(values | own, rank)
            if not is_whole and isinstance(target, Trainer):
                message = f"{self._loaded} lacks the other ranks' orders of data, running statistics and random states"
                warnings.warn(f"{message}, so the run will differ from an unbroken one", stacklevel=2)

    def _load_masters(self, trainer: Any) -> bool:
        """Load the newest snapshot of an iteration that all masters have. False if one of them has none at all."""
        paths = [file.path for file in to_resume_from(trainer.out, self.snapshot.filename)] if self.is_master else []
        if any(self.comm._objects.allgather(self.is_master and not paths)):
            return False
        is_ahead = self.is_master
        while True:
            if is_ahead:
                if not paths:
                    raise RuntimeError(f"The replica sets have no snapshots of one iteration in {trainer.out}")
                self._loaded = paths.pop()
                self.snapshot._load(trainer, self._loaded)
            iteration = trainer.updater.iteration if self.is_master else None
            reached = set(self.comm._objects.allgather(iteration)) - {None}
            if len(reached) == 1:
                return True
            is_ahead = self.is_master and iteration != min(reached)

    def __call__(self, trainer: Any) -> None:
        share = Share.of(target := self.snapshot._saved_object(trainer))
        others = self._gather(_unshared(target, share)) if self._replicas and isinstance(target, Trainer) else {}
        with contextlib.ExitStack() as stack:
            for shards in share.shards:
                stack.enter_context(shards.gathered(self.is_master))
            if self.is_master:
                self.snapshot(trainer, others)

    def _gather(self, own: dict[str, numpy.ndarray]) -> dict[str, numpy.ndarray]:
        """On the master, the replicas' entries that differ from its own."""
        if not self.is_master:
            self.comm.send_obj(own, self.master, _SNAPSHOT_TAG)
            return {}
        entries = {self._ranks_key: numpy.array(self._replicas)}
        for rank in self._replicas:
            sent = self.comm.recv_obj(rank, tag=_SNAPSHOT_TAG)
            entries |= {f"{REPLICAS}{rank}/{key}": x for key, x in sent.items() if not _are_equal(x, own.get(key))}
        return entries

    def on_error(self, trainer: Any, exc: Exception, tb: Any) -> None:
        if self.is_master:
            self.snapshot.on_error(trainer, exc, tb)

    def finalize(self) -> None:
        self.snapshot.finalize()


def multi_node_snapshot(comm: CommunicatorBase, snapshot: Any, replica_sets: Iterable[Any]) -> Any:
    """Wrap a snapshot extension, so that in each set of ranks with the same model only the lowest one writes.

    `replica_sets` lists ranks or collections of them; the ranks left out form one more set, so `[]` is data
    parallelism. Sets need file names of their own. With `autoload`, each writer loads and passes its state on.
    A Trainer's file also holds what the replicas do not share, such as their orders of data and random states.
    """
    require_communicator("multi_node_snapshot", comm)
    rest, sets = set(range(comm.size)), []
    for entry in replica_sets:
        ranks = set(entry) if isinstance(entry, Iterable) else {entry}
        if not ranks <= rest:
            raise ValueError(f"multi_node_snapshot: {entry!r} has a rank that is named twice, or not below {comm.size}")
        rest -= ranks
        sets.append(ranks)
    return _MultiNodeSnapshot(comm, snapshot, next(ranks for ranks in (*sets, rest) if comm.rank in ranks))
