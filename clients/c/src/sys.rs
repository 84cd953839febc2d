//! The C interface: checks pointers, converts strings, and lets no panic out. The header is made from this file.

#![deny(unsafe_op_in_unsafe_fn)]
#![allow(clippy::missing_safety_doc, reason = "the header's opening comment states the rules once")]

use std::ffi::{c_char, CStr, CString};
use std::panic::{catch_unwind, AssertUnwindSafe};
use std::ptr::null_mut;

use execd_proto::{Effect, Error, Outcome, Reply, Result};

/// What a function did.
#[repr(C)]
#[derive(Debug, PartialEq)]
#[allow(clippy::enum_variant_names, reason = "C has one namespace")]
pub enum Status {
    /// The reply has the result.
    ExecdOk = 0,
    /// The reply has an `error`, with its code, effect, retry and next.
    ExecdError = 1,
    /// The reply has a part of a command's `output`, and more follows.
    ExecdOutput = 2,
    /// An output pointer was NULL, so nothing was done.
    ExecdMisuse = 3,
}

/// A connection to a host, or one of its workspaces or branches.
pub struct Handle(crate::handle::Handle);

/// One action, taken step by step.
pub struct Stream(crate::stream::Stream);

/// Connects to a host, and gives its `hello`.
///
/// `route` is NULL for the host at EXECD_SOCKET, or else the user's own, which is started if it does not run. Or it
/// is an object with one of `socket`, `via` and `state_dir`, and for the last maybe the path of `execctl`.
///
/// With `experimental`, a host that is started here admits experimental backends, and one that does not is refused.
#[no_mangle]
pub unsafe extern "C" fn execd_connect(
    route: *const c_char,
    experimental: bool,
    client: *mut *mut Handle,
    reply: *mut *mut c_char,
) -> Status {
    // SAFETY: the caller passes NULL or valid pointers.
    unsafe {
        making(client, reply, || {
            let route = if route.is_null() { "{}" } else { text(route)? };
            crate::handle::Handle::connect(route, experimental).map(|(made, hello)| (Handle(made), hello))
        })
    }
}

/// Performs an action that answers with a workspace or a branch, and gives a handle that acts there.
///
/// Such are `open`, `create`, `show`, `narrow`, `create_branch` and `show_branch`. The handle shares the connection.
#[no_mangle]
pub unsafe extern "C" fn execd_open(
    client: *const Handle,
    request: *const c_char,
    opened: *mut *mut Handle,
    reply: *mut *mut c_char,
) -> Status {
    // SAFETY: the caller passes NULL or valid pointers.
    unsafe {
        making(opened, reply, || given(client)?.0.open(text(request)?).map(|(made, it)| (Handle(made), it)))
    }
}

/// Performs an action of any size, and waits for all of its result. A request without an `id` gets a fresh one.
///
/// The reply to a command has the head and tail of its output. Beside `exec`, a request may have `hold` to run it on
/// a branch of its own: `{"on_success": "commit", "on_failure": "abort"}`, where "keep" is a third choice, and
/// optionally `name` and `allow_sensitive`.
#[no_mangle]
pub unsafe extern "C" fn execd_call(
    client: *const Handle,
    request: *const c_char,
    reply: *mut *mut c_char,
) -> Status {
    // SAFETY: the caller passes NULL or valid pointers.
    unsafe { answering(reply, || Ok((given(client)?.0.call(text(request)?)?, false))) }
}

/// Prepares the same as execd_call, but with every byte of a command's output, and a way to cancel.
///
/// The reply has only the `id`. Nothing is sent before execd_next.
#[no_mangle]
pub unsafe extern "C" fn execd_prepare(
    client: *const Handle,
    request: *const c_char,
    stream: *mut *mut Stream,
    reply: *mut *mut c_char,
) -> Status {
    // SAFETY: the caller passes NULL or valid pointers.
    unsafe {
        making(stream, reply, || {
            let made = given(client)?.0.prepare(text(request)?, true)?;
            let id = made.id.clone();
            Ok((Stream(made), Reply { id, ..Reply::default() }))
        })
    }
}

/// Waits for the next part of the output, which may be empty, or for the final reply, which repeats none of it.
///
/// After the first part the command exists, and takes `input`. It waits while its output is left unread.
#[no_mangle]
pub unsafe extern "C" fn execd_next(stream: *const Stream, reply: *mut *mut c_char) -> Status {
    // SAFETY: the caller passes NULL or valid pointers.
    unsafe { answering(reply, || given(stream)?.0.next()) }
}

/// Makes execd_next give the error `cancelled`, now or when it is next called.
///
/// A command is then ended, unless its request had an `id`. Any other action may still take effect.
#[no_mangle]
pub unsafe extern "C" fn execd_cancel(stream: *const Stream) {
    // SAFETY: the caller passes NULL or a live handle.
    let _ = contained(|| unsafe { given(stream) }.map(|stream| stream.0.cancel()));
}

