"""What all writers share: the request, the planned files, and putting them in place."""
