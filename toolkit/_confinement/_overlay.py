"""Linux: a mount namespace in which every folder is an overlay, whose upper half is in the layer.

The view is put together in the layer, and then becomes the process's root.
"""

import contextlib
import ctypes
import errno
import hashlib
import os
import re
import shutil
import stat
import struct
from collections.abc import Iterator
from pathlib import Path

from toolkit._confinement._plan import Plan, call, is_kernels, is_within

_NEW_MOUNTS, _NEW_USER = 0x20000, 0x10000000
_READ_ONLY, _REMOUNT, _BIND, _MOVE, _RECURSIVE, _PRIVATE = 1, 32, 4096, 8192, 16384, 1 << 18
_LOCKED_FLAGS = 2 | 4 | 8  # nosuid, nodev and noexec, which a remount must repeat.
_CAPABILITY_HEADER = struct.pack("Ii", 0x20080522, 0)
# Only real root may have the first, with which a folder can be renamed. Without `volatile`, the
# end of each trial would flush the whole disk.
_OPTIONS = ("redirect_dir=on,metacopy=on,volatile", "userxattr,volatile", "redirect_dir=on")
_MOST_COPIED_BYTES = 1 << 20
_FEW_ENTRIES = 64
_MOST_ENTRIES = 1000


def survey() -> tuple[list[str], list[str]]:
    """List the machine's mount points and its sockets."""
    mounts = set()
    for line in Path("/proc/self/mountinfo").read_bytes().splitlines():
        spelt = re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), line.split(b" ")[4])
        mounts.add(path := os.fsdecode(spelt))
        if b" - autofs " in line and not (is_kernels(path) or path.startswith(("/boot", "/efi"))):
            raise OSError(errno.ENOTSUP, f"what is mounted on demand in {path} would be missing")
    table = os.fsdecode(Path("/proc/net/unix").read_bytes())
    sockets = {os.path.realpath(path) for path in re.findall(r" (/.*)", table)}
    return sorted(mounts), sorted(sockets)


def enter(plan: Plan, earlier: str | None = None) -> str:
    """Move this process, which must have one thread, into a new view, and return its layer.

    A process that is in a view already names that one's layer, and the new one begins as a copy.
    Overlays cannot be stacked instead: the kernel allows two, and a container has used one.
    """
    folder, capabilities = os.getcwd(), ctypes.create_string_buffer(24)
    call("capget", _CAPABILITY_HEADER, capabilities)
    if earlier is not None:
        os.fchdir(plan.real_root)  # Unlike a descriptor, this is carried into the new namespace.
    _unshare()
    if earlier is not None:
        os.chroot(".")
    _mount("", "/", _RECURSIVE | _PRIVATE)  # Or the machine would get our mounts too.
    os.dup2(real_root := os.open("/", os.O_PATH), plan.real_root)
    os.close(real_root)
    options = _prepare(layer := plan.new_layer(), earlier)
    if earlier is None and "userxattr" in options:
        plan.set_remark("a user's overlay cannot do all that a folder can")
    view = _View(
        plan,
        layer,
        options,
        [folder, plan.home, os.path.dirname(plan.root), os.path.expanduser("~")],
    )
    os.chdir(view.build())
    _mount(".", "/", _MOVE)
    os.chroot(".")
    os.chdir(folder)
    # A user namespace gives all capabilities, with which a file's mode would no longer count.
    call("capset", _CAPABILITY_HEADER, capabilities)
    return layer


def join(process: int) -> None:
    """Move this process, which must have one thread, into the view of another."""
    folder, capabilities = os.getcwd(), ctypes.create_string_buffer(24)
    call("capget", _CAPABILITY_HEADER, capabilities)
    for name in ("user", "mnt"):
        with open(f"/proc/{process}/ns/{name}", "rb") as theirs:
            if not os.path.samestat(os.fstat(theirs.fileno()), os.stat(f"/proc/self/ns/{name}")):
                call("setns", theirs.fileno(), 0)
    os.chdir(folder)
    call("capset", _CAPABILITY_HEADER, capabilities)


def _unshare() -> None:
    with contextlib.suppress(PermissionError):
        call("unshare", _NEW_MOUNTS)
        return
    user, group = os.geteuid(), os.getegid()
    with _all_ids_kept() if user == 0 else contextlib.nullcontext():
        call("unshare", _NEW_USER | _NEW_MOUNTS)
    for name, own in (("uid_map", user), ("gid_map", group)):
        if not (file := Path("/proc/self", name)).read_text():
            if name == "gid_map":
                Path("/proc/self/setgroups").write_text("deny")
            file.write_text(f"{own} {own} 1")


