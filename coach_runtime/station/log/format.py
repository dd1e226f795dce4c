"""The tables of `log.sqlite`, and the migration from each version of them to the next."""

import sqlite3
from pathlib import Path

from coach_runtime.errors import NewerFormat

FILE_NAME = "log.sqlite"

_TO_VERSION_1 = (
    """CREATE TABLE IF NOT EXISTS parts (
        id INTEGER PRIMARY KEY, time TEXT NOT NULL, part_id TEXT, image_sha256 TEXT,
        verdict TEXT NOT NULL, score REAL, label TEXT, reason TEXT, model_version INTEGER,
        model_sha256 TEXT, milliseconds REAL, file TEXT, file_stamp TEXT, UNIQUE (file, file_stamp)
    )""",
    "CREATE INDEX IF NOT EXISTS by_part_id ON parts (part_id)",
    "CREATE INDEX IF NOT EXISTS by_image ON parts (image_sha256)",
    """CREATE TABLE IF NOT EXISTS images (
        stop INTEGER PRIMARY KEY, start INTEGER NOT NULL,
        part INTEGER NOT NULL UNIQUE, name TEXT NOT NULL
    )""",
    "CREATE TABLE IF NOT EXISTS models (sha256 TEXT PRIMARY KEY, facts TEXT NOT NULL)",
    """CREATE TABLE IF NOT EXISTS drift (
        id INTEGER PRIMARY KEY, time TEXT NOT NULL, model_version INTEGER, images INTEGER NOT NULL,
        drifted INTEGER NOT NULL, score REAL, message TEXT NOT NULL
    )""",
)
_IMAGE_RULES = (
    "CREATE INDEX by_kind ON kept_images (kind, part)",
    """CREATE TRIGGER image_added AFTER INSERT ON kept_images BEGIN
        UPDATE kept_bytes SET bytes = bytes + NEW.bytes WHERE kind = NEW.kind;
        UPDATE last_part SET id = NEW.part WHERE id < NEW.part;
    END""",
    """CREATE TRIGGER image_removed AFTER DELETE ON kept_images BEGIN
        UPDATE kept_bytes SET bytes = bytes - OLD.bytes WHERE kind = OLD.kind;
    END""",
)
# `parts` is not rebuilt with AUTOINCREMENT, which would copy gigabytes and drop users' own indexes.
# `last_part` counts in its place.
_TO_VERSION_2 = (
    "ALTER TABLE parts ADD COLUMN result TEXT",
    "ALTER TABLE parts ADD COLUMN pixel_hash TEXT",
    """CREATE TABLE kept_images (
        part INTEGER PRIMARY KEY, name TEXT NOT NULL, kind TEXT NOT NULL, bytes INTEGER NOT NULL
    )""",
    "CREATE TABLE kept_bytes (kind TEXT PRIMARY KEY, bytes INTEGER NOT NULL)",
    "INSERT INTO kept_bytes VALUES ('recent', 0), ('ok', 0), ('error', 0), ('nok', 0)",
    "CREATE TABLE last_part (id INTEGER NOT NULL)",
    "INSERT INTO last_part SELECT IFNULL(MAX(id), 0) FROM parts",
    """CREATE TRIGGER part_added AFTER INSERT ON parts BEGIN
        UPDATE last_part SET id = NEW.id WHERE id < NEW.id;
    END""",
    *_IMAGE_RULES,
    """INSERT INTO kept_images SELECT part, name, CASE
        WHEN name LIKE '%-ok.%' THEN 'ok' WHEN name LIKE '%-nok.%' THEN 'nok' ELSE 'error'
    END, stop - start FROM images""",
    "DROP TABLE images",
    # The last that was judged under each watched path. It outlasts that part's row.
    """CREATE TABLE watched_files (
        file TEXT PRIMARY KEY, stamp TEXT NOT NULL, sha256 TEXT NOT NULL, part INTEGER NOT NULL
    )""",
    "CREATE INDEX by_part ON watched_files (part)",
    """INSERT INTO watched_files SELECT file, file_stamp, IFNULL(image_sha256, ''), MAX(id)
        FROM parts WHERE file IS NOT NULL AND file_stamp IS NOT NULL GROUP BY file""",
)
_TO_VERSION_3 = (
    *(f"ALTER TABLE parts ADD COLUMN {one}" for one in ("job INTEGER", "lot TEXT", "view TEXT")),
    *(f"ALTER TABLE parts ADD COLUMN {one}" for one in ("acknowledged TEXT", "key TEXT")),
    "CREATE UNIQUE INDEX by_key ON parts (key) WHERE key IS NOT NULL",
    "ALTER TABLE drift ADD COLUMN model TEXT",
    """CREATE TABLE views (
        part INTEGER NOT NULL, view TEXT NOT NULL, verdict TEXT NOT NULL, score REAL, label TEXT,
        reason TEXT, result TEXT, image_sha256 TEXT, model_version INTEGER, model_sha256 TEXT,
        UNIQUE (part, view)
    )""",
    "CREATE INDEX by_view_image ON views (image_sha256)",
    """CREATE TRIGGER part_removed AFTER DELETE ON parts BEGIN
        DELETE FROM views WHERE part = OLD.id;
    END""",
    # A part may now have an image for each view.
    "ALTER TABLE kept_images RENAME TO single_images",
    """CREATE TABLE kept_images (
        part INTEGER NOT NULL, name TEXT NOT NULL, kind TEXT NOT NULL, bytes INTEGER NOT NULL,
        view TEXT NOT NULL, PRIMARY KEY (part, view)
    )""",
    "INSERT INTO kept_images SELECT *, '' FROM single_images",
    "DROP TABLE single_images",
    *_IMAGE_RULES,
)
_COUNTS = """CREATE {} TABLE counts (
    minute TEXT NOT NULL, job INTEGER NOT NULL, lot TEXT NOT NULL, verdict TEXT NOT NULL,
    label TEXT NOT NULL, purpose TEXT NOT NULL, parts INTEGER NOT NULL,
    first INTEGER NOT NULL, last INTEGER NOT NULL,
    PRIMARY KEY (minute, job, lot, verdict, label, purpose)
) WITHOUT ROWID"""
_EVENTS = """CREATE {} TABLE events (
    id INTEGER PRIMARY KEY, key TEXT UNIQUE, time TEXT NOT NULL, kind TEXT NOT NULL,
    topic TEXT NOT NULL, message TEXT NOT NULL, ended TEXT, acknowledged TEXT, user TEXT
)"""
COUNT_COLUMNS = "minute, job, lot, verdict, label, purpose"
# Serial numbers are padded with zeros, so most have the trigram 000. For each longer run of zeros
# in an id, `part_ids` gets a trigram of its own.
ZERO_RUNS = {"0" * length: f"~~{chr(ord('a') + length)}" for length in range(4, 20)}
INDEXED_ID = "part_id" + "".join(
    f" || CASE WHEN instr(part_id, '{run}') THEN '{mark}' ELSE '' END"
    for run, mark in ZERO_RUNS.items()
)


