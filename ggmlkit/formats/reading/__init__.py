"""What all readers share: opening files, binary headers, JSON and text."""
