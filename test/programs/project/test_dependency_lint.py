"""Plants violations in a small project, and checks that .ci/dependencies.py reports exactly those."""

import pytest
from dependencies import find_errors

PROJECT = {
    "core/CMakeLists.txt": "zrun_add_folder(core SOURCES text.cpp PUBLIC fmt::fmt)",
    "compute/CMakeLists.txt": "zrun_add_folder(compute OWN_HEADERS\n  USES core\n  PRIVATE hwy::hwy)",
    "comm/CMakeLists.txt": "zrun_add_folder(comm\n  USES core # Not data (yet).\n    compute proto)",
    "data/CMakeLists.txt": "zrun_add_folder(data USES core SOURCES rows.cpp)",
    "data/chat/CMakeLists.txt": "target_sources(zrun_data PRIVATE chat.cpp)",
    "runtime/config/CMakeLists.txt": "zrun_add_folder(config USES core data)",
    "runtime/session/CMakeLists.txt": "zrun_add_folder(session USES core compute comm config)",
    "runtime/train/CMakeLists.txt": "zrun_add_folder(train USES config session)",
    "runtime/api/CMakeLists.txt": "zrun_add_folder(api USES session)",
    "cli/CMakeLists.txt": "zrun_add_folder(cli USES core)\nzrun_add_folder(commands USES cli train)",
    "core/text.h": "#include <zrun/error.h>",
    "proto/control.proto": "",
    "compute/device.h": '#include "core/text.h"',
    "compute/cuda/native.h": "#include <cuda_runtime_api.h>",
    "comm/job.h": '#include "proto/control.pb.h"\n#include <mpi.h>',
    # Only runtime/ must be free of cycles between sub-folders.
    "data/rows.h": '#include "data/chat/chat.h"',
    "data/chat/chat.h": "",
    "data/chat/chat.cpp": '#include "data/rows.h"',
    "runtime/config/config.h": '#include "data/chat/chat.h"',
    "runtime/session/session.h": '#include "runtime/session/inputs/model.h"',
    "runtime/session/session.cpp": '#include "runtime/session/inputs/model.h"\n#include "session.h"',
    "runtime/session/replica.h": "",
    "runtime/session/inputs/model.h": '#include "runtime/session/hardware/gpu.h"',
    "runtime/session/inputs/model.cpp": '#include "../hardware/gpu.h"',
    "runtime/session/hardware/gpu.h": '#include "runtime/config/config.h"',
    "runtime/train/trainer.h": '#include "runtime/session/session.h"',
    "cli/console.h": '#include "core/text.h"',
    "cli/plan/plan.cpp": '#include "runtime/train/trainer.h"\n#include "cli/console.h"',
    "python/module.cpp": '#include "compute/device.h"',
    "include/zrun/error.h": "#include <stdexcept>",
    "test/any.h": '#include "runtime/train/trainer.h"\n#include <nccl.h>',
}
# A file, its second line, and a part of the one error that must be reported.
PLANTED = [
    ("core/new.h", '#include "data/rows.h"', "core/new.h:2: data/rows.h belongs to data/"),
    ("data/new.h", '#include "../compute/device.h"', "belongs to compute/"),
    ("data/chat/new.h", " #  include <runtime/train/trainer.h>", "belongs to runtime/train/"),
    ("data/new.h", '#include "proto/control.pb.h"', "belongs to proto/"),
    ("data/new.h", '#include "test/any.h"', "belongs to test/"),
    ("comm/new.h", '#include "data/rows.h"', "USES in comm/CMakeLists.txt"),
    ("cli/new.cpp", '#include "data/rows.h"', "USES in cli/CMakeLists.txt"),
    ("python/new.cpp", '#include "cli/console.h"', "belongs to cli/"),
    ("runtime/config/new.h", '#include "runtime/session/replica.h"', "belongs to runtime/session/"),
    ("runtime/session/inputs/new.h", '#include "runtime/train/trainer.h"', "USES in runtime/session/"),
    ("runtime/api/new.h", '#include "runtime/train/trainer.h"', "USES in runtime/api/"),
    ("runtime/new.h", "", "in no library"),
    ("extra/new.cpp", "", "in no library"),
    ("runtime/session/hardware/new.h", '#include "../inputs/model.h"', "new.h:2: ../inputs/model.h closes"),
    # The files directly in a library's folder count as one sub-folder.
    ("runtime/session/inputs/new.h", '#include "../replica.h"', "new.h:2: ../replica.h closes"),
    (
        "runtime/session/hardware/new.h",
        '#include "../replica.h"',
        "session/inputs -> runtime/session/hardware",
    ),
    ("core/CMakeLists.txt", "zrun_add_folder(core USES comm)", "the USES lists form the cycle"),
    ("data/CMakeLists.txt", "zrun_add_folder(data USES ${lower})", "USES lists '${lower}'"),
    ("include/zrun/new.h", '#include "core/text.h"', "neither a public"),
    ("include/zrun/new.h", "#include <fmt/format.h>", "neither a public"),
    ("include/zrun/new.h", "#include <unistd.h>", "neither a public"),
    ("runtime/session/new.h", '#include "compute/cuda/native.h"', "brings in CUDA"),
    ("compute/new.h", "#include <cuda_bf16.h>", "brings in CUDA"),
    ("comm/new.h", "#include <cublasLt.h>", "brings in cuBLASLt"),
    ("compute/cuda/new.h", "#include <nccl.h>", "brings in NCCL"),
    ("runtime/train/new.h", '#include "mpi.h"', "brings in MPI"),
    ("compute/new.h", "#include <oneapi/dnnl/dnnl.hpp>", "brings in oneDNN"),
    ("core/new.h", "#include <hwy/highway.h>", "brings in Highway"),
    ("data/new.h", "#include <curl/curl.h>", "brings in curl"),
]


def test_a_project_that_follows_the_rules_has_no_errors():
    assert find_errors(PROJECT) == []


@pytest.mark.parametrize(("path", "line", "expected"), PLANTED)
def test_a_violation_is_reported_once(path, line, expected):
    [error] = find_errors(PROJECT | {path: f"\n{line}"})
    assert expected in error


def test_two_cycles_are_both_reported():
    planted = {
        "runtime/session/inputs/first.h": '#include "runtime/session/replica.h"',
        "runtime/session/hardware/second.h": '#include "runtime/session/inputs/model.h"',
    }
    assert {error.partition(":")[0] for error in find_errors(PROJECT | planted)} == set(planted)
