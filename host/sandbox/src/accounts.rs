//! Gives the cell's user a name, since many programs refuse to run as a uid that has none.

use std::fs;
use std::io;
use std::path::Path;

use super::{GENERATED, mount};
use crate::user::User;

/// Adds the user to the cell's `/etc/passwd` and `/etc/group`, where the machine's lack them.
pub fn add(user: &User, home: &Path) -> io::Result<()> {
    let User { uid, gid, .. } = *user;
    let home = home.to_str().filter(|home| !home.contains([':', '\n'])).unwrap_or("/");
    extend("passwd", uid, &format!("execd:x:{uid}:{gid}:execd:{home}:/bin/sh"))?;
    extend("group", gid, &format!("execd:x:{gid}:"))
}

fn extend(database: &str, id: u32, entry: &str) -> io::Result<()> {
    let (real, copy) = (Path::new("/etc").join(database), Path::new(GENERATED).join(database));
    // A name is a convenience, so a database that is missing or a symlink is left as it is.
    let (Ok(target), Ok(known)) = (mount::open(&real), fs::read_to_string(&real)) else { return Ok(()) };
    if entry_of(&known, id).is_some() {
        return Ok(());
    }
    fs::write(&copy, format!("{}\n{entry}\n", known.trim_end()))?;
    mount::attach(mount::clone(mount::open(&copy)?, mount::READ_ONLY, None)?, target)
}

/// The name that the cell's `/etc/passwd` gives the user.
pub fn name_of(user: &User) -> Option<String> {
    let known = fs::read_to_string("/etc/passwd").ok()?;
    Some(entry_of(&known, user.uid)?.split(':').next()?.into())
}

fn entry_of(database: &str, id: u32) -> Option<&str> {
    database.lines().find(|line| line.split(':').nth(2) == Some(&id.to_string()))
}
