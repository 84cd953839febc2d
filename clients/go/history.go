package execd

import "context"

// A Step is one entry of a history. Its ID, or the start of it, and its Checkpoint each name a point.
type Step struct {
	ID          string
	Kind        string // KIND_ACTION, KIND_OWNER, KIND_BACKGROUND or KIND_MERGED
	Action      string
	Subject     string // a command line, or paths
	Ending      string
	UsedNetwork bool `json:"used_network"`
	Checkpoint  string
	Changes     struct {
		Entries []Change
		More    uint64 `json:",string"` // entries that there was no room for
	}
}

// History lists the steps that changed files, newest first. In place it needs a policy with "history".
func (t Tree) History(ctx context.Context) ([]Step, error) {
	var result struct{ Steps []Step }
	err := t.Call(ctx, "history", Args{}, &result)
	return result.Steps, err
}

// StepDiff gives one step's changes as a patch for git apply.
func (t Tree) StepDiff(ctx context.Context, point string) ([]byte, error) {
	var result struct{ Patch []byte }
	err := t.Call(ctx, "step_diff", Args{"point": point}, &result)
	return result.Patch, err
}

// Checkpoint names the present state, and gives the name. An empty one takes the next of c1, c2 and so on.
func (t Tree) Checkpoint(ctx context.Context, name string, options ...Option) (string, error) {
	var step Step
	err := t.Call(ctx, "checkpoint", Args{"name": name}, &step, options...)
	return step.Checkpoint, err
}

// Rewind takes back what actions did to files since a point, whole or not at all.
func (t Tree) Rewind(ctx context.Context, point string, options ...Option) error {
	return t.Call(ctx, "rewind", Args{"point": point}, nil, options...)
}
