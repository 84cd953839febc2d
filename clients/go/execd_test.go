package execd_test

import (
	"bytes"
	"context"
	"errors"
	"math/rand"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"execd"
)

var ctx = context.Background()

// open gives a new directory's workspace on the user's own host, which needs execctl on the PATH.
func open(t *testing.T) (*execd.Workspace, string) {
	dir := t.TempDir()
	host := must(execd.Connect(ctx, execd.Route{}))
	defer host.Close()
	workspace := must(host.Open(ctx, dir, nil))
	t.Cleanup(func() { workspace.Close() })
	return workspace, dir
}

func must[T any](value T, err error) T {
	ok(err)
	return value
}

func ok(err error) {
	if err != nil {
		panic(err)
	}
}

func same[T comparable](t *testing.T, got, want T) {
	t.Helper()
	if got != want {
		t.Fatalf("got %v, want %v", got, want)
	}
}

func refused(t *testing.T, code string, err error) *execd.Error {
	t.Helper()
	var refusal *execd.Error
	if !errors.As(err, &refusal) || refusal.Code != code || refusal.Next == "" {
		t.Fatalf("got %v, want %s", err, code)
	}
	return refusal
}

func sh(line string) execd.Cmd {
	return execd.Cmd{Argv: []string{"sh", "-c", line}}
}

func exists(dir, name string) bool {
	_, err := os.Stat(filepath.Join(dir, name))
	return err == nil
}

type writer func([]byte) error

func (w writer) Write(data []byte) (int, error) { return len(data), w(data) }

func TestTheMainJob(t *testing.T) {
	workspace, dir := open(t)
	ok(workspace.WriteFile(ctx, "a", []byte("one\ntwo\n")))
	ok(workspace.Edit(ctx, filepath.Join(dir, "a"), "two", "deux"))
	ok(workspace.Patch(ctx, []byte("--- a/a\n+++ b/a\n@@ -1,2 +1,2 @@\n-one\n+un\n deux\n")))
	var stdout, stderr bytes.Buffer
	cmd := sh(`cat a; echo "$A" >&2; exit 3`)
	cmd.Env, cmd.Stdout, cmd.Stderr = map[string]string{"A": "a"}, &stdout, &stderr
	same(t, must(workspace.Run(ctx, cmd)).ExitCode, 3)
	same(t, stdout.String()+"|"+stderr.String(), "un\ndeux\n|a\n")

	same(t, must(workspace.Run(ctx, sh("kill -9 $$"))).ExitCode, 137)
	same(t, must(workspace.Run(ctx, execd.Cmd{Argv: []string{"no-such-program"}})).ExitCode, 127)
	same(t, must(workspace.Run(ctx, execd.Cmd{Argv: []string{"sleep", "600"}, Timeout: time.Nanosecond})).ExitCode, 124)
}

func TestAnyBytesOfAnySize(t *testing.T) {
	workspace, dir := open(t)
	data := make([]byte, 1_500_000)
	rand.New(rand.NewSource(1)).Read(data)
	ok(workspace.WriteFile(ctx, "empty", nil))
	ok(workspace.WriteFile(ctx, "caf\xe9", data))
	same(t, bytes.Equal(must(os.ReadFile(filepath.Join(dir, "caf\xe9"))), data), true)
	same(t, bytes.Equal(must(workspace.ReadFile(ctx, "caf\xe9")), data), true)
	var stdout bytes.Buffer
	must(workspace.Run(ctx, execd.Cmd{Argv: []string{"cat", "-", "caf\xe9"}, Stdin: data, Stdout: &stdout}))
	same(t, bytes.Equal(stdout.Bytes(), append(data, data...)), true)
	refused(t, "invalid_request", workspace.Edit(ctx, "empty", "", "\xe9"))
}

func TestErrorsAndIds(t *testing.T) {
	workspace, _ := open(t)
	for _, replayed := range []bool{false, true} {
		same(t, must(workspace.Run(ctx, sh("echo x >> runs"), execd.ID("r"))).Replayed, replayed)
	}
	same(t, string(must(workspace.ReadFile(ctx, "runs"))), "x\n")
	refusal := refused(t, "id_conflict", workspace.WriteFile(ctx, "a", nil, execd.ID("r")))
	same(t, refusal.ID, "r")
	same(t, refusal.Effect, execd.EffectNone)
	same(t, refusal.Retry, execd.RetryAfterChange)
	feed := func(letter string) error {
		command := execd.Cmd{Argv: []string{"wc"}, Stdin: bytes.Repeat([]byte(letter), 100_000)}
		_, err := workspace.Run(ctx, command, execd.ID("fed"))
		return err
	}
	ok(feed("a"))
	ok(feed("a"))
	refused(t, "id_conflict", feed("b"))
	refused(t, "invalid_request", workspace.Call(ctx, "no_such_action", nil, nil))
	workspace.Close()
	same(t, errors.Is(workspace.WriteFile(ctx, "a", nil), execd.ErrClosed), true)
}