@contextlib.contextmanager
def _all_ids_kept() -> Iterator[None]:
    """Let a container's root go on reading the files of others. That must be done from outside."""
    process, (waits, releases) = os.getpid(), os.pipe()
    if (helper := os.fork()) == 0:
        try:
            os.close(releases)
            os.read(waits, 1)
            for name in ("uid_map", "gid_map"):
                spans = map(str.split, Path("/proc/self", name).read_text().splitlines())
                text = "".join(f"{first} {first} {count}\n" for first, _, count in spans)
                Path(f"/proc/{process}", name).write_text(text)
        finally:
            os._exit(0)
    try:
        yield
    finally:
        os.close(waits)
        os.close(releases)
        os.waitpid(helper, 0)


def _prepare(layer: str, earlier: str | None) -> str:
    """Fill the layer, and return the options with which an overlay works there."""
    if earlier is None:
        if (options := _working_options(layer)) is None:  # It is on NFS, or itself on an overlay.
            _mount("tmpfs", layer, kind="tmpfs")
            options = _working_options(layer)
        if options is None:
            raise OSError(errno.ENOTSUP, "no overlay can be mounted")
        os.mkdir(f"{layer}/upper")
    else:
        if os.path.ismount(earlier):
            _mount("tmpfs", layer, kind="tmpfs")
        _copy(f"{earlier}/upper", f"{layer}/upper")
        options = Path(earlier, "options").read_text()
    Path(layer, "options").write_text(options)
    return options


def _working_options(layer: str) -> str | None:
    for number, options in enumerate(_OPTIONS):
        lower, upper, work, view = (f"{layer}/probe{number}/{name}" for name in "luwv")
        for folder in (f"{lower}/folder", upper, work, view):
            os.makedirs(folder)
        with contextlib.suppress(OSError):
            _mount_overlay(lower, upper, work, view, options)
            try:  # This needs the extended attributes that some file systems lack.
                os.rmdir(f"{view}/folder")
                os.mkdir(f"{view}/folder")
                return options
            finally:
                call("umount", view)
    return None


def _copy(source: str, target: str) -> None:
    """Copy with the marks of deleted files, which are devices, and with all attributes."""
    status = os.lstat(source)
    if stat.S_ISDIR(status.st_mode):
        os.mkdir(target)
        for name in os.listdir(source):
            _copy(f"{source}/{name}", f"{target}/{name}")
    elif stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode):
        shutil.copyfile(source, target, follow_symlinks=False)
    else:
        os.mknod(target, status.st_mode, status.st_rdev)
    _copy_attributes(source, target)


def _copy_attributes(source: str, target: str) -> None:
    status = os.lstat(source)
    with contextlib.suppress(OSError):  # Its owner may not exist in this namespace.
        os.lchown(target, status.st_uid, status.st_gid)
    shutil.copystat(source, target, follow_symlinks=False)


