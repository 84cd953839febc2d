#!/bin/sh
# Usage, as root: store-v1.sh EXECCTL > store-v1.sql
#
# Made store-v1.sql, with an execctl whose store had format 1. Once that format is released the dump never changes;
# a later format gets a dump of its own. The test puts its own directory and uid in place of @TOP@ and @UID@.
set -eu
top=$(mktemp -d) uid=61301
cp "$1" "$top/execctl" && cd "$top" && mkdir home work data other given asked && chown -R $uid:$uid .
user="setpriv --reuid $uid --regid $uid --clear-groups env -i HOME=$top/home PATH=/usr/bin:/bin EXECD_STATE_DIR=$top/state"
ctl() { $user ./execctl "$@" >&2; }

$user ./execctl serve & host=$!
until [ -S state/host.sock ]; do sleep 0.1; done
ctl workspace create gone other
ctl --id unmake workspace destroy gone
ctl workspace create w work --allow-read data
ctl -w w call <<'END'
{"id": "write", "write": {"path": "file", "content": {"data": "Zmlyc3Q="}}}
END
ctl -w w call <<'END'
{"id": "run", "exec": {"shell": "echo >> runs; echo out"}}
END
ctl -w w call <<'END'
{"id": "branch", "createBranch": {"name": "b"}}
END
ctl -w w --id allowed grant request --allow-read given --why tests --detach
ctl --id yes grant allow allowed
ctl -w w --id pending grant request --allow-write asked --allow-net example.test --why more --detach
ctl -w w call <<'END' &
{"id": "cut", "exec": {"shell": "touch started; sleep 600"}}
END
until [ -e work/started ]; do sleep 0.1; done
kill -9 $host; wait

# shellcheck disable=SC2016 # The backquotes are prose.
echo '-- A store of format 1, made by store-v1.sh. Its host was killed while the command `cut` ran.'
echo 'PRAGMA auto_vacuum = incremental; PRAGMA journal_mode = wal; PRAGMA user_version = 1;'
sqlite3 state/store.db 'UPDATE host SET boot = NULL; UPDATE grants SET expires_ms = 1 << 50' .dump |
    sed -e "s,$top,@TOP@,g" -e "s/\b$uid\b/@UID@/g" -e "s/-$((uid + 1))\b/-1-@UID@/g"
rm -r "$top"