/// Frees a stream, cancelling it if it is unfinished. A branch that it holds is kept, and never committed.
#[no_mangle]
pub unsafe extern "C" fn execd_stream_free(stream: *mut Stream) {
    // SAFETY: the caller passes NULL, or a handle that nothing else uses any more.
    unsafe { free(stream) }
}

/// Frees a handle. It decides no branch and ends no command. The connection closes with its last handle or stream.
#[no_mangle]
pub unsafe extern "C" fn execd_client_free(client: *mut Handle) {
    // SAFETY: the caller passes NULL, or a handle that nothing else uses any more.
    unsafe { free(client) }
}

/// Frees a reply. Like the other two, it takes NULL.
#[no_mangle]
pub unsafe extern "C" fn execd_string_free(reply: *mut c_char) {
    if !reply.is_null() {
        // SAFETY: it came from `CString::into_raw` in `answering`.
        drop(unsafe { CString::from_raw(reply) });
    }
}

/// Turns a panic into an error. Whatever was under way may have happened.
fn contained<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    let failed = |_| Err(Error::internal("the library panicked").with_effect(Effect::Unknown));
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(failed)
}

/// Stores the reply of `work`, which also says whether more follow.
unsafe fn answering(out: *mut *mut c_char, work: impl FnOnce() -> Result<(Reply, bool)>) -> Status {
    if out.is_null() {
        return Status::ExecdMisuse;
    }
    let (reply, more) =
        contained(work).unwrap_or_else(|error| (Reply::new(String::new(), "", Outcome::Error(error)), false));
    // A reply has no JSON form if it holds a value of an enum that is newer than this library.
    let (json, failed) = match contained(|| serde_json::to_vec(&reply).map_err(Error::internal)) {
        Ok(json) => (json, reply.error().is_some()),
        Err(_) => (UNWRITABLE.into(), true),
    };
    // SAFETY: it is not NULL, so the caller made it valid for writing. JSON has no NUL.
    unsafe { out.write(CString::from_vec_unchecked(json).into_raw()) };
    match (failed, more) {
        (true, _) => Status::ExecdError,
        (false, true) => Status::ExecdOutput,
        (false, false) => Status::ExecdOk,
    }
}

const UNWRITABLE: &str = r#"{"error":{"code":"unsupported","message":"the reply is newer than this library",
"effect":"EFFECT_UNKNOWN","retry":"RETRY_AFTER_CHANGE","next":"Upgrade the library, and send the same id."}}"#;

/// Stores the reply of `work`, and what it made unless that reply is an error.
unsafe fn making<T>(
    made: *mut *mut T,
    out: *mut *mut c_char,
    work: impl FnOnce() -> Result<(T, Reply)>,
) -> Status {
    if made.is_null() {
        return Status::ExecdMisuse;
    }
    let mut value = None;
    let keep = |(it, reply)| {
        value = Some(Box::new(it));
        (reply, false)
    };
    // SAFETY: the caller passes NULL or valid pointers, and `made` is not NULL.
    unsafe {
        let status = answering(out, || work().map(keep));
        match (&status, value.map_or(null_mut(), Box::into_raw)) {
            (Status::ExecdMisuse, _) => {}
            (Status::ExecdOk, value) => made.write(value),
            (_, unwanted) => {
                free(unwanted);
                made.write(null_mut());
            }
        }
        status
    }
}

unsafe fn free<T>(boxed: *mut T) {
    if !boxed.is_null() {
        // SAFETY: it came from `Box::into_raw` in `making`.
        let _ = catch_unwind(AssertUnwindSafe(|| drop(unsafe { Box::from_raw(boxed) })));
    }
}

unsafe fn given<'a, T>(handle: *const T) -> Result<&'a T> {
    // SAFETY: the caller passes NULL or a handle that outlives the call.
    unsafe { handle.as_ref() }.ok_or_else(|| Error::invalid("the handle is NULL", "Pass one that was made."))
}

unsafe fn text<'a>(json: *const c_char) -> Result<&'a str> {
    // SAFETY: the caller passes NULL or a string that outlives the call.
    let text = (!json.is_null()).then(|| unsafe { CStr::from_ptr(json) }.to_str().ok());
    text.flatten().ok_or_else(|| Error::invalid("the JSON is NULL or not UTF-8", "Pass a UTF-8 string."))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_an_error_of_unknown_effect() {
        let (mut made, mut reply) = (std::ptr::dangling_mut::<u8>(), null_mut());
        // SAFETY: both pointers are valid, and the reply is taken back once.
        let (status, reply) =
            unsafe { (making(&mut made, &mut reply, || panic!("on purpose")), CString::from_raw(reply)) };
        let reply: Reply = serde_json::from_slice(reply.as_bytes()).unwrap();
        assert_eq!((status, made), (Status::ExecdError, null_mut()));
        assert_eq!(reply.error().unwrap().effect(), Effect::Unknown);
    }
}
