"""`hf:OWNER/NAME[@REVISION][/FILE]`: models on the Hugging Face hub."""

from .repository import PREFIX, Located, fetch, headers_only

__all__ = ["PREFIX", "Located", "fetch", "headers_only"]