func TestACancelledRunIsEndedAndNotCommitted(t *testing.T) {
	workspace, dir := open(t)
	short, cancel := context.WithCancel(ctx)
	defer cancel()
	cmd := sh("echo up; sleep 600")
	cmd.Stdout = writer(func([]byte) error { go cancel(); return nil })
	_, err := workspace.Run(short, cmd)
	same(t, errors.Is(err, context.Canceled), true)
	same(t, refused(t, "cancelled", err).Effect, execd.EffectUnknown)
	var ps struct{ Running int }
	ok(workspace.Call(ctx, "ps", nil, &ps))
	same(t, ps.Running, 0)

	cmd = sh("touch a; echo done")
	cmd.Stdout = writer(func([]byte) error { return os.ErrClosed })
	_, err = workspace.Run(ctx, cmd, execd.Hold(execd.Commit, execd.Commit))
	same(t, errors.Is(err, os.ErrClosed), true)
	same(t, exists(dir, "a"), false)
}

func TestHistory(t *testing.T) {
	workspace, dir := open(t)
	branch := must(workspace.PinnedBranch(ctx, "b"))
	defer branch.Close()
	ok(branch.WriteFile(ctx, "a", []byte("kept\n")))
	point := must(branch.Checkpoint(ctx, ""))
	must(branch.Run(ctx, sh("echo lost > a"), execd.ID("spoil")))
	step := must(branch.History(ctx))[0]
	same(t, [2]string{step.ID, step.Changes.Entries[0].Path}, [2]string{"spoil", "a"})
	same(t, bytes.HasSuffix(must(branch.StepDiff(ctx, "spoil")), []byte("-kept\n+lost\n")), true)

	fork := must(branch.Fork(ctx, "f", point))
	defer fork.Close()
	ok(branch.Rewind(ctx, point))
	same(t, string(must(branch.ReadFile(ctx, "a")))+string(must(fork.ReadFile(ctx, "a"))), "kept\nkept\n")

	ok(os.WriteFile(dir+"/later", nil, 0o644))
	_, err := branch.ReadFile(ctx, "later")
	refused(t, "not_found", err)
	ok(branch.Update(ctx))
	must(branch.ReadFile(ctx, "later"))
}

func TestBranches(t *testing.T) {
	workspace, dir := open(t)
	branch := must(workspace.Branch(ctx, "b"))
	_, err := branch.Run(ctx, sh("echo new > a"), execd.Hold(execd.Commit, execd.Commit))
	refused(t, "invalid_request", err)
	must(branch.Run(ctx, sh("echo new > a")))
	branch.Close()
	same(t, exists(dir, "a"), false)

	branch = must(workspace.OpenBranch(ctx, "b"))
	defer branch.Close()
	changes := must(branch.Changes(ctx))
	same(t, changes.Changes[0], execd.Change{Path: "a", Kind: "KIND_ADDED"})
	same(t, bytes.HasSuffix(must(branch.Diff(ctx)), []byte("+new\n")), true)
	ok(branch.Commit(ctx, changes.Digest))
	same(t, exists(dir, "a"), true)
	refused(t, "already_settled", branch.Abort(ctx))
	ok(branch.Undo(ctx))
	same(t, exists(dir, "a"), false)

	atomic := execd.Hold(execd.Commit, execd.Abort)
	same(t, must(workspace.Run(ctx, sh("touch good"), atomic)).Changes.Changes[0].Path, "good")
	must(workspace.Run(ctx, sh("touch bad; false"), atomic))
	_, err = workspace.Run(ctx, sh("touch .envrc"), atomic)
	refused(t, "sensitive", err)
	same(t, [3]bool{exists(dir, "good"), exists(dir, "bad"), exists(dir, ".envrc")}, [3]bool{true})
}

func TestLifecycle(t *testing.T) {
	host := must(execd.Connect(ctx, execd.Route{}))
	defer host.Close()
	must(host.Create(ctx, "named", t.TempDir(), nil)).Close()
	workspace := must(host.Workspace(ctx, "named"))
	defer workspace.Close()
	ok(host.Call(ctx, "stop", execd.Args{"name": "named"}, nil))
	refused(t, "wrong_phase", workspace.WriteFile(ctx, "a", nil))
	ok(host.Call(ctx, "destroy", execd.Args{"name": "named"}, nil))

	_, err := execd.Connect(ctx, execd.Route{Experimental: true})
	refused(t, "unsupported", err)
}

func TestCellPathsAndLargeRequests(t *testing.T) {
	workspace, dir := open(t)
	large := strings.Repeat("x", 300_000)
	must(workspace.Run(ctx, sh("echo "+large+" >/tmp/a")))
	_, err := workspace.ReadFile(ctx, "/tmp/a")
	refused(t, "outside_workspace", err)
	ok(workspace.Edit(ctx, "/tmp/a", large, "small", execd.InCell()))
	ok(workspace.Copy(ctx, "/tmp/a", "a", execd.InCell()))
	same(t, string(must(workspace.ReadFile(ctx, "a"))), "small\n")
	same(t, must(workspace.Realpath(ctx, "./a")), filepath.Join(dir, "a"))
}
