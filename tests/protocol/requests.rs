//! Short forms of the requests that most tests send.

use execd_client::Client;
use execd_proto::content::Source;
use execd_proto::*;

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

pub fn request(id: &str, action: impl Into<Action>) -> Request {
    Request { id: id.into(), action: Some(action.into()), ..Request::default() }
}

pub fn sh(line: &str) -> Exec {
    Exec { shell: line.into(), ..Exec::default() }
}

pub fn replacement(path: &str, old: &str, new: &str) -> Replacement {
    Replacement { path: path.into(), old: old.into(), new: new.into(), ..Default::default() }
}

pub fn edit(path: &str, old: &str, new: &str) -> Edit {
    Edit { edits: vec![replacement(path, old, new)] }
}

pub async fn limit(client: &Client, name: &str) -> usize {
    client.call(Hello {}).await.unwrap().limits[name] as usize
}

pub fn strings(all: &[&str]) -> Vec<String> {
    all.iter().map(|it| it.to_string()).collect()
}
