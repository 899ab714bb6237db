"""Plants violations in a small project, so that a check which has gone blind fails the lint."""

from dependencies import find_faults

PAGE = """
| Folder | Job | Uses |
|---|---|---|
| `core/` | | |
| `proto/` | | |
| `compute/` | With `cpu/` | |
| `comm/` | | compute, proto |
| `data/` | | |
| `runtime/` | | all of the above |
| `cli/`, `python/` | | comm and below |
| `include/zrun/` | | |
"""
SOUND = {
    "core/text.h": "#include <zrun/error.h>",
    "proto/control.proto": "",
    "compute/device.h": '#include "core/text.h"',
    "compute/cuda/native.h": "#include <cuda_runtime_api.h>",
    "comm/job.h": '#include "proto/control.pb.h"\n#include <mpi.h>',
    "data/rows.h": "",
    "runtime/run.h": '#include "data/rows.h"',
    "python/module.cpp": '#include "compute/device.h"',
    "include/zrun/error.h": "#include <stdexcept>",
    "test/any.cpp": '#include "runtime/run.h"\n#include <nccl.h>',
}
# A file, its second line, and a part of the one fault that must be found.
PLANTED = [
    ("core/new.h", '#include "data/rows.h"', "core/new.h:2: data/rows.h is of data/"),
    ("data/new.h", '#include "../compute/device.h"', "is of compute/"),
    ("data/new.h", " #  include <runtime/run.h>", "is of runtime/"),
    ("data/new.h", '#include "proto/control.pb.h"', "is of proto/"),
    ("cli/new.cpp", '#include "data/rows.h"', "the row of cli/"),
    ("extra/new.cpp", "", "extra/ has no row"),
    ("include/zrun/new.h", '#include "core/text.h"', "neither public"),
    ("include/zrun/new.h", "#include <fmt/format.h>", "neither public"),
    ("include/zrun/new.h", "#include <unistd.h>", "neither public"),
    ("runtime/new.h", '#include "compute/cuda/native.h"', "brings in CUDA"),
    ("compute/new.h", "#include <cuda_bf16.h>", "brings in CUDA"),
    ("comm/new.h", "#include <cublasLt.h>", "brings in cuBLASLt"),
    ("compute/cuda/new.h", "#include <nccl.h>", "brings in NCCL"),
    ("runtime/new.h", '#include "mpi.h"', "brings in MPI"),
    ("compute/new.h", "#include <oneapi/dnnl/dnnl.hpp>", "brings in oneDNN"),
    ("core/new.h", "#include <hwy/highway.h>", "brings in Highway"),
    ("data/new.h", "#include <curl/curl.h>", "brings in curl"),
]


def failures() -> list[str]:
    cases = [(PAGE, SOUND | {path: f"\n{line}"}, wanted) for path, line, wanted in PLANTED]
    cases.append((PAGE.replace("compute, proto", "runtime"), SOUND, "uses 'runtime'"))
    cases.append((PAGE.replace("Uses", "Needs"), SOUND, "has no table"))
    failed = [f"{__file__}: a sound project got: {fault}" for fault in find_faults(PAGE, SOUND)]
    for page, sources, wanted in cases:
        found = find_faults(page, sources)
        if len(found) != 1 or wanted not in found[0]:
            failed.append(f"{__file__}: expected one fault with '{wanted}', not {found}")
    return failed
