"""Fingerprints that are the same in every process and on every machine."""

import hashlib
import json

# `json.dumps` would make an encoder for each call, and there is a call for each input file.
_as_json = json.JSONEncoder(sort_keys=True).encode


def sha256(data: bytes | memoryview) -> str:
    return hashlib.sha256(data).hexdigest()


def digest(value: object) -> str:
    """Hash anything that JSON can hold."""
    return sha256(_as_json(value).encode())
