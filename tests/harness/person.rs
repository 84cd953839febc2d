//! execctl on a terminal that the test holds the other end of.

use rustix::event::{PollFd, PollFlags, poll};
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, LocalModes, Winsize};

use super::*;

pub struct Person {
    terminal: File,
    pub execctl: Child,
    pub seen: String,
}

impl Person {
    /// Starts execctl with these words and then `command`, on a terminal of 120 columns and 40 rows.
    pub fn runs(sandbox: &Sandbox, words: &str, command: &[&str]) -> Self {
        Self::starts(sandbox.client().args(words.split(' ')).args(command))
    }

    pub fn starts(execctl: &mut Command) -> Self {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let terminal = File::from(pty::openpt(flags).unwrap());
        pty::unlockpt(&terminal).unwrap();
        resize(&terminal, 120, 40);
        let [stdin, stdout, stderr] = [(); 3].map(|()| pty::ioctl_tiocgptpeer(&terminal, flags).unwrap());
        let child = execctl.stdin(stdin).stdout(stdout).stderr(stderr).spawn().unwrap();
        // Its copies of the terminal would keep that from ever ending.
        execctl.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
        Self { terminal, execctl: child, seen: String::new() }
    }

    #[track_caller]
    pub fn sees(&mut self, text: &str) {
        while !self.seen.contains(text) {
            assert!(self.reads(), "no {text:?} in {:?}", self.seen);
        }
    }

    pub fn types(&mut self, keys: &str) {
        self.terminal.write_all(keys.as_bytes()).unwrap();
    }

    pub fn resizes(&self, columns: u16, rows: u16) {
        resize(&self.terminal, columns, rows);
        // The terminal does not control execctl, so the kernel sends nothing.
        super::signal(self.execctl.id(), Signal::WINCH);
    }

    pub fn is_raw(&self) -> bool {
        let modes = termios::tcgetattr(&self.terminal).unwrap().local_modes;
        !modes.intersects(LocalModes::ICANON | LocalModes::ECHO)
    }

    /// Reads to the end, and gives the exit code. The terminal must be as it was.
    #[track_caller]
    pub fn waits(&mut self) -> Option<i32> {
        while self.reads() {}
        let code = self.execctl.wait().unwrap().code();
        assert!(!self.is_raw());
        code
    }

    fn reads(&mut self) -> bool {
        let patience = PATIENCE.try_into().unwrap();
        let ready = poll(&mut [PollFd::new(&self.terminal, PollFlags::IN)], Some(&patience));
        assert_ne!(ready, Ok(0), "nothing follows {:?}", self.seen);
        let mut buffer = [0; 4096];
        let count = self.terminal.read(&mut buffer).unwrap_or(0);
        self.seen += &String::from_utf8_lossy(&buffer[..count]);
        count > 0
    }
}

fn resize(terminal: &File, ws_col: u16, ws_row: u16) {
    termios::tcsetwinsize(terminal, Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 }).unwrap();
}
