//! Filling in what only this machine knows: the home and toolchains, and where a relative path leads.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use execd_policy::spelling::{self, Spelled};
use execd_proto::text;
use execd_proto::{Caller, Policy};

use crate::target;

pub fn localize(directory: Option<&mut String>, policy: &mut Option<Policy>, caller: &mut Option<Caller>) {
    if caller.as_ref().is_none_or(|caller| caller.env.is_empty()) {
        let secrets = caller.take().unwrap_or_default().secrets;
        *caller = target::caller().map(|own| Caller { secrets, ..own });
    }
    directory.into_iter().for_each(|path| resolve(path, spelling::path));
    let Some(Policy { allow_read, allow_write, allow_socket, allow_device, image, .. }) = policy else {
        return;
    };
    resolve_image(image);
    let paths = [allow_read, allow_write, allow_socket].into_iter().flatten();
    paths.for_each(|path| resolve(path, spelling::path));
    allow_device.iter_mut().for_each(|path| resolve(path, spelling::device));
}

/// Reads a path as a flag's would be read here. One that cannot be is left for the host to refuse.
fn resolve(path: &mut String, read: fn(&OsStr, &Path) -> Spelled<String>) {
    let given = text::decode_path(path).filter(|given| !given.starts_with(b"/"));
    if let Some(Ok(resolved)) = given.map(|given| read(OsStr::from_bytes(&given), Path::new(""))) {
        *path = resolved;
    }
}

pub fn resolve_image(name: &mut String) {
    if let Ok(resolved) = execd_policy::image::absolute(name, Path::new("")) {
        *name = resolved;
    }
}
