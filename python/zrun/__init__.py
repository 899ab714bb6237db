"""ZeRO-sharded training (`zrun.torch`) and resumable uploads to the Hugging Face Hub."""

from zrun import _native
from zrun._reporting import Error
from zrun._upload import FileProgress, Progress, UploadResult, upload

__all__ = ["Error", "FileProgress", "Progress", "UploadResult", "upload"]
__version__: str = _native.version