class _View:
    """The machine's files, with the layer over them. `places` are where programs mostly write."""

    def __init__(self, plan: Plan, layer: str, options: str, places: list[str]) -> None:
        self._plan, self._layer, self._options = plan, layer, options
        self._places = [os.path.realpath(place) for place in places]
        self._root = f"{layer}/view"

    def build(self) -> str:
        for name in ("view", "work"):
            os.mkdir(f"{self._layer}/{name}")
        self._cover("/")
        for path in self._plan.sockets:
            with contextlib.suppress(OSError):
                if stat.S_ISSOCK(os.stat(path).st_mode):
                    _mount(path, self._root + path, _BIND)
        _mount(self._plan.shared, self._root + self._plan.shared, _BIND)
        for place in filter(os.path.isdir, self._places):
            if _is_read_only(self._root + place) and not _is_read_only(place):
                raise OSError(errno.ENOTSUP, f"no overlay can be mounted on {place}")
        return self._root

    def _cover(self, path: str) -> None:
        """Show `path` and all below it, such that no write gets through."""
        target = self._root + path.rstrip("/")
        if not os.path.exists(path) or not os.path.exists(target):
            return
        below = [mount for mount in self._plan.mounts if mount != path and is_within(mount, path)]
        if is_kernels(path) or _is_read_only(path):
            _mount(path, target, _BIND | _RECURSIVE)
        elif not os.path.isdir(path):
            self._cover_file(path, target)
        elif not os.access(path, os.X_OK):
            _mount("tmpfs", target, _READ_ONLY, "tmpfs", "mode=0")
            return
        elif not self._overlay(path, target):
            if below and (self._is_on_the_way(path) or len(os.listdir(path)) <= _FEW_ENTRIES):
                self._rebuild(path, target)
                return
            _bind_read_only(path, target)
        for mount in below:
            if not any(other != mount and is_within(mount, other) for other in below):
                self._cover(mount)

    def _overlay(self, path: str, target: str) -> bool:
        upper, work = self._kept(path, "upper"), self._kept(path, "work")
        if not os.path.exists(upper):
            _make_like(path, upper)
            # The kernel cannot copy a folder of another user, as those above one's own often are.
            for place in (Path(place) for place in self._places if is_within(place, path)):
                for folder in map(str, reversed([place, *place.parents])):
                    copy = os.path.join(upper, os.path.relpath(folder, path))
                    if is_within(folder, path) and os.path.isdir(folder):
                        _make_like(folder, copy)
        os.mkdir(work)
        try:
            _mount_overlay(path, upper, work, target, self._options)
        except OSError:
            return False
        return True

    def _rebuild(self, path: str, target: str) -> None:
        """In a user namespace a folder with mounts below takes no overlay, but its entries do."""
        names, copy = os.listdir(path), self._kept(path, "upper") + "-rebuilt"
        if len(names) > _MOST_ENTRIES:
            raise OSError(errno.ENOTSUP, f"{path} has a mount below it, and too many entries")
        is_new = not os.path.exists(copy)
        _make_like(path, copy)
        _mount(copy, target, _BIND)
        for name in names:
            entry, stand_in = os.path.join(path, name), f"{copy}/{name}"
            with contextlib.suppress(FileNotFoundError):  # It has gone meanwhile.
                if os.path.islink(entry) or _is_small_file(entry):
                    if is_new:
                        _copy(entry, stand_in)
                    continue
                is_folder = os.path.isdir(entry)
                is_closed = not os.access(entry, os.X_OK if is_folder else os.R_OK)
                if is_new:
                    os.mkdir(stand_in, 0) if is_folder else Path(stand_in).touch(0)
                if is_closed or not os.path.exists(stand_in):
                    continue
                # An overlay costs much more than a bind, and others' folders are mostly just read.
                is_wanted = os.access(entry, os.W_OK) or self._is_on_the_way(entry)
                has_mounts = any(is_within(mount, entry) for mount in self._plan.mounts)
                if is_wanted or has_mounts or len(names) <= _FEW_ENTRIES:
                    self._cover(entry)
                else:
                    _bind_read_only(entry, self._root + entry)

    def _is_on_the_way(self, path: str) -> bool:
        return any(is_within(place, path) for place in self._places)

    def _cover_file(self, path: str, target: str) -> None:
        if not _is_small_file(path):
            _bind_read_only(path, target)
            return
        if not os.path.exists(copy := self._kept(path, "upper")):
            _copy(path, copy)
        _mount(copy, target, _BIND)

    def _kept(self, path: str, half: str) -> str:
        return f"{self._layer}/{half}/{hashlib.sha256(os.fsencode(path)).hexdigest()[:16]}"


def _make_like(folder: str, copy: str) -> None:
    if not os.path.exists(copy):
        os.mkdir(copy)
        _copy_attributes(folder, copy)
        # We may own the copy and not the folder, so the owner's bits say what we could do there.
        allowed = sum(bit << 6 for bit in (os.R_OK, os.W_OK, os.X_OK) if os.access(folder, bit))
        os.chmod(copy, os.stat(folder).st_mode & ~stat.S_IRWXU | allowed)


def _is_small_file(path: str) -> bool:
    is_readable = os.path.isfile(path) and os.access(path, os.R_OK)
    return is_readable and os.path.getsize(path) <= _MOST_COPIED_BYTES


def _is_read_only(path: str) -> bool:
    return bool(os.statvfs(path).f_flag & os.ST_RDONLY)


def _bind_read_only(path: str, target: str) -> None:
    """The mounts below it come along as they are."""
    _mount(path, target, _BIND | _RECURSIVE)
    _mount("", target, _REMOUNT | _BIND | _READ_ONLY | os.statvfs(path).f_flag & _LOCKED_FLAGS)


def _mount_overlay(lower: str, upper: str, work: str, target: str, options: str) -> None:
    lower, upper, work = (re.sub(r"[\\,:]", r"\\\g<0>", path) for path in (lower, upper, work))
    folders = f"lowerdir={lower},upperdir={upper},workdir={work}"
    _mount("overlay", target, kind="overlay", options=f"{folders},{options}")


def _mount(source: str, target: str, flags: int = 0, kind: str = "", options: str = "") -> None:
    call("mount", source, target, kind, flags, options)
