-- Decided branches may share a name, with each other and with one undecided branch.
CREATE TABLE new_branches (
    key          INTEGER PRIMARY KEY,
    base         INTEGER NOT NULL, -- a workspace's key
    name         TEXT NOT NULL,
    incarnation  TEXT NOT NULL,
    created_ms   INTEGER NOT NULL,
    state        INTEGER NOT NULL, -- execd.v1.BranchState
    deciding     TEXT NOT NULL,    -- JSON
    not_held     TEXT NOT NULL,    -- JSON
    restrictions TEXT NOT NULL,    -- JSON
    frozen       TEXT NOT NULL,    -- JSON
    behind       TEXT NOT NULL,
    has_work     INTEGER NOT NULL, -- its layers are on disk
    has_commit   INTEGER NOT NULL, -- its committer can take a commit back
    decision     INTEGER NOT NULL, -- orders a workspace's decisions
    bytes        INTEGER,          -- what it keeps on disk, once it is decided and measured
    forked_from  TEXT NOT NULL,
    own_limits   TEXT NOT NULL     -- JSON
);
INSERT INTO new_branches
    SELECT *, 'null', '', state IN (1, 2), state IN (3, 5), created_ms, NULL, '', '{}' FROM branches;
DROP TABLE branches;
ALTER TABLE new_branches RENAME TO branches;
CREATE INDEX branches_by_name ON branches (base, name);
-- With these, making a branch reads no other's row.
CREATE INDEX undecided_branches ON branches (base, name, state) WHERE state NOT IN (3, 4, 6);
CREATE INDEX deciding_branches ON branches (base) WHERE deciding != 'null';

-- In the order in which they were made.
CREATE TABLE frozen_layers (
    sequence INTEGER PRIMARY KEY,
    base     INTEGER NOT NULL, -- a workspace's key
    name     TEXT NOT NULL,
    kind     INTEGER NOT NULL, -- 0 for following branches, 1 pinned, 2 a fork's
    reusable INTEGER NOT NULL, -- the machine has not gone down since, so it is whole
    bytes    INTEGER,
    UNIQUE (base, name)
);
