# shellcheck shell=bash
# What the cases can use. The shell starts in the workspace, $W, and $O is the directory around it.

W=$PWD
PATH=$(dirname "$EXECCTL"):$PATH

x() { timeout 60 execctl --json "$@"; }

# Sends each argument as a request, all on one connection.
c() { printf '%s\n' "$@" | x call; }

# Applies a patch that is written with C escapes.
p() { printf '%b' "$1" | x patch; }

# Calls the MCP tool $1 with the arguments $2. A refusal goes to stderr, without its effect and retry.
m() {
    local client='"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "m", "version": "1"}'
    local answer text
    coproc execctl mcp
    printf '{"jsonrpc": "2.0", %s}\n' '"id": 1, "method": "initialize", "params": {'"$client"'}' \
        '"method": "notifications/initialized"' \
        '"id": 2, "method": "tools/call", "params": {"name": "'"$1"'", "arguments": '"$2"'}' >&"${COPROC[1]}"
    read -r -u "${COPROC[0]}" answer && read -r -u "${COPROC[0]}" answer
    kill $! && wait $!
    text=$(sed 's/.*"text":"//; s/"}\].*//; s/\\neffect: .*\\nnext: /\\nnext: /' <<<"$answer")
    [[ $answer == *'"isError":false'* ]] && printf '%b\n' "$text" || ! printf '%b\n' "$text" >&2
}

# Prints a value of the JSON on stdin, by its name.
field() { grep -o "\"$1\":\"\\?[^\",}]*" | head -n 1 | sed 's/^[^:]*:"\?//'; }

# Prints $2, $1 times over.
many() { yes -- "$2" | head -n "$1" | tr -d '\n'; }

# Repeats a command until it succeeds.
eventually() {
    local limit=$((SECONDS + 60))
    until "$@"; do
        ((SECONDS < limit)) || return
        sleep 0.01
    done
}

# Runs a command as another user, with a home that is theirs.
as() {
    local uid=$1
    shift
    install -d -o "$uid" -g "$uid" "$O/$uid" "$O/$uid/work" "$O/$uid/home"
    (cd "$O/$uid/work" && HOME=$O/$uid/home timeout 60 setpriv --reuid "$uid" --regid "$uid" --clear-groups "$@")
}

# Starts `execctl serve` as $HOST, in place of any other, and has later calls use it.
# shellcheck disable=SC2120 # The cases pass the arguments.
serve() {
    x shutdown
    test -z "$HOST" || wait "$HOST"
    export EXECD_SOCKET=$O/socket
    : >"$O/log"
    $WRAPPER execctl serve "$@" 2>"$O/log" &
    HOST=$!
    eventually grep -q "$EXECD_SOCKET" "$O/log"
}

# Kills a job of this shell and waits for it.
end() {
    kill -9 "$1"
    wait "$1" || true
}

# Mounts a disk of $2 at $1. `fill` leaves a disk full, by a file named `filler`.
disk() { mkdir -p "$1" && mount -t tmpfs -o "size=$2,mode=700" disk "$1"; }
fill() { ! head -c 64M /dev/zero >"$1/filler"; }

# Starts a new host, for which the system call $2 fails with error number $1.
faulty() {
    test -e "$O/fault" || cc -o "$O/fault" -x c - <<<"$FAULT_C"
    WRAPPER="$O/fault $1 $2" serve
}

# Gives a host that does not run $1 more records of its only branch.
copy_branch() {
    python3 - "$HOME/.local/state/execd/store.db" "$1" <<'END'
import sqlite3, sys
with sqlite3.connect(sys.argv[1]) as store:
    _, base, _, *rest = store.execute("SELECT * FROM branches").fetchone()
    copies = [(n, base, f"copy{n}", *rest) for n in range(int(sys.argv[2]))]
    store.executemany(f"INSERT INTO branches VALUES (?, ?, ?{', ?' * len(rest)})", copies)
END
}

repository() { git init -q && git checkout -qB main && echo one >f && git add f && git commit -qm one; }

# All that the workspace holds, but for git's placeholders.
survey() {
    find "$W/" -mindepth 1 ! -path '*/.git/commondir' ! -path '*/.git/config.worktree' \
        -printf '%p %y %m %l' \( -type f -printf ' %s %T@' -o -true \) -printf '\n' | sort
}

finish() {
    timeout 60 execctl shutdown
    # shellcheck disable=SC2046
    kill -9 $(jobs -p)
}
trap 'finish &>/dev/null' EXIT
