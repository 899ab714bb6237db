"""How the hub behaves."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal


@dataclass(slots=True)  # Slots turn a misspelt setting into an error.
class Settings:
    """Read at each request, so a test may change any but `tls` while the hub runs."""

    xet: bool = True  # False: the token endpoints answer 404.
    shards_v2: bool = True
    xorb_grants: bool = True
    direct_xorbs: bool = True  # False: the POST of a whole xorb answers 404.
    git_hash: Literal["sha1", "sha256"] = "sha1"  # Of the repositories that are created from now on.
    commit_timeout_files: int | None = None  # A commit of more files gets 504, without effect.
    login_lifetime_s: int = 30 * 86400
    multipart: bool = True  # False: basic LFS only.
    part_bytes: int = 16_000_000  # Larger files go by multipart.
    url_lifetime_s: int = 86400
    xet_token_lifetime_s: int = 900
    page_size: int = 1000
    ranges: bool = True  # False: downloads of files ignore Range.
    quota_bytes: int | None = None  # For the large files of all repositories, committed or not.
    paid_plan: bool = False  # Of the user, and of the organisation "org".
    discard: bool = False  # Keep only hashes and sizes of uploaded large files.
    tls: tuple[str | Path, str | Path] | None = None  # Certificate and key.

    # The network. Rates are in bytes a second.
    connection_rate: float | None = None
    total_rate: float | None = None
    # Divides connection_rate, or else total_rate, for the first connection that carries bulk data.
    slow_connection_factor: float | None = None
    failure_share: float = 0.0
    seed: int = 0

    # What only the real Hub could settle. A client has to survive every answer.
    urls_survive_restart: bool = True  # False: Hub.client_restarted() voids the multipart URLs.
    batch_gives_new_upload_id: bool = True
    batch_cancels_earlier_upload: bool = False
    completion_repeatable: bool = False
    completion_error_in_200: bool = False  # The first completion of each upload fails in this way.
    etag_is_md5: bool = False
    lfs_max_bytes: int | None = None
    xorb_head: Literal["all", "referenced", "unsupported"] = "all"
    checks_sha256: bool = True  # False: a wrong digest is accepted, though still a violation.
    commits_per_hour: int | None = None
    grants_find_unreferenced: bool = True  # False: a xorb that no shard names is granted again.
    shard_refusal: str | None = None  # Takes the place of the words about a missing xorb.
    honours_private: bool = True  # False: every new repository is public.
