//! Short forms of the requests that tests send.

use super::*;

pub fn request(id: &str, action: impl Into<Action>) -> Request {
    Request { id: id.into(), action: Some(action.into()), ..Request::default() }
}

pub fn sh(line: &str) -> Exec {
    Exec { shell: line.into(), ..Exec::default() }
}

pub fn argv(words: &[&str]) -> Exec {
    Exec { argv: strings(words), ..Exec::default() }
}

pub fn every_byte(exec: Exec) -> Exec {
    Exec { caller: Some(Caller { every_byte: true, ..Caller::default() }), ..exec }
}

pub fn kill(command: &str) -> Kill {
    Kill { command: command.into(), ..Kill::default() }
}

pub fn pattern_in(command: &str, pattern: &str) -> Wait {
    Wait { command: command.into(), pattern: pattern.into(), ..Wait::default() }
}

pub fn read(path: &str) -> Read {
    Read { path: path.into(), ..Read::default() }
}

pub fn content(data: impl AsRef<[u8]>) -> Option<Content> {
    Some(Content { source: Some(Source::Data(data.as_ref().to_vec().into())) })
}

pub fn write(path: &str, data: impl AsRef<[u8]>) -> Write {
    Write { path: path.into(), content: content(data), ..Write::default() }
}

pub fn stat(path: &str) -> Stat {
    Stat { path: path.into(), ..Stat::default() }
}

pub fn mkdir(path: &str) -> Mkdir {
    Mkdir { path: path.into(), ..Mkdir::default() }
}

pub fn remove(path: &str) -> Remove {
    Remove { path: path.into(), ..Remove::default() }
}

pub fn remove_all(path: &str) -> Remove {
    Remove { recursive: true, ..remove(path) }
}

pub fn rename(from: &str, to: &str) -> Rename {
    Rename { from: from.into(), to: to.into(), ..Rename::default() }
}

pub fn patch(text: impl AsRef<[u8]>) -> Patch {
    Patch { content: content(text), ..Patch::default() }
}

pub fn replacement(path: &str, old: &str, new: &str) -> Replacement {
    Replacement { path: path.into(), old: old.into(), new: new.into(), ..Replacement::default() }
}

pub fn edit(path: &str, old: &str, new: &str) -> Edit {
    Edit { edits: vec![replacement(path, old, new)] }
}

pub fn search(pattern: &str) -> Search {
    Search { pattern: pattern.into(), ..Search::default() }
}

pub fn create(name: &str, tree: &Tree) -> Create {
    Create { name: name.into(), directory: path_str(tree), ..Create::default() }
}

pub fn open(tree: &Tree) -> Open {
    Open { directory: path_str(tree), ..Open::default() }
}

/// A caller whose only variable is this `HOME`.
pub fn at_home(home: &Tree) -> Option<Caller> {
    Some(Caller { env: [("HOME".into(), path_str(home))].into(), ..Caller::default() })
}

pub fn start(name: &str) -> Start {
    Start { name: name.into(), ..Start::default() }
}

pub fn stop(name: &str) -> Stop {
    Stop { name: name.into(), ..Stop::default() }
}

pub fn destroy(name: &str) -> Destroy {
    Destroy { name: name.into(), ..Destroy::default() }
}

pub fn rebuild(name: &str) -> Rebuild {
    Rebuild { name: name.into(), ..Rebuild::default() }
}

pub fn commit(name: &str) -> Commit {
    Commit { name: name.into(), ..Commit::default() }
}

pub fn show(name: &str) -> Show {
    Show { name: name.into() }
}

pub fn reading(path: impl AsRef<Path>) -> Policy {
    Policy { allow_read: vec![path_str(path)], ..Policy::default() }
}

pub fn writing(path: impl AsRef<Path>) -> Policy {
    Policy { allow_write: vec![path_str(path)], ..Policy::default() }
}

/// Asks for a grant, and does not wait for the answer.
pub fn asking(wanted: Policy) -> RequestGrant {
    RequestGrant { wanted: Some(wanted), why: "a reason".into(), detach: true, ..RequestGrant::default() }
}

pub fn allow(request: &str) -> AllowGrant {
    AllowGrant { request: request.into(), ..AllowGrant::default() }
}

pub fn deny(request: &str) -> DenyGrant {
    DenyGrant { request: request.into(), ..DenyGrant::default() }
}

pub fn revoke(request: &str) -> RevokeGrant {
    RevokeGrant { request: request.into(), ..RevokeGrant::default() }
}

pub fn how(result: &ExecResult) -> How {
    result.ending.clone().unwrap().how.unwrap()
}

pub async fn limit(client: &Client, name: &str) -> usize {
    client.call(Hello {}).await.unwrap().limits[name] as usize
}

pub fn strings(all: &[&str]) -> Vec<String> {
    all.iter().map(|it| it.to_string()).collect()
}

pub fn path_str(path: impl AsRef<Path>) -> String {
    path.as_ref().to_str().unwrap().into()
}
