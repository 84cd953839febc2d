package execd

import (
	"context"
	"fmt"
	"strings"
	"unicode/utf8"
)

// A Tree is what a workspace and a branch have in common: files and commands.
// A path is relative to the workspace, or absolute and beneath it. With InCell it is any that commands see.
type Tree struct {
	*Client
	Name string
}

// A Workspace is a directory that a host serves.
type Workspace struct{ Tree }

// A Branch holds what is written through it until Commit or Abort. Closing it decides nothing.
type Branch struct{ Tree }

// Open gives a directory's workspace, making it on first use. The policy may be nil.
func (c *Client) Open(ctx context.Context, directory string, policy Args) (*Workspace, error) {
	return c.workspace(ctx, "open", Args{"directory": wirePath(directory), "policy": policy}, nil)
}

// Create makes a named workspace, which runs until it is stopped. The policy may be nil.
func (c *Client) Create(ctx context.Context, name, directory string, policy Args, options ...Option) (*Workspace, error) {
	return c.workspace(ctx, "create", Args{"name": name, "directory": wirePath(directory), "policy": policy}, options)
}

// Workspace gives the workspace that has this name now, and no later one.
func (c *Client) Workspace(ctx context.Context, name string) (*Workspace, error) {
	return c.workspace(ctx, "show", Args{"name": name}, nil)
}

func (c *Client) workspace(ctx context.Context, action string, args Args, options []Option) (*Workspace, error) {
	client, name, err := c.enter(ctx, action, args, options)
	if err != nil {
		return nil, err
	}
	return &Workspace{Tree{client, name}}, nil
}

// ReadFile gives a file's content.
func (t Tree) ReadFile(ctx context.Context, path string, options ...Option) ([]byte, error) {
	var result struct{ Data []byte }
	err := t.Call(ctx, "read", Args{"path": wirePath(path)}, &result, options...)
	return result.Data, err
}

// WriteFile creates or replaces a file, whole or not at all. Missing parents are made.
func (t Tree) WriteFile(ctx context.Context, path string, data []byte, options ...Option) error {
	return t.Call(ctx, "write", Args{"path": wirePath(path), "content": content(data)}, nil, options...)
}

// Edit replaces literal text, which must be there exactly once.
func (t Tree) Edit(ctx context.Context, path, old, new string, options ...Option) error {
	if err := onlyText(old, new); err != nil {
		return err
	}
	return t.Call(ctx, "edit", Args{"edits": []Args{{"path": wirePath(path), "old": old, "new": new}}}, nil, options...)
}

// Copy copies a file, or a directory with all that it holds, whole or not at all. Nothing may be at to.
func (t Tree) Copy(ctx context.Context, from, to string, options ...Option) error {
	return t.Call(ctx, "copy", Args{"from": wirePath(from), "to": wirePath(to), "recursive": true}, nil, options...)
}

// Realpath gives the absolute path that an existing one leads to, as commands see it and as listings spell it.
func (t Tree) Realpath(ctx context.Context, path string, options ...Option) (string, error) {
	var result struct{ Absolute string }
	err := t.Call(ctx, "realpath", Args{"path": wirePath(path)}, &result, options...)
	return result.Absolute, err
}

// Patch applies a patch to any number of files, whole or not at all.
func (t Tree) Patch(ctx context.Context, patch []byte, options ...Option) error {
	return t.Call(ctx, "patch", Args{"content": content(patch)}, nil, options...)
}

// Branch makes a branch that follows the workspace between its actions.
func (w *Workspace) Branch(ctx context.Context, name string, options ...Option) (*Branch, error) {
	return w.branch(ctx, "create_branch", Args{"name": name}, options)
}

// PinnedBranch makes a branch that shows nothing that is done in the workspace afterwards, until Update.
func (w *Workspace) PinnedBranch(ctx context.Context, name string, options ...Option) (*Branch, error) {
	return w.branch(ctx, "create_branch", Args{"name": name, "pinned": true}, options)
}

// Fork makes a branch that starts at a point of this one's history, or with an empty one as this one is now.
func (b *Branch) Fork(ctx context.Context, name, point string, options ...Option) (*Branch, error) {
	return b.branch(ctx, "create_branch", Args{"name": name, "point": point}, options)
}

// OpenBranch gives the branch that has this name now, and no later one.
func (w *Workspace) OpenBranch(ctx context.Context, name string) (*Branch, error) {
	return w.branch(ctx, "show_branch", Args{"name": name}, nil)
}

func (t Tree) branch(ctx context.Context, action string, args Args, options []Option) (*Branch, error) {
	client, name, err := t.enter(ctx, action, args, options)
	if err != nil {
		return nil, err
	}
	return &Branch{Tree{client, name}}, nil
}

// Changes is how a branch differs from its workspace.
type Changes struct {
	Changes []Change
	Digest  string // identifies all of them, contents included
}

// A Change is how one path differs.
type Change struct {
	Path      string
	Kind      string // KIND_ADDED, KIND_MODIFIED or KIND_DELETED
	Directory bool
	Sensitive string // if not empty, why it could run code outside the cell later
}

// Changes lists what the branch changed.
func (b *Branch) Changes(ctx context.Context) (changes Changes, err error) {
	err = b.Call(ctx, "changes", Args{"name": b.Name}, &changes)
	return changes, err
}

// Diff gives the changes as a patch for git apply.
func (b *Branch) Diff(ctx context.Context) ([]byte, error) {
	var result struct{ Patch []byte }
	err := b.Call(ctx, "branch_diff", Args{"name": b.Name}, &result)
	return result.Patch, err
}

// Commit moves the changes into the workspace. With the digest from Changes, it takes those or none.
func (b *Branch) Commit(ctx context.Context, digest string, options ...Option) error {
	return b.Call(ctx, "commit", Args{"name": b.Name, "digest": digest}, nil, options...)
}

// Update merges the workspace's changes into the branch, whole or not at all.
func (b *Branch) Update(ctx context.Context, options ...Option) error {
	return b.Call(ctx, "update_branch", Args{"name": b.Name}, nil, options...)
}

// Abort throws the changes away.
func (b *Branch) Abort(ctx context.Context, options ...Option) error {
	return b.Call(ctx, "abort", Args{"name": b.Name}, nil, options...)
}

// Undo takes the commit back.
func (b *Branch) Undo(ctx context.Context, options ...Option) error {
	return b.Call(ctx, "undo", Args{"name": b.Name}, nil, options...)
}

func content(data []byte) Args {
	// A nil slice would be null.
	return Args{"data": append([]byte{}, data...)}
}

// wirePath gives a name as messages hold it: in git's quoted form if it is not UTF-8.
// One that starts with a quote is taken to be in that form, as listings give it.
func wirePath(name string) string {
	if utf8.ValidString(name) {
		return name
	}
	return quote(name)
}

func quote(name string) string {
	var quoted strings.Builder
	for _, b := range []byte(name) {
		fmt.Fprintf(&quoted, `\%03o`, b)
	}
	return `"` + quoted.String() + `"`
}

// onlyText refuses what JSON would silently alter.
func onlyText(texts ...string) error {
	for _, text := range texts {
		if !utf8.ValidString(text) {
			next := "Send such bytes as a file's content, a patch or stdin."
			return &Error{Code: "invalid_request", Message: "the text is not UTF-8", Effect: EffectNone, Retry: RetryAfterChange, Next: next}
		}
	}
	return nil
}
