package execd

import (
	"context"
	"encoding/json"
	"io"
	"time"
)

// A Cmd is a command to run.
type Cmd struct {
	Argv    []string
	Dir     string
	Env     map[string]string
	Stdin   []byte
	Timeout time.Duration // until it is ended with all that it started; 0 for never

	// Stdout and Stderr get the output as it comes, and the command waits for them. Nil discards.
	Stdout, Stderr io.Writer
}

// A Disposition is what becomes of a held run's changes.
type Disposition string

// The dispositions.
const (
	Commit Disposition = "commit"
	Abort  Disposition = "abort"
	Keep   Disposition = "keep"
)

// Hold runs a command on a branch of its own, and then decides that. A run that is cut short keeps the branch.
// Branches do not nest, so a Branch refuses it.
func Hold(onSuccess, onFailure Disposition) Option {
	return func(request Args) { request["hold"] = Args{"on_success": onSuccess, "on_failure": onFailure} }
}

// A Result is what became of a command.
type Result struct {
	ID       string
	Replayed bool
	ExitCode int    // as execctl run gives it: 128+n for signal n, 124 on timeout, 126 or 127 if it did not start
	Omitted  uint64 // bytes of output that a replay no longer had

	// StoppedBy says what ended its cell, if that is why it was killed: STOPPED_BY_STOP, STOPPED_BY_DESTROY and so on.
	StoppedBy string

	Branch  string  // of a held run
	Changes Changes // of a held run
}

// Run runs a command to its end. If ctx ends or a writer fails, the command is ended, unless it has an ID.
// If a held run's commit is refused, Run returns both the result and the refusal, and the branch is kept.
func (t Tree) Run(ctx context.Context, cmd Cmd, options ...Option) (*Result, error) {
	args, err := cmd.args()
	if err != nil {
		return nil, err
	}
	result := &Result{}
	last, err := t.perform(ctx, request("exec", args, options), func(part reply) error {
		return cmd.write(part, result)
	})
	if err != nil {
		return nil, err
	}
	var exec struct {
		Ending       ending
		Branch       struct{ Name string }
		Changes      Changes
		NotCommitted *Error `json:"not_committed"`
	}
	if err := json.Unmarshal(last["exec"], &exec); err != nil {
		return nil, err
	}
	result.ID, result.Replayed = last.id(), last["replayed"] != nil
	result.ExitCode, result.Branch, result.Changes = exec.Ending.code(), exec.Branch.Name, exec.Changes
	result.StoppedBy = exec.Ending.StoppedBy
	if refusal := exec.NotCommitted; refusal != nil {
		refusal.ID, refusal.Effect, refusal.Retry = result.ID, EffectApplied, RetryAfterChange
		return result, refusal
	}
	return result, nil
}

func (cmd Cmd) args() (Args, error) {
	args := Args{"cwd": wirePath(cmd.Dir), "stdin": append([]byte{}, cmd.Stdin...)}
	args["timeout_ms"] = (cmd.Timeout + time.Millisecond - 1).Milliseconds()
	argv, env := append([]string{}, cmd.Argv...), Args{}
	if onlyText(argv...) != nil {
		for i, word := range argv {
			argv[i] = quote(word)
		}
		args["quoted"] = true
	}
	for name, value := range cmd.Env {
		if err := onlyText(name, value); err != nil {
			return nil, err
		}
		env[name] = value
	}
	args["argv"], args["env"] = argv, env
	return args, nil
}

func (cmd Cmd) write(part reply, result *Result) error {
	var output struct {
		Gap    uint64 `json:"gap_bytes,string"`
		Chunks []struct {
			Stderr bool
			Data   []byte
		}
	}
	if err := json.Unmarshal(part["output"], &output); err != nil {
		return err
	}
	result.Omitted += output.Gap
	for _, chunk := range output.Chunks {
		to := cmd.Stdout
		if chunk.Stderr {
			to = cmd.Stderr
		}
		if to == nil {
			continue
		}
		if _, err := to.Write(chunk.Data); err != nil {
			return err
		}
	}
	return nil
}

type ending struct {
	ExitCode   *int `json:"exit_code"`
	Signal     int
	TimedOut   bool   `json:"timed_out"`
	StoppedBy  string `json:"stopped_by"`
	NotStarted *struct {
		NotFound bool `json:"not_found"`
	} `json:"not_started"`
}

func (e ending) code() int {
	switch {
	case e.ExitCode != nil:
		return *e.ExitCode
	case e.Signal != 0:
		return 128 + e.Signal
	case e.TimedOut:
		return 124
	case e.NotStarted == nil:
		return 125
	case e.NotStarted.NotFound:
		return 127
	}
	return 126
}
