"""What git knows of the code that a run trains with."""

import os
import re
import subprocess
from pathlib import Path

from onward.secrets.recognition import verdict_on
from onward.secrets.redaction import redact

_CREDENTIALS = re.compile(
    r"\.env.*|.*\.(env|pem|key|p12|pfx|keytab|tfvars|secrets?)|[._](netrc|npmrc|pypirc|pgpass|s3cfg|boto)"
    r"|id_(rsa|dsa|ecdsa|ed25519)|rclone\.conf|kubeconfig"
)
_FILE_HEADER = re.compile(r"^(?=diff --git )", re.MULTILINE)
_CODE = re.compile(r".*\.(pyi?|ipynb|md|rst|c|cc|cpp|cu|h|js|ts|rs|go|java)\"?$", re.MULTILINE)


def git_output(directory: Path, *arguments: str) -> bytes | None:
    command = ["git", "--no-optional-locks", "-C", str(directory), *arguments]
    try:
        return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=10, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return None


def uncommitted_changes(directory: Path, secret_file: str | None = None) -> bytes:
    """A patch for the checkout that holds `directory`, without files of credentials, and without secrets in others."""
    top = git_output(directory, "rev-parse", "--show-toplevel")
    if top is None:
        return b""
    root = Path(os.fsdecode(top.removesuffix(b"\n")))
    # A text conversion may be what decrypts a file.
    diff = ("diff", "--no-ext-diff", "--no-textconv", "--no-renames", "--no-color", "HEAD")
    listing = git_output(root, *diff, "--name-only", "-z")
    if not listing:
        return b""
    names = os.fsdecode(listing).split("\0")[:-1]
    withheld = [name for name in names if _holds_secrets(root, Path(name), secret_file)]
    patch = git_output(root, *diff, "--", ".", *(f":(exclude,literal){name}" for name in withheld)) or b""
    notes = [f"Left out, as it may hold secrets: {name!r}\n" for name in withheld]
    files = _FILE_HEADER.split(patch.decode(errors="surrogateescape"))
    redacted = [redact(each, settings=not _CODE.match(each)) for each in files]
    return "".join(notes + redacted).encode(errors="surrogateescape")


def _holds_secrets(root: Path, path: Path, secret_file: str | None) -> bool:
    if _CREDENTIALS.fullmatch(path.name.lower()) or (secret_file and path.name == Path(secret_file).name):
        return True
    if any(re.search(r"(?<![a-z])(secrets?|credentials)(?![a-z])", part.lower()) for part in path.parts):
        return True
    if path.suffix != ".py" and verdict_on(path.stem) in ("password", "secret"):
        return True
    return _is_private(root / path) and not _is_private(root / ".git")  # Or else all that this user makes is.


def _is_private(path: Path) -> bool:
    try:
        return not path.stat().st_mode & 0o044
    except OSError:
        return False
