//! What belongs to a process that is execd, and not to the library: its descriptors, signals and orphans.

use std::io;
use std::os::fd::OwnedFd;

use execd_proto::Channel;
use nix::sys::signal::{SIGCHLD, SIGTERM, SigSet};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::io::Errno;
use rustix::net::{Shutdown, SocketType, sockopt};
use rustix::process::{self, DumpableBehavior, Resource, Rlimit, WaitOptions};
use rustix::thread::{self, CapabilitySet};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::process::{Bounds, DOMAINS, INHERITED_NOFILE};
pub use crate::process::{Domains, Ruleset};
pub use crate::repo::worker;
use crate::sys::{self, Disposition};
pub use crate::sys::{keep_spare_memory, offer_commands_to_oom_killer};
use crate::workspace::Options;

/// What root's commands keep: power over files, users and ports, and none over the kernel or another's memory.
const ORDINARY_CAPABILITIES: CapabilitySet = CapabilitySet::CHOWN
    .union(CapabilitySet::DAC_OVERRIDE)
    .union(CapabilitySet::FOWNER)
    .union(CapabilitySet::FSETID)
    .union(CapabilitySet::KILL)
    .union(CapabilitySet::SETGID)
    .union(CapabilitySet::SETUID)
    .union(CapabilitySet::NET_BIND_SERVICE);

/// Has every command of this process start in a domain of its own. Call it once, before [`run`].
pub fn confine_each_command(domains: Domains) {
    assert!(DOMAINS.set(domains).is_ok(), "commands are confined once");
}

/// Takes the channel that was passed on descriptor 3, and makes it close on exec. Call it before anything else.
pub fn inherited_channel() -> io::Result<OwnedFd> {
    let channel = sys::take_descriptor_3()?;
    if sockopt::socket_type(&channel)? != SocketType::SEQPACKET {
        return Err(Errno::PROTOTYPE.into());
    }
    // A socket that listens, or was never connected, has no peer.
    rustix::net::getpeername(&channel)?;
    Ok(channel)
}

/// Makes this process execd, and serves `channel` until the peer closes it. No other thread may exist yet.
pub fn run(channel: OwnedFd, options: Options) -> io::Result<()> {
    run_with(channel, options, crate::dispatch::serve)
}

/// Sets this process up as [`run`] does, for any request loop.
pub(crate) fn run_with(
    channel: OwnedFd,
    mut options: Options,
    serve: impl AsyncFnOnce(Channel, Options) -> io::Result<()>,
) -> io::Result<()> {
    // Only CAP_SYS_PTRACE now reaches our descriptors and memory, and commands will not have it.
    process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    options.bounds.get_or_insert_with(Bounds::beside_others);
    let confine = options.confine.take();
    options.confine = Some(Box::new(|| {
        drop_capabilities()?;
        confine.map_or(Ok(()), |confine| confine())
    }));
    process::set_child_subreaper(Some(process::getpid()))?;
    raise_descriptor_limit();
    execd_tree::umask::take_over();
    let signals = take_over_signals()?;

    // A blocking thread stops after a while without work, which is a good time to trim the heap.
    let runtime = tokio::runtime::Builder::new_current_thread()
        .on_thread_stop(sys::release_spare_memory)
        .enable_all()
        .build()?;
    let served = runtime.block_on(async {
        let signals = sys::register(signals, Interest::READABLE)?;
        // A current-thread runtime runs this task on the main thread, which is the one that inherits orphans.
        tokio::spawn(handle_signals(signals, channel.try_clone()?));
        serve(Channel::from_fd(channel)?, options).await
    });
    while reap_child_of_this_thread() {}
    served
}

/// Leaves the calling thread, and whatever it runs, no more than the ordinary capabilities.
fn drop_capabilities() -> io::Result<()> {
    let mut held = thread::capabilities(None)?;
    if held.permitted.is_empty() && !process::geteuid().is_root() {
        return Ok(());
    }
    held.effective &= ORDINARY_CAPABILITIES;
    held.permitted &= ORDINARY_CAPABILITIES;
    held.inheritable &= ORDINARY_CAPABILITIES;
    thread::set_capabilities(None, held)?;
    // Otherwise root would get them all back at its next exec.
    Ok(thread::set_no_new_privs(true)?)
}

/// Each running command takes several descriptors.
fn raise_descriptor_limit() {
    let inherited = process::getrlimit(Resource::Nofile);
    if process::setrlimit(Resource::Nofile, Rlimit { current: inherited.maximum, ..inherited }).is_ok() {
        let _ = INHERITED_NOFILE.set(inherited);
    }
}

/// Sets signal dispositions without installing a handler, and returns a signalfd for SIGCHLD and SIGTERM.
fn take_over_signals() -> io::Result<OwnedFd> {
    let is_init = process::getpid().is_init();
    if is_init {
        // The kernel shields pid 1 from a signal's default action only while its main thread does not block that
        // signal. libc blocks all signals briefly whenever it starts a thread, so ignore them explicitly.
        (1..=sys::LAST_SIGNAL).for_each(|signal| sys::set_disposition(signal, Disposition::Ignore));
    }
    sys::set_disposition(libc::SIGPIPE, Disposition::Ignore);
    // A write past RLIMIT_FSIZE then fails its own action only.
    sys::set_disposition(libc::SIGXFSZ, Disposition::Ignore);
    // If it were ignored, the kernel would discard exit statuses.
    sys::set_disposition(libc::SIGCHLD, Disposition::Default);
    let signals: SigSet = [SIGCHLD].into_iter().chain((!is_init).then_some(SIGTERM)).collect();
    signals.thread_set_mask()?;
    Ok(SignalFd::with_flags(&signals, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?.into())
}

/// Reaps one dead child of the calling thread, and returns whether there was one. Other threads' are left alone.
fn reap_child_of_this_thread() -> bool {
    // nix's waitpid would fail on a child that a real-time signal killed.
    let flags = WaitOptions::from_bits_retain((libc::WNOHANG | libc::__WNOTHREAD | libc::__WALL) as u32);
    matches!(process::wait(flags), Ok(Some(_)))
}

/// Reaps orphans, and takes SIGTERM as the peer's close, so that commands are ended in order.
async fn handle_signals(signals: AsyncFd<OwnedFd>, channel: OwnedFd) {
    let mut info = [0; size_of::<libc::signalfd_siginfo>()];
    while signals.async_io(Interest::READABLE, |fd| Ok(rustix::io::read(fd, &mut info)?)).await.is_ok() {
        if info.starts_with(&libc::SIGTERM.to_ne_bytes()) {
            let _ = rustix::net::shutdown(&channel, Shutdown::Both);
        }
        // Commands are children of the thread that started them, so their statuses are not taken here.
        while reap_child_of_this_thread() {
            tokio::task::coop::consume_budget().await;
        }
    }
}