def count_key(row: str) -> str:
    """Return the SQL for the COUNT_COLUMNS that a row of `parts` is counted under."""
    return (
        f"substr({row}.time, 1, 16), IFNULL({row}.job, 0), IFNULL({row}.lot, ''), {row}.verdict, "
        f"IFNULL({row}.label, ''), IFNULL({row}.purpose, '')"
    )


_COUNT_NEW = f"""INSERT INTO counts VALUES ({count_key("NEW")}, 1, NEW.id, NEW.id)
    ON CONFLICT ({COUNT_COLUMNS}) DO UPDATE
    SET parts = parts + 1, first = MIN(first, NEW.id), last = MAX(last, NEW.id);"""
# The counts, changes of model and drift alarms of the rows from before version 4.
_FROM_EARLIER_ROWS = (
    f"""INSERT INTO counts SELECT {count_key("parts")}, COUNT(*), MIN(id), MAX(id) FROM parts
        GROUP BY 1, 2, 3, 4, 5, 6""",
    """INSERT INTO events (time, kind, topic, message)
        SELECT time, 'model', json_extract(facts, '$.name'), json_extract(facts, '$.name')
            || IFNULL(', version ' || model_version, '') || ', hash ' || substr(sha256, 1, 12)
        FROM (
            SELECT time, model_version, model_sha256, LAG(model_sha256) OVER (ORDER BY id) AS before
            FROM parts WHERE job IS NULL AND model_sha256 IS NOT NULL
        ) JOIN models ON sha256 = model_sha256
        WHERE before IS NOT sha256 AND json_extract(facts, '$.name') IS NOT NULL""",
    """INSERT INTO events (time, kind, topic, message, ended)
        SELECT time, 'alarm', 'drift', message, IFNULL((
            SELECT later.time FROM drift AS later WHERE later.id > windows.id AND NOT later.drifted
            AND later.model IS windows.model ORDER BY later.id LIMIT 1
        ), (SELECT MAX(time) FROM drift))
        FROM (SELECT *, LAG(drifted, 1, 0) OVER (PARTITION BY model ORDER BY id) AS was FROM drift)
        AS windows WHERE drifted AND NOT was""",
)
_TO_VERSION_4 = (
    "ALTER TABLE parts ADD COLUMN purpose TEXT",
    # Each minute's parts, with the range of their ids. Reports add these up, and searches find
    # their rows through them, so `parts` needs no further index for either.
    _COUNTS.format(""),
    _EVENTS.format(""),
    *_FROM_EARLIER_ROWS,
    "CREATE INDEX by_lot ON counts (lot, minute) WHERE lot != ''",
    "CREATE INDEX by_event_time ON events (time)",
    f"CREATE TRIGGER part_counted AFTER INSERT ON parts BEGIN {_COUNT_NEW} END",
    f"""CREATE TRIGGER part_changed AFTER UPDATE OF time, verdict, label ON parts
        WHEN ({count_key("OLD")}) != ({count_key("NEW")}) BEGIN
        UPDATE counts SET parts = parts - 1 WHERE ({COUNT_COLUMNS}) = ({count_key("OLD")});
        {_COUNT_NEW}
    END""",
    """CREATE VIRTUAL TABLE part_ids USING fts5 (
        part_id, content = '', tokenize = trigram, detail = none, columnsize = 0
    )""",
    # Up to `indexed`, ids are in `part_ids`. Below `thinned`, only so many `rejects` are left.
    "CREATE TABLE upkeep (indexed INTEGER, thinned INTEGER, rejects INTEGER)",
    "INSERT INTO upkeep VALUES (0, 0, 0)",
    "CREATE TABLE settings (name TEXT PRIMARY KEY, value TEXT NOT NULL) WITHOUT ROWID",
    """CREATE TABLE shadow_counts (
        candidate TEXT, live TEXT, live_verdict TEXT, verdict TEXT, parts INTEGER, time TEXT,
        run TEXT, PRIMARY KEY (candidate, live, live_verdict, verdict)
    ) WITHOUT ROWID""",
    """CREATE TABLE disagreements (
        part INTEGER, view TEXT, candidate TEXT, live_verdict TEXT, verdict TEXT, reason TEXT,
        PRIMARY KEY (part, view)
    ) WITHOUT ROWID""",
    """CREATE TRIGGER disagreement_removed AFTER DELETE ON parts BEGIN
        DELETE FROM disagreements WHERE part = OLD.id;
    END""",
)
_MIGRATIONS = (_TO_VERSION_1, _TO_VERSION_2, _TO_VERSION_3, _TO_VERSION_4)
FORMAT_VERSION = len(_MIGRATIONS)

