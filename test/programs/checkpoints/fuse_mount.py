"""One host's mount of a shared folder, through the kernel's real FUSE client and its caches.

It speaks the protocol of linux/fuse.h itself, because Python's bindings for inodes need a compiler. As with
NFS, a node stays the same file or folder when another host renames it.
"""

import contextlib
import ctypes
import errno
import os
import struct
import threading

import pytest

LIBC = ctypes.CDLL(None, use_errno=True)
CACHE_SECONDS = 30
FLOCK_LOCKS, ATOMIC_TRUNCATE, BIG_WRITES, SETS_SIZE, DETACH = 1 << 10, 1 << 3, 1 << 5, 1 << 3, 2
OPERATIONS = {
    **{1: "lookup", 3: "getattr", 4: "setattr", 9: "mkdir", 10: "unlink", 11: "rmdir", 12: "rename"},
    **{14: "open", 15: "read", 16: "write", 17: "statfs", 18: "release", 20: "fsync", 25: "fsync"},
    **{26: "init", 27: "opendir", 28: "readdir", 29: "releasedir", 32: "lock", 33: "lock", 35: "create"},
}
UNANSWERED = {2, 36, 42}


def names(body):
    return body.split(b"\0")[:-1]


class CachingMount:
    """Remembers names and sizes for 30 s. Its flock reaches no other mount, or with `locks` off, fails."""

    def __init__(self, shared, place, locks=True):
        self.place, self.locks = place, locks
        self.nodes = {1: os.open(shared, os.O_PATH)}
        self.listings = {}

    def __enter__(self):
        self.place.mkdir(parents=True)
        try:
            self.device = os.open("/dev/fuse", os.O_RDWR)
        except OSError:
            pytest.skip("this machine has no FUSE")
        options = f"fd={self.device},rootmode=40000,user_id={os.getuid()},group_id={os.getgid()}"
        if LIBC.mount(b"zrun-test", bytes(self.place), b"fuse", 0, options.encode()) != 0:
            pytest.skip("this user may not mount a file system")
        threading.Thread(target=self.serve, daemon=True).start()
        return self

    def __exit__(self, *_):
        LIBC.umount2(bytes(self.place), DETACH)

    def serve(self):
        while True:
            try:
                request = os.read(self.device, 1 << 21)
            except FileNotFoundError:  # The request was interrupted.
                continue
            except OSError:  # The mount has gone.
                break
            _, code, number, node = struct.unpack_from("IIQQ", request)
            if code in UNANSWERED:
                continue
            try:
                error, answer = 0, getattr(self, OPERATIONS.get(code, "missing"))(node, request[40:]) or b""
            except OSError as failure:
                error, answer = failure.errno, b""
            with contextlib.suppress(FileNotFoundError):
                os.write(self.device, struct.pack("IiQ", 16 + len(answer), -error, number) + answer)
        for descriptor in (self.device, *self.nodes.values()):
            os.close(descriptor)

    def path(self, node):
        return f"/proc/self/fd/{self.nodes[node]}"

    def attributes(self, node):
        it = os.fstat(self.nodes[node])
        seconds, nanoseconds = zip(
            *(divmod(time, 10**9) for time in (it.st_atime_ns, it.st_mtime_ns, it.st_ctime_ns)), strict=True
        )
        figures = (it.st_ino, it.st_size, it.st_blocks, *seconds, *nanoseconds, it.st_mode, it.st_nlink)
        return struct.pack("6Q10I", *figures, it.st_uid, it.st_gid, 0, 4096, 0)

    def missing(self, node, body):
        raise OSError(errno.ENOSYS, "")

    def lock(self, node, body):
        raise OSError(errno.ENOLCK, "")

    def init(self, node, body):
        flags = ATOMIC_TRUNCATE | BIG_WRITES | (0 if self.locks else FLOCK_LOCKS)
        return struct.pack("4I2H2I36x", 7, 26, 1 << 17, flags, 16, 12, 1 << 17, 1)

    def lookup(self, node, body):
        descriptor = os.open(names(body)[0], os.O_PATH, dir_fd=self.nodes[node])
        child = os.fstat(descriptor).st_ino + 1
        if self.nodes.setdefault(child, descriptor) != descriptor:
            os.close(descriptor)
        return struct.pack("4Q2I", child, 0, CACHE_SECONDS, CACHE_SECONDS, 0, 0) + self.attributes(child)

    def getattr(self, node, body):
        return struct.pack("Q2I", CACHE_SECONDS, 0, 0) + self.attributes(node)

    def setattr(self, node, body):
        changes, _, _, size = struct.unpack_from("2I2Q", body)
        if changes & SETS_SIZE:
            os.truncate(self.path(node), size)
        return self.getattr(node, body)

    def mkdir(self, node, body):
        os.mkdir(names(body[8:])[0], dir_fd=self.nodes[node])
        return self.lookup(node, body[8:])

    def unlink(self, node, body):
        os.unlink(names(body)[0], dir_fd=self.nodes[node])

    def rmdir(self, node, body):
        os.rmdir(names(body)[0], dir_fd=self.nodes[node])

    def rename(self, node, body):
        [target] = struct.unpack_from("Q", body)
        os.rename(*names(body[8:]), src_dir_fd=self.nodes[node], dst_dir_fd=self.nodes[target])

    def create(self, node, body):
        [flags] = struct.unpack_from("I", body)
        os.close(os.open(names(body[16:])[0], flags, 0o644, dir_fd=self.nodes[node]))
        entry = self.lookup(node, body[16:])
        return entry + self.open(struct.unpack_from("Q", entry)[0], body)

    def open(self, node, body):
        [flags] = struct.unpack_from("I", body)
        return struct.pack("Q2I", os.open(self.path(node), flags & (os.O_ACCMODE | os.O_TRUNC)), 0, 0)

    def read(self, node, body):
        handle, offset, size = struct.unpack_from("2QI", body)
        return os.pread(handle, size, offset)

    def write(self, node, body):
        handle, offset = struct.unpack_from("2Q", body)
        return struct.pack("2I", os.pwrite(handle, body[40:], offset), 0)

    def fsync(self, node, body):
        pass

    def release(self, node, body):
        os.close(struct.unpack_from("Q", body)[0])

    def statfs(self, node, body):
        return bytes(80)

    def opendir(self, node, body):
        handle = max(self.listings, default=0) + 1
        self.listings[handle] = [os.fsencode(entry.name) for entry in os.scandir(self.path(node))]
        return struct.pack("Q2I", handle, 0, 0)

    def readdir(self, node, body):
        handle, offset = struct.unpack_from("2Q", body)
        entries = enumerate(self.listings[handle][offset : offset + 8], offset + 1)
        return b"".join(
            struct.pack("2Q2I", 1, after, len(name), 0) + name + bytes(-len(name) % 8)
            for after, name in entries
        )

    def releasedir(self, node, body):
        del self.listings[struct.unpack_from("Q", body)[0]]


class ObjectMount(CachingMount):
    """As s3fs: a file that is open for writing is a copy on this host, which a sync stores whole."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.copies = {}
        self.changed = set()

    def open(self, node, body):
        answer = super().open(node, body)
        if struct.unpack_from("I", body)[0] & os.O_ACCMODE != os.O_RDONLY:
            with open(self.path(node), "rb") as file:  # noqa: PTH123
                contents = bytearray(file.read())
            if node not in self.changed:
                self.copies[node] = contents
        return answer

    def write(self, node, body):
        offset, data, copy = struct.unpack_from("2Q", body)[1], body[40:], self.copies[node]
        copy.extend(bytes(max(offset + len(data) - len(copy), 0)))
        copy[offset : offset + len(data)] = data
        self.changed.add(node)
        return struct.pack("2I", len(data), 0)

    def fsync(self, node, body):
        if node in self.changed:
            self.changed.remove(node)
            with open(self.path(node), "r+b") as file:  # noqa: PTH123
                file.write(self.copies[node])
                file.truncate()
