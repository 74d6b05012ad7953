"""The names of the files in a run directory."""

MANIFEST_FILE = "rankrun.json"
EVENTS_FILE = "events.jsonl"
MEMORY_FILE = "memory.json"
DEBUG_LOG_FILE = "debug.log"
