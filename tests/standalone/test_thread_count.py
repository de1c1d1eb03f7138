"""How many threads a built library takes, in control groups and on a Windows that the tests make up."""

import ctypes
import os
import random
import sys
from pathlib import Path

import pytest

from fusewright.standalone.linker import RUNTIME, zig_cc
from fusewright.standalone.platforms import find_platform

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it runs C that is written for Linux")
NO_QUOTA = 2**63 - 1
UNIFIED = "30 20 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate"


def library_of(name, folder, *options):
    zig_cc(find_platform(None), "-O1", "-shared", *options, RUNTIME / f"{name}.c", "-o", "part.so", folder=folder)
    return ctypes.CDLL(str(folder / "part.so"))


@pytest.fixture(scope="module")
def quota_in(tmp_path_factory):
    """The quota of a process that sees these files. None leaves one out."""
    function = library_of("cgroup", tmp_path_factory.mktemp("cgroup"), "-Wall", "-Wextra", "-Werror").fw_cpu_quota
    function.restype = ctypes.c_long

    def quota(groups, mounts, files):
        root = tmp_path_factory.mktemp("root")
        for name, text in ({"proc/self/cgroup": groups, "proc/self/mountinfo": mounts} | files).items():
            if text is not None:
                (root / name).parent.mkdir(parents=True, exist_ok=True)
                (root / name).write_text(f"{text}\n")
        return function(os.fsencode(root))

    return quota


def v1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": 100_000}


def v2(folder, quota):
    return {f"{folder}/cpu.max": f"{'max' if quota < 0 else quota} 100000"}


CASES = {
    "no-quota": ("0::/", UNIFIED, v2("sys/fs/cgroup", -1), NO_QUOTA),
    "own-namespace": ("0::/", UNIFIED, v2("sys/fs/cgroup", 150_000), 2),
    "part-of-one-cpu": ("0::/", UNIFIED, v2("sys/fs/cgroup", 1000), 1),
    "no-proc": (None, None, v2("sys/fs/cgroup", 300_000), 3),
    "no-list-of-mounts": ("4:cpu:/a", None, v1("sys/fs/cgroup/cpu/a", 300_000), 3),
    "sibling": ("0::/a", UNIFIED, v2("sys/fs/cgroup/a", 400_000) | v2("sys/fs/cgroup/b", 100_000), 4),
    "outside-the-namespace": ("0::/../a", UNIFIED, v2("sys/fs/cgroup", 100_000) | v2("sys/fs/a", 100_000), NO_QUOTA),
    "mount-of-a-namesake": ("0::/ab", "1 1 0:1 /a /m rw - cgroup2 none rw", v2("m", 1) | v2("mb", 1), NO_QUOTA),
    "hybrid": (
        "5:cpuset:/other\n4:cpu,cpuacct:/docker/a:b\n0::/",
        "1 1 0:1 / /set rw - cgroup cgroup rw,cpuset\n2 1 0:2 /docker/a:b /time rw - cgroup cgroup rw,cpu,cpuacct",
        v1("time", 200_000) | v1("set", 100_000) | v1("time/other", 100_000),
        2,
    ),
    "rubbish": (
        "\n0\n::\n0::/" + "a" * 9000,
        " - \n - cgroup2\n1 - cgroup2 a b",
        {"sys/fs/cgroup/cpu.max": "7 0"},
        NO_QUOTA,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_the_quota_is_that_of_the_groups_that_hold_the_process(case, quota_in):
    *files, wanted = CASES[case]
    assert quota_in(*files) == wanted


@pytest.mark.parametrize("version", [v1, v2])
def test_the_least_quota_of_all_ancestors_counts_wherever_they_are_mounted(version, quota_in):
    draw = random.Random(0)
    for _ in range(60):
        names = [draw.choice(["a", "pods.slice", "b c"]) for _ in range(draw.randint(0, 4))]
        hidden, point = draw.randint(0, len(names)), draw.choice(["mnt/my groups", "groups"])
        quotas = {
            "/".join([point, *names[hidden:depth]]): draw.choice([-1, draw.randint(1000, 900_000)])
            for depth in range(hidden, len(names) + 1)
        }
        files = {name: text for folder, quota in quotas.items() for name, text in version(folder, quota).items()}
        paths = " ".join(f"/{each}".replace(" ", r"\040") for each in ("/".join(names[:hidden]), point))
        hierarchy, kind = (
            ("3:cpuacct,cpu", "cgroup none rw,cpuacct,cpu") if version is v1 else ("0:", "cgroup2 none rw")
        )
        wanted = min((-(-each // 100_000) for each in quotas.values() if each > 0), default=NO_QUOTA)
        assert quota_in(f"{hierarchy}:/{'/'.join(names)}", f"9 1 0:9 {paths} rw master:2 - {kind}", files) == wanted


@pytest.fixture(scope="module")
def windows(tmp_path_factory):
    """Gives the code for Windows a machine of three groups, each of 20 cores."""
    headers = Path(__file__).with_name("fake_windows")
    library = library_of("processor_groups", tmp_path_factory.mktemp("windows"), "-D_WIN32", "-I", headers)

    def described(**facts):
        for name, value in {"group_count": 3, "cores_per_group": 20, **facts}.items():
            ctypes.c_int64.in_dll(library, name).value = value
        return library

    return described


@pytest.mark.parametrize(
    ("groups", "mask", "cores"),
    [
        pytest.param(0b010, 2**40 - 1, 20, id="one-group"),
        pytest.param(0b100, 0b11_01_00_11, 3, id="part-of-one-group"),
        pytest.param(0, 0xFF, 4, id="wine-does-not-tell-the-groups"),
        pytest.param(0b101, 0, 40, id="two-groups-and-so-no-mask"),
        pytest.param(0b111, 2**40 - 1, 60, id="windows-11-gives-the-first-groups-mask"),
    ],
)
def test_windows_counts_the_cores_of_each_group_of_the_process(groups, mask, cores, windows):
    assert windows(process_groups=groups, process_mask=mask).fw_core_count() == cores


def test_windows_deals_threads_out_only_if_the_process_spans_groups(windows):
    def place(library, number):
        mask_and_group = (ctypes.c_int64 * 2)()
        library.fw_place_thread(mask_and_group, number)
        return tuple(mask_and_group)

    library, whole = windows(process_groups=0b101, process_mask=0, caller_group=2), 2**40 - 1
    assert [place(library, number) for number in range(1, 41)] == [(whole, 2)] * 19 + [(whole, 0)] * 20 + [(whole, 2)]
    assert place(windows(process_groups=0b100, process_mask=0b1111, caller_group=2), 5) == (0, 0)
