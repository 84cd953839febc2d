package execd

import (
	"encoding/json"
	"fmt"
)

// Effect is what a failed action did.
type Effect string

// Retry says whether sending a request again can help.
type Retry string

// The values of Effect and Retry.
const (
	EffectNone    Effect = "EFFECT_NONE"
	EffectApplied Effect = "EFFECT_APPLIED"
	EffectUnknown Effect = "EFFECT_UNKNOWN"

	RetryNever       Retry = "RETRY_NEVER"
	RetryLater       Retry = "RETRY_LATER"
	RetryAfterChange Retry = "RETRY_AFTER_CHANGE"
)

// An Error says why an action was refused or failed. A command that exits badly is no error.
type Error struct {
	ID      string // the action's id, under which it can be sent again and will not run twice
	Code    string // a stable name, such as "not_found"
	Message string
	Effect  Effect
	Retry   Retry
	Next    string // a move that the caller can make
	Details map[string]string
	Grant   json.RawMessage // not set by this version; what a command was refused is in its result

	cause error
}

func (e *Error) Error() string {
	return fmt.Sprintf("error[%s]: %s", e.Code, e.Message)
}

// Unwrap gives the context's error, if that is what ended the call.
func (e *Error) Unwrap() error {
	return e.cause
}

func (r reply) refusal() error {
	if r["error"] == nil {
		return nil
	}
	refusal := &Error{ID: r.id()}
	if err := json.Unmarshal(r["error"], refusal); err != nil {
		return err
	}
	return refusal
}

func (r reply) id() (id string) {
	// It is absent if the request could not be read.
	_ = json.Unmarshal(r["id"], &id)
	return id
}
