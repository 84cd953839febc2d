//! Which command a connection or a query comes from.
//!
//! A client of the proxy says so by the address that it calls. For any other, the cell's /proc leads from its port to
//! a socket, to a process that has that open, and to the tag that execd gave the process. That takes a scan, so it is
//! done only when the answer matters. The kernel writes all that is read.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::net::{IpAddr, Ipv4Addr};
use std::path::{Path, PathBuf};

use execd_policy::net::variables::address_in;
use execd_sandbox::path::by_descriptor;
use tokio::sync::OnceCell;

use super::Egress;

/// How many descriptors one scan looks at.
const MAX_SCANNED: usize = 1 << 16;

#[derive(Default)]
pub(crate) struct Origin {
    /// The address that stands for the command.
    command: OnceCell<IpAddr>,
    socket: Option<Socket>,
}

/// A socket in the cell, by its own port and for TCP its peer's.
#[derive(Clone, Copy)]
pub(super) enum Socket {
    Tcp(u16, u16),
    Udp(u16),
}

impl Origin {
    pub(super) fn calling(address: IpAddr) -> Self {
        Self { command: address.into(), socket: None }
    }

    pub(super) fn of(socket: Socket) -> Self {
        Self { command: OnceCell::new(), socket: Some(socket) }
    }

    /// If its process cannot be found, this is the command that started last.
    pub(super) async fn command(&self, egress: &Egress) -> IpAddr {
        let scan = async {
            if !egress.callers().are_several() {
                return None;
            }
            // One scan at a time for each cell.
            let (socket, proc) = (self.socket?, egress.proc.clone().lock_owned().await);
            let scan = move || command_with(by_descriptor(&*proc).as_ref(), socket);
            tokio::task::spawn_blocking(scan).await.ok()?
        };
        let find = async || match scan.await {
            Some(command) => command.into(),
            None => egress.callers().latest_command(),
        };
        *self.command.get_or_init(find).await
    }
}

fn command_with(proc: &Path, socket: Socket) -> Option<Ipv4Addr> {
    let link = PathBuf::from(format!("socket:[{}]", inode(proc, socket)?));
    let entries = |dir: &Path| fs::read_dir(dir).into_iter().flatten().flatten();
    let mut pids: Vec<u32> = entries(proc).filter_map(|it| it.file_name().to_str()?.parse().ok()).collect();
    pids.reverse();
    let descriptors = |pid: u32| entries(&proc.join(format!("{pid}/fd"))).map(move |it| (pid, it.path()));
    let mut all = pids.into_iter().flat_map(descriptors).take(MAX_SCANNED);
    let (pid, _) = all.find(|(_, fd)| fs::read_link(fd).is_ok_and(|it| it == link))?;
    let limits = fs::read_to_string(proc.join(format!("{pid}/limits"))).ok()?;
    let tag = limits.split_once("Max file locks")?.1.split_whitespace().next()?;
    tag.parse().ok().map(address_in)
}

fn inode(proc: &Path, socket: Socket) -> Option<String> {
    let (tables, own, peer) = match socket {
        Socket::Tcp(own, peer) => (["1/net/tcp", "1/net/tcp6"], own, format!(":{peer:04X}")),
        Socket::Udp(own) => (["1/net/udp", "1/net/udp6"], own, String::new()),
    };
    let own = format!(":{own:04X}");
    let tables = tables.into_iter().filter_map(|table| File::open(proc.join(table)).ok());
    tables.flat_map(|table| BufReader::new(table).lines().map_while(Result::ok)).find_map(|row| {
        let row: Vec<_> = row.split_whitespace().collect();
        let [_, local, remote, _, _, _, _, _, _, inode, ..] = row[..] else { return None };
        (local.ends_with(&own) && remote.ends_with(&peer) && inode != "0").then(|| inode.into())
    })
}