# What a reader, which never migrates a log, puts in front of the tables of each earlier version.
_AS_VERSION_4 = ("CREATE TEMP VIEW upkeep AS SELECT 0 AS thinned",)
_AS_VERSION_3 = (
    "CREATE TEMP VIEW parts AS SELECT *, NULL AS job, NULL AS lot, NULL AS purpose FROM main.parts",
    "CREATE TEMP VIEW drift AS SELECT *, NULL AS model FROM main.drift",
    "CREATE TEMP TABLE views (part, view, image_sha256, model_sha256)",
    *_AS_VERSION_4,
)
STAND_INS = {
    1: (
        "CREATE TEMP VIEW kept_images AS SELECT part, name, '' AS kind, '' AS view FROM images",
        *_AS_VERSION_3,
    ),
    2: (
        "CREATE TEMP VIEW kept_images AS SELECT *, '' AS view FROM main.kept_images",
        *_AS_VERSION_3,
    ),
    3: ("CREATE TEMP VIEW parts AS SELECT *, NULL AS purpose FROM main.parts", *_AS_VERSION_4),
}
# These read every row, so only a report asks for them.
STAND_IN_COUNTS = (_COUNTS.format("TEMP"), _EVENTS.format("TEMP"), *_FROM_EARLIER_ROWS)


def read_version(database: sqlite3.Connection, path: Path) -> int:
    """Return the format version, which is 0 for an empty log. Raise NewerFormat for a later one."""
    version: int = database.execute("PRAGMA user_version").fetchone()[0]
    if version > FORMAT_VERSION:
        raise NewerFormat(path, version, FORMAT_VERSION)
    return version


def migrate(database: sqlite3.Connection) -> None:
    """Bring the log to the newest version, inside the caller's transaction."""
    (version,) = database.execute("PRAGMA user_version").fetchone()
    if version == 1:
        version = 0  # The first logs have no `drift`, and that step adds only what is missing.
    for statements in _MIGRATIONS[version:]:
        for statement in statements:
            database.execute(statement)
    database.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
