// Package execd reads, edits and runs things on a real checkout, contained by the kernel.
//
// It is a thin layer over the C library, libexecd_c, which the linker and the loader must be able to find.
// Every value is safe for concurrent use. A refusal is an *Error.
package execd

// #cgo CFLAGS: -I${SRCDIR}/../c/include
// #cgo LDFLAGS: -lexecd_c
// #include <stdlib.h>
// #include <execd.h>
import "C"

import (
	"context"
	"encoding/json"
	"errors"
	"sync"
	"unsafe"
)

// ErrClosed is the error of a call on a value that was closed.
var ErrClosed = errors.New("execd: the handle is closed")

// Route is the way to a host. The zero value is the one at EXECD_SOCKET, or else the user's own.
type Route struct {
	Socket   string `json:"socket,omitempty"`
	Via      string `json:"via,omitempty"` // a shell line that leads to another machine, such as "ssh box"
	StateDir string `json:"state_dir,omitempty"`
	Execctl  string `json:"execctl,omitempty"` // the program that starts the user's own host, if not on the PATH

	// Experimental makes a host that is started here admit experimental backends, and refuses one that does not.
	Experimental bool `json:"-"`
}

// Args are the fields of an action, by their names in the schema.
type Args map[string]any

// An Option sets a field of a request beside its action.
type Option func(request Args)

// ID names an action. It runs at most once under that name, however often it is sent.
func ID(id string) Option {
	return func(request Args) { request["id"] = id }
}

// InCell lets an action's paths, or a command's Dir, be any that a command can use, such as /tmp/log.
func InCell() Option {
	return func(request Args) { request["cell"] = true }
}

// A Client sends actions to a host, or to one of its workspaces or branches.
type Client struct {
	mu     sync.RWMutex
	handle *C.execd_client
}

// Connect connects to a host. The user's own is started if it does not run.
func Connect(ctx context.Context, route Route) (*Client, error) {
	client, _, err := unlessDone(ctx, func() (*Client, reply, error) {
		client := &Client{}
		hello, err := exchange(route, func(in *C.char, out **C.char) {
			C.execd_connect(in, C.bool(route.Experimental), &client.handle, out)
		})
		return client, hello, err
	})
	return client, err
}

// Close frees this handle. It decides no branch and ends no command. The connection closes with its last handle.
func (c *Client) Close() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	C.execd_client_free(c.handle)
	c.handle = nil
	return nil
}

// Call performs any action of the schema, of any size. Unless result is nil, the action's result is decoded
// into it from proto3 JSON, where bytes are base64 and 64-bit numbers are strings.
func (c *Client) Call(ctx context.Context, action string, args Args, result any, options ...Option) error {
	last, err := c.perform(ctx, request(action, args, options), nil)
	if err != nil || result == nil {
		return err
	}
	return json.Unmarshal(last[action], result)
}

func request(action string, args Args, options []Option) Args {
	if args == nil {
		args = Args{}
	}
	request := Args{action: args}
	for _, option := range options {
		option(request)
	}
	return request
}

// perform gives each part of a command's output to each, and returns the final reply.
func (c *Client) perform(ctx context.Context, request Args, each func(reply) error) (reply, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	var stream *C.execd_stream
	_, err := c.exchange(request, func(in *C.char, out **C.char) { C.execd_prepare(c.handle, in, &stream, out) })
	if err != nil {
		return nil, err
	}
	defer C.execd_stream_free(stream)

	// The watcher takes this last, so it is done with the stream before that is freed.
	finished := make(chan struct{})
	defer func() { finished <- struct{}{} }()
	go func() {
		select {
		case <-ctx.Done():
			C.execd_cancel(stream)
			<-finished
		case <-finished:
		}
	}()

	for {
		// The watcher may not have run yet, and the next step may be a commit.
		if ctx.Err() != nil {
			C.execd_cancel(stream)
		}
		var out *C.char
		status := C.execd_next(stream, &out)
		next, err := take(out)
		if refusal := (*Error)(nil); errors.As(err, &refusal) && refusal.Code == "cancelled" {
			refusal.cause = ctx.Err()
		}
		if err != nil || status != C.EXECD_OUTPUT {
			return next, err
		}
		if each != nil {
			if err := each(next); err != nil {
				return nil, err
			}
		}
	}
}

// enter performs an action that gives a workspace or a branch, and returns a handle on that, and its name.
func (c *Client) enter(ctx context.Context, action string, args Args, options []Option) (*Client, string, error) {
	entered, answer, err := unlessDone(ctx, func() (*Client, reply, error) {
		entered := &Client{}
		answer, err := c.exchange(request(action, args, options), func(in *C.char, out **C.char) {
			C.execd_open(c.handle, in, &entered.handle, out)
		})
		return entered, answer, err
	})
	var result struct{ Name string }
	if err == nil {
		err = json.Unmarshal(answer[action], &result)
	}
	return entered, result.Name, err
}

// unlessDone waits for a new handle. If ctx ends first, the handle is closed when it comes.
func unlessDone(ctx context.Context, open func() (*Client, reply, error)) (*Client, reply, error) {
	if err := ctx.Err(); err != nil {
		return nil, nil, err
	}
	var (
		client *Client
		answer reply
		err    error
	)
	done := make(chan struct{})
	go func() {
		client, answer, err = open()
		select {
		case done <- struct{}{}:
		case <-ctx.Done():
			client.Close()
		}
	}()
	select {
	case <-done:
	case <-ctx.Done():
		return nil, nil, ctx.Err()
	}
	if err != nil {
		return nil, nil, err
	}
	return client, answer, nil
}

// exchange keeps the handle open during a call that uses it.
func (c *Client) exchange(request Args, call func(in *C.char, out **C.char)) (reply, error) {
	c.mu.RLock()
	defer c.mu.RUnlock()
	if c.handle == nil {
		return nil, ErrClosed
	}
	return exchange(request, call)
}

// A reply is the fields of an execd.v1.Reply.
type reply map[string]json.RawMessage

func exchange(value any, call func(in *C.char, out **C.char)) (reply, error) {
	text, err := json.Marshal(value)
	if err != nil {
		return nil, err
	}
	in := C.CString(string(text))
	defer C.free(unsafe.Pointer(in))
	var out *C.char
	call(in, &out)
	return take(out)
}

// take decodes and frees a reply.
func take(out *C.char) (reply, error) {
	defer C.execd_string_free(out)
	var fields reply
	if err := json.Unmarshal([]byte(C.GoString(out)), &fields); err != nil {
		return nil, err
	}
	return fields, fields.refusal()
}
