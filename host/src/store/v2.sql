-- Set for an id that its client made up. The reply goes once that client has it, and the row at this time.
ALTER TABLE actions ADD COLUMN expires_ms INTEGER;

-- When its cell last started.
ALTER TABLE workspaces ADD COLUMN used_ms INTEGER NOT NULL DEFAULT 0;
UPDATE workspaces SET used_ms = unixepoch() * 1000;

ALTER TABLE destroyed ADD COLUMN time_ms INTEGER NOT NULL DEFAULT 0;
UPDATE destroyed SET time_ms = unixepoch() * 1000;

ALTER TABLE branches ADD COLUMN restrictions TEXT NOT NULL DEFAULT '{}'; -- JSON

-- When what has expired was last swept away.
ALTER TABLE host ADD COLUMN swept_ms INTEGER NOT NULL DEFAULT 0;
